// Package dispatch is one subscription's state machine: which consumer gets
// which message, what is in flight, what comes again, and the seek fence.
// Applications and brokers need not import it: package engine drives it.
//
// It has no I/O, goroutine, lock or clock. Its caller feeds a [Dispatcher] with
// events, one at a time, and afterwards collects what there is to do: consumers
// to wake, retries to schedule, messages to dead-letter, state to save.
//
// Consumers pull. [Dispatcher.Peek] says where in the log a consumer's next
// message may be; the caller reads a [Window] there, holding no lock; and
// [Dispatcher.Take] picks from it. All state is sets of offsets, worked on 64 at
// a time, so that plain messages are never looked at one by one.
//
// An unacked message is in exactly one of these places:
//
//	fresh      at or past Dispatcher.next: not yet looked at
//	waiting    its NotBefore is still to come
//	unsorted   back from somewhere, and its lane is not known
//	lane.ready for any consumer that serves the lane
//	lane.keyed for the owner of its key, who is not yet known
//	queue      for one consumer, which owns its key
//	parked     behind another message with its key
//	held       in flight
//	retrying   failed, and waiting for its delay to pass
//	dying      on its way to the dead-letter topic
package dispatch
