// Package cursor keeps what one subscription has acknowledged, in sets of
// offsets that are compact in memory and saved a chunk at a time. It does no
// I/O, and nothing in it is safe for concurrent use.
//
// A set costs about a bit for each offset in the stretches where it has holes,
// and next to nothing elsewhere, so there is no cap on holes.
package cursor
