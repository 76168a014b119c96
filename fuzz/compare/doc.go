// Package compare holds a test that runs one seeded random history against the engine, a
// client of a single broker, and a client of a cluster of three. After each step they must
// agree on its result or its kind of error, and on what each consumer then receives.
//
// It needs no model of what is right, so it finds what a model would have to foresee: an
// argument that one side checks and another ignores, or a name that is used again.
// docs/testing.md says how to replay a seed.
package compare
