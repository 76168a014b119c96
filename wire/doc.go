// Package wire holds what Reel's engine, broker and client have in common: records
// and their metadata, the batch format, options, statistics and errors. It does no
// I/O and has no locks.
//
// Applications seldom import it, since packages engine and client give these types
// under their own names. Their fields are documented here.
//
// # Main types
//
//   - Data: a producer appends a [Record], and a consumer receives a [Message],
//     which it acks by its [Receipt].
//   - Settings: [TopicOptions], [SubscriptionOptions], [ConsumerOptions],
//     [LaneOptions], [AppendOptions] and [SeekOptions].
//   - Statistics: [TopicStats], [SubscriptionInfo] and [ClusterStatus].
//   - Encoded data, for brokers: a [Builder] makes a [Batch], a [Decoder] reads one
//     in order, and an [Unpacker] picks messages out of several.
//   - Frames, with their Append and Parse functions, for those who implement the
//     native protocol. docs/protocol.md describes it.
//
// # One record, from producer to consumer
//
// A batch has the same encoding in a frame, on disk and between replicas, so a
// broker can move it without encoding it again.
//
//  1. The producer encodes the record with [Builder.Add], and sends the batch in a
//     [FramePublish].
//  2. The broker checks the checksums with [ParseBatch], and the records with
//     [Decoder.Validate].
//  3. The log writes the offset and the time into the header with [Stamp.Put], and
//     stores the batch.
//  4. A [Delivery] pairs stored batches with the offsets in them that are for one
//     consumer. [Unpacker.Repack] drops most of the rest, and [AppendDelivery]
//     makes the frame.
//  5. The consumer calls [ParseDelivery] and [Unpacker.Unpack], and answers with a
//     [Settle].
//
// # Invariants
//
// Bytes from a disk or a peer must pass a Parse function before anything else reads
// them, since the accessors of [Batch] check nothing. Lengths are checked against
// the limits, such as [MaxBatchBytes], before memory is spent on them. What is
// decoded refers to the bytes that it came from, unless its comment says otherwise.
// The binary layouts and the JSON field names are stored or sent to other releases,
// so they never change their meaning.
package wire
