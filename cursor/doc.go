// Package cursor keeps what one subscription has acknowledged, in sets of offsets
// that are compact in memory and saved a chunk at a time. It does no I/O and has no
// locks: nothing in it is safe for concurrent use.
//
// Consumers ack in any order, so the acked offsets can have any number of holes. A
// set costs about a bit for each offset in the stretches where it has holes, and
// next to nothing elsewhere, so there is no cap on them.
//
// # Main types
//
//   - [Word] is a bitmap of 64 neighbouring offsets, and the unit of most calls.
//   - [Set] is a sorted list of chunks, each of which covers 64 words.
//   - [Cursor] is a floor, below which everything is acked, and a Set above it.
//   - [Counts] keeps a small number for each offset, as one Set for each binary
//     digit.
//
// # One ack, from memory to disk
//
// [Cursor.AckWord] raises the floor if the word starts there, and adds the other
// offsets to the Set. If [Set.Track] has been called, the Set notes which chunk
// changed. At its next save the owner stores the floor and the chunks that
// [Set.Changes] yields. After a restart it gives those to [Set.Load], and then the
// floor to [Cursor.AckBelow]. Acks in order change no chunk, so they cost only the
// floor to save.
//
// # Invariants
//
// A Set's chunks are in order, and none is empty. A chunk stores only the words
// that are neither empty nor full, so each set of offsets has one encoding. A
// Cursor's floor is never acked itself, and its Set has nothing below the floor.
package cursor
