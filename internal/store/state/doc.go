// Package state keeps, in Pebble, all that an engine stores beside its logs:
// topics, cursors, epochs, delays and producers' sequences. It is the only
// package that calls Pebble, and turns each of its failures into an error.
package state
