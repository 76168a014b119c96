package pulsar

import (
	"net"
	"slices"
	"sync"
	"time"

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

	mu       sync.Mutex
	changed  sync.Cond
	coder    protocol.Coder
	commands []byte
	ready    []*consumer
	ending   bool
	// room is what is left of the budget for the consumers' queued deliveries.
	room int64
	// starved is the consumers that were refused room. They are scheduled when there
	// is some again.
	starved []*consumer
}

func newOutbox(socket net.Conn, budget int64) *outbox {
	o := &outbox{socket: socket, room: budget}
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
	for _, cmd := range cmds {
		o.commands = o.coder.AppendCommand(o.commands, cmd)
	}
	o.changed.Broadcast()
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

// reserve takes n bytes of the budget for c, unless it is used up.
func (o *outbox) reserve(c *consumer, n int) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.room > 0 {
		o.room -= int64(n)
		return true
	}
	if !c.starved {
		c.starved, o.starved = true, append(o.starved, c)
	}
	return false
}

func (o *outbox) unreserve(n int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.room += int64(n)
	if o.room > 0 {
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
	for len(o.commands) > maxPendingBytes && !o.ending {
		o.changed.Wait()
	}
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
	*turns, o.ready = o.ready, (*turns)[:0]
	for _, c := range *turns {
		c.scheduled = false
	}
	o.changed.Broadcast()
	return true
}

func (o *outbox) write(out *frames) bool {
	for p := range slices.Chunk(out.bytes, writeBytes) {
		_ = o.socket.SetWriteDeadline(time.Now().Add(2 * keepAlive)) // if the socket is closed, the write says so
		if _, err := o.socket.Write(p); err != nil {
			return false
		}
	}
	out.bytes = out.bytes[:0]
	if cap(out.bytes) > writeBytes {
		out.bytes = nil
	}
	return true
}
