// Package conformance holds one suite of tests that runs against both the
// embedded API and the remote one, so that a program can move between them by
// changing how it opens.
package conformance
