// Package native serves Reel's own protocol, which docs/protocol.md specifies. It only
// translates: frames become calls of the catalog and the engine, and what the engine
// delivers becomes frames.
//
// # Main types
//
// A [Server] has a conn for each client. A conn has a reader goroutine, which handles
// publishes, settlements and pings itself, and a writer goroutine, which empties the
// conn's outbox. Each request is an exchange, and runs on a goroutine of its own. Most
// are a call, which ends with one reply. A publish or an attach turns its exchange into
// a stream, which is a publisher or a feed. A session links the streams that one
// producer or consumer opens on successive connections.
//
// # A seek, from the request to a remote consumer's confirmation
//
// The seek and the consumer are usually on different connections.
//
//  1. On the seeker's connection, conn.readFrame and conn.handle pass the request to
//     conn.beginExchange, which starts its goroutine. There conn.serveRequest checks
//     the client's right, and call.seek calls [catalog.Catalog.Seek].
//  2. The catalog runs [catalog.Request.Run] on each partition's leader, which in a
//     cluster may be another node. Consumers attach only to the leader, so the next
//     steps happen there. Run calls [engine.Subscription.SeekWith].
//  3. The engine stops deliveries, stores the new cursor under a new epoch, and calls
//     Sink.Reset of each feed. That is feed.reset, as feed.start arranged at the attach.
//     It queues a Reset frame in the outbox of the consumer's connection, and conn.write
//     sends it. The engine then resumes deliveries, without waiting for the client.
//  4. The client's reader drops its prefetched messages, and sends a Settle frame with
//     the verb Confirm and the new epoch. It does not wait for the application.
//  5. On the consumer's connection, conn.readFrame and conn.handle pass that frame to
//     feed.settle, and feed.apply calls [engine.Feed.Confirm].
//  6. SeekWith returns once every consumer has confirmed, or its wait is over, and
//     conn.reply sends the result to the seeker. It names those that did not confirm.
//
// A consumer whose connection is lost cannot confirm. The engine learns from feed.lose
// how much of its lease is left, and the seek waits that out instead: see lease.go. A
// client without the feature reset-notify has no Sink.Reset, so a seek ends its stream.
//
// In a cluster, each feed has a [cluster.Lease], through which a leader that is giving way
// recalls the consumer, and learns whether the next leader must wait for it.
//
// # Invariants
//
//   - A connection has one outbox, and the engine calls a feed's sink one call at a
//     time. So a Reset frame follows every delivery of the old epoch, and precedes
//     every delivery of the new one.
//   - The reader never waits for a request. Otherwise a seek could wait for a
//     confirmation that is behind it on the same connection.
//   - The engine's callbacks never wait for a socket. They queue a frame, and flow.go
//     bounds the queue.
//   - An exchange ends once, in conn.finish.
//   - A publisher answers its batches in order, and appends none after one is refused.
//
// # Lock order
//
//  1. session.opening
//  2. feed.mu, or publisher.appending
//  3. the engine's locks, which it may hold while it calls a sink or publisher.answer
//  4. publisher.mu
//  5. one of conn.mu, conn.delivering, Server.mu and sessions.mu, which never nest
//  6. the outbox's lock, or the budget's
package native
