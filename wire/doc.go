// Package wire holds what Reel's engine, broker and client have in common:
// records and their metadata, the batch format, options, statistics and errors.
// It does no I/O.
//
// Applications seldom import it, since packages engine and client give these
// types under their own names. Brokers use [Builder] and [Decoder] to work on
// encoded batches. The frames, and their Append and Parse functions, are for those
// who implement the native protocol, which docs/protocol.md describes.
package wire
