// Package fault runs one workload on the engine again and again, with a crash, an
// I/O error or a full disk at each of its disk calls in turn. It has only tests.
//
// The workload records in a model what the engine has confirmed. After each fault,
// checkRecovery opens the disk as a kill and as a power cut would leave it, and
// requires that all that was confirmed is there, and that nothing was invented.
// Each error and full disk is also run as a fault that ends. checkHealed then requires
// the same of the engine that met it, which is not reopened, and that its handles work.
package fault
