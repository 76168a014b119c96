// Package interop tests Reel with Apache Pulsar's own clients. It is a module of
// its own, so that they stay out of the dependencies of those who use Reel.
package interop
