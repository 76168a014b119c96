// Package fault runs one workload on the engine again and again, with a crash, an
// I/O error or a full disk at each of its disk calls in turn. It has only tests.
package fault
