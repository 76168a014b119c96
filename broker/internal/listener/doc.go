// Package listener does for every protocol what comes before its first byte and
// after its last: it accepts connections, puts TLS on them, limits their number and
// the memory for their frames, and drains them at a shutdown.
//
// A protocol makes one [Server] and gives it a [Handler], which receives a [Conn].
// The servers of one broker share a [Budget] for what their clients have yet to read.
// HTTP, whose accept loop belongs to net/http, uses only the [Limiter].
//
// # The life of a connection
//
// [Server.Serve] accepts a socket and runs the handler on a new goroutine. The
// connection is then pending. The handler reads its protocol's handshake, checks the
// client's token, and calls [Conn.Admit], which counts the connection against the
// limits. If that fails, the handler tells the client why, in its own protocol.
// Otherwise it registers with [Conn.OnDrain] how to ask its client to leave, and
// serves requests, calling [Conn.ReserveFrame] before it buffers a large one. When
// the handler returns, the server closes the socket and frees its place.
//
// [Server.Shutdown] closes the listeners, aborts the pending connections, drains the
// admitted ones, and aborts those that remain when its context ends.
//
// # Invariants
//
//   - Pending connections do not count toward the limits, or a flood of silent ones
//     would shut out every real client. They have a cap of their own, at which the
//     oldest is aborted to make room.
//   - No connection starts or is admitted once Shutdown has begun, and Shutdown
//     returns only after every handler has.
//   - One host can hold at most half of the memory for frames.
//
// # Lock order
//
// Server.mu comes before Limiter.mu, and Budget.mu nests with neither. None is held while
// a protocol's code runs, but for an account's queued func, which takes no lock. So
// a protocol may call this package under any lock of its own.
package listener
