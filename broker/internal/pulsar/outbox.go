package pulsar

import (
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/reel/reel/broker/internal/listener"
	"github.com/reel/reel/broker/internal/pulsar/protocol"
)

const (
	// maxPendingBytes of unwritten replies stop the reader, so that a client which
	// only sends cannot pile them up.
	maxPendingBytes = 1 << 20
	// turnBytes is about how much one consumer writes before the next has a turn.
	turnBytes = 64 << 10
	// writeBytes is the most that a client must take within two keep-alive periods.
	writeBytes = 1 << 20
)

// outbox is the writing side of a connection. Commands wait in it encoded. Messages
// do not: consumers take turns to encode theirs just before a write, so one that
// has been closed has none left to be written.
type outbox struct {
	socket net.Conn
	// account is with the budget of the whole broker. Queued deliveries are reserved there.
	account *listener.Account
	// unreserved is the other memory that waits for the client: commands, chunks, and what
	// is being written.
	unreserved atomic.Int64

	mu       sync.Mutex
	changed  sync.Cond
	coder    protocol.Coder
	commands []byte
	ready    []*consumer
	ending   bool
	// room is what is left of the connection's own limit on the consumers' queued deliveries.
	room int64
	// starved is the consumers that were refused room. They are scheduled when there
	// is some again.
	starved []*consumer
}

func newOutbox(accepted *listener.Conn, limit int64) *outbox {
	o := &outbox{socket: accepted.Stream, room: limit}
	o.account = accepted.OpenAccount(func() int { return int(o.unreserved.Load()) }, func() { o.unreserve(0) })
	o.changed.L = &o.mu
	return o
}

// send queues commands to be written together. It never waits.
func (o *outbox) send(cmds ...protocol.Command) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.ending {
		return
	}
	before := len(o.commands)
	for _, cmd := range cmds {
		o.commands = o.coder.AppendCommand(o.commands, cmd)
	}
	o.hold(len(o.commands) - before)
	o.changed.Broadcast()
}

// hold counts n more bytes, or fewer if n is negative, that have no reservation.
func (o *outbox) hold(n int) {
	after := o.unreserved.Add(int64(n))
	if max(after, after-int64(n)) > listener.AllowanceBytes {
		o.account.Update()
	}
}

// schedule gives c a turn, after the commands that are queued now.
func (o *outbox) schedule(c *consumer) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.enqueue(c)
}

func (o *outbox) enqueue(c *consumer) {
	if !c.scheduled && !o.ending {
		c.scheduled, o.ready = true, append(o.ready, c)
		o.changed.Broadcast()
	}
}

// reserve takes n bytes for c, unless the connection or the broker has no room.
func (o *outbox) reserve(c *consumer, n int) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	reserved := o.room > 0 && o.account.Reserve(n)
	if reserved {
		o.room -= int64(n)
		return true
	}
	if !c.starved {
		c.starved, o.starved = true, append(o.starved, c)
	}
	return false
}

// unreserve gives back n bytes, and schedules the starved consumers if they may find room.
func (o *outbox) unreserve(n int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.room += int64(n)
	o.account.Release(n)
	if o.room > 0 && len(o.starved) > 0 && !o.account.Waiting() {
		for _, c := range o.starved {
			c.starved = false
			o.enqueue(c)
		}
		o.starved = nil
	}
}

// awaitRoom blocks the reader while too many replies are unwritten.
func (o *outbox) awaitRoom() {
	o.mu.Lock()
	defer o.mu.Unlock()
	for o.tooManyReplies() && !o.ending {
		o.changed.Wait()
	}
}

// tooManyReplies has a lower limit while the broker's budget is overdrawn. The caller holds o.mu.
func (o *outbox) tooManyReplies() bool {
	return len(o.commands) > maxPendingBytes || len(o.commands) > listener.AllowanceBytes && o.account.Update()
}

// finish makes run return once the queued commands are written.
func (o *outbox) finish() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.ending = true
	o.changed.Broadcast()
}

// frames is the writer's buffer.
type frames struct {
	coder protocol.Coder
	bytes []byte
	held  int // how much of bytes outbox.hold has counted

	// Reused, to save allocations.
	message protocol.Message
	stamp   protocol.Stamp
}

// run is the connection's writer goroutine.
func (o *outbox) run() {
	defer o.finish()
	var out frames
	var turns []*consumer
	for o.take(&out, &turns) {
		for _, c := range turns {
			if c.fill(&out) {
				o.schedule(c)
			}
			if len(out.bytes) >= turnBytes && !o.write(&out) {
				return
			}
		}
		clear(turns)
		if !o.write(&out) {
			return
		}
	}
}

// take waits for work, and swaps the queued commands and scheduled consumers for
// the caller's empty buffers. It reports false once the outbox has finished and is
// empty.
func (o *outbox) take(out *frames, turns *[]*consumer) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	for len(o.commands) == 0 && len(o.ready) == 0 {
		if o.ending {
			return false
		}
		o.changed.Wait()
	}
	out.bytes, o.commands = o.commands, out.bytes
	out.held = len(out.bytes)
	*turns, o.ready = o.ready, (*turns)[:0]
	for _, c := range *turns {
		c.scheduled = false
	}
	o.changed.Broadcast()
	return true
}

func (o *outbox) write(out *frames) bool {
	o.hold(len(out.bytes) - out.held)
	for p := range slices.Chunk(out.bytes, writeBytes) {
		_ = o.socket.SetWriteDeadline(time.Now().Add(2 * keepAlive)) // if the socket is closed, the write says so
		if _, err := o.socket.Write(p); err != nil {
			return false
		}
		o.account.Wrote(len(p))
	}
	o.hold(-len(out.bytes))
	out.bytes, out.held = out.bytes[:0], 0
	if cap(out.bytes) > writeBytes {
		out.bytes = nil
	}
	return true
}
