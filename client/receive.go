package client

import (
	"context"
	"slices"
	"sync"

	"github.com/reel/reel/internal/frameio"
	"github.com/reel/reel/wire"
)

// delivery is a prefetched frame. Consumer.mu guards it.
type delivery struct {
	wire.Delivery
	block *frameio.Block
	rest  []wire.Span // not yet handed out
	// vetted bounds the offsets of a suspect delivery that may be handed out.
	vetted Offset
	users  int // its queue, and Views in progress
}

var deliveries = sync.Pool{New: func() any { return new(delivery) }}

func (d *delivery) release() {
	if d.users--; d.users == 0 {
		d.block.Free()
		*d = delivery{Delivery: wire.Delivery{Spans: d.Spans}}
		deliveries.Put(d)
	}
}

// Receive waits for a message, whose bytes are the caller's to keep. If ctx has
// ended it takes nothing.
//
// Receive calls run [ConsumerOptions.OnReset] after a seek. They return an
// [*EvictionError] once, as a notice, and a [*DamageError] until its range is
// skipped or sought past.
func (c *Consumer) Receive(ctx context.Context) (m Message, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	l, err := c.await(ctx, 1)
	if err != nil {
		return m, err
	}
	t, s := l.next(1)
	if m, err = l.unpacker.Message(t, s.First, s.Attempt); err != nil {
		c.fail(err)
		return m, err
	}
	l.handOut(s)
	if c.options.Form != FormNative {
		wire.LowerDecaton(&m, c.options.Form)
	}
	return m, nil
}

// ReceiveBatch waits for a message, and returns it with as many more as have
// been prefetched, up to buf.Max. They are valid until buf is used again.
func (c *Consumer) ReceiveBatch(ctx context.Context, buf *Buffer) ([]Message, error) {
	_, err := c.fill(ctx, buf, nil)
	return buf.Messages(), err
}

// View is ReceiveBatch without the copy: it calls f with messages whose bytes
// are read-only, and valid only until f returns. It returns f's error.
func (c *Consumer) View(ctx context.Context, buf *Buffer, f func([]Message) error) error {
	borrowed, err := c.fill(ctx, buf, make([]*delivery, 0, 32))
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, d := range borrowed {
			d.release()
		}
	}()
	if err != nil {
		return err
	}
	return f(buf.Messages())
}

// fill copies messages into buf, or if borrowed is not nil, lends them, and
// appends there the deliveries that it has kept for that.
func (c *Consumer) fill(ctx context.Context, buf *Buffer, borrowed []*delivery) ([]*delivery, error) {
	room := buf.Reset()
	c.mu.Lock()
	defer c.mu.Unlock()
	l, err := c.await(ctx, room)
	for l != nil {
		d := l.queue[0]
		if borrowed != nil {
			d.users++
			borrowed = append(borrowed, d)
		}
		suspect := d.Suspect
		for more := true; more; {
			t, s := l.next(room)
			if err := l.unpacker.Unpack(buf, t, s, borrowed != nil); err != nil {
				buf.Reset()
				c.fail(err)
				return borrowed, err
			}
			room -= int(s.Len())
			more = l.handOut(s) && room > 0
		}
		if room == 0 || suspect {
			break
		}
		l = c.pick(0)
	}
	if c.options.Form != FormNative {
		for ms := buf.Messages(); len(ms) > 0; ms = ms[1:] {
			wire.LowerDecaton(&ms[0], c.options.Form)
		}
	}
	return borrowed, err
}

// await returns a leg with a message that may be handed out now, to a caller
// that has room for so many. It needs c.mu, and unlocks it to wait.
func (c *Consumer) await(ctx context.Context, room int) (*leg, error) {
	for {
		err := ctx.Err()
		switch {
		case err != nil:
		case c.err != nil:
			err = c.err
		case c.resetting:
			err = c.changed.wait(ctx, &c.mu)
		case len(c.noticed) > 0:
			err = c.tell(c.noticed[0])
		default:
			if l := c.pick(room); l != nil {
				return l, nil
			}
			if err = c.stall(); err == nil {
				err = c.changed.wait(ctx, &c.mu)
			}
		}
		if err != nil {
			return nil, err
		}
	}
}

// tell passes on one thing that l has to tell of. It unlocks for OnReset.
func (c *Consumer) tell(l *leg) error {
	if r := l.reset; r.Epoch != 0 {
		l.reset = Reset{}
		if c.options.OnReset == nil {
			return nil
		}
		return c.runOnReset(l, r)
	}
	c.noticed = slices.Delete(c.noticed, 0, 1)
	if lost := l.evicted; lost.Len() > 0 {
		l.evicted = Range{}
		return &EvictionError{Partition: int(l.ticket.Partition), Lost: lost}
	}
	return nil
}

func (c *Consumer) runOnReset(l *leg, r Reset) (err error) {
	told := false
	c.resetting = true
	c.mu.Unlock()
	defer func() { // also if it panics
		c.mu.Lock()
		if c.resetting = false; !told {
			l.reset = r.Then(l.reset)
		}
		c.changed.broadcast()
	}()
	err = c.options.OnReset(r)
	told = err == nil
	return err
}

func (c *Consumer) stall() error {
	if c.stalled > 0 {
		for _, l := range c.ownLegs() {
			if l.stalled != nil && len(l.queue) == 0 {
				return l.stalled
			}
		}
	}
	return nil
}

// pick returns the first leg with a message that may be handed out now. Given
// room, it starts to vet that many suspects if it comes across them; given none,
// it passes over suspects, which do not share a receive call with others.
func (c *Consumer) pick(room int) *leg {
	for i := 0; i < len(c.ready); i++ {
		l := c.ready[i]
		if len(l.queue) == 0 {
			l.listed = false
			c.ready = slices.Delete(c.ready, i, i+1)
			i--
			continue
		}
		switch d := l.queue[0]; {
		case !l.link.conn.leased(c.client.now()):
		case !d.Suspect || room > 0 && d.rest[0].First < d.vetted:
			return l
		case room > 0 && c.vetting == nil:
			l.vet(d, room)
		}
	}
	return nil
}

// next returns at most room messages from the head of the queue.
func (l *leg) next(room int) (wire.Ticket, wire.Span) {
	d := l.queue[0]
	t, s := l.ticket, d.rest[0]
	t.Pass, s.End = d.Pass, s.First+Offset(min(s.Len(), uint64(room)))
	if d.Suspect {
		s.End = min(s.End, d.vetted)
	}
	return t, s
}

// handOut takes s, from next, off the queue. It reports whether the same
// delivery has more that may follow.
func (l *leg) handOut(s wire.Span) (more bool) {
	c, d := l.consumer, l.queue[0]
	l.handedOut(d.Pass, s)
	if d.rest[0].First = s.End; d.rest[0].Len() == 0 {
		d.rest = d.rest[1:]
	}
	if d.Suspect && s.End == d.vetted {
		c.vetting = nil
		c.changed.broadcast()
	}
	if len(d.rest) > 0 {
		return !d.Suspect || s.End < d.vetted
	}

	d.release()
	l.queue[0] = nil
	if len(l.queue) == 1 {
		l.queue = l.queue[:0] // which keeps its room, for a consumer that keeps up
	} else {
		l.queue = l.queue[1:]
		l.unpacker.Load(l.queue[0].Batches)
	}
	if len(c.ready) > 1 { // the next partition's turn
		i := slices.Index(c.ready, l)
		c.ready = append(slices.Delete(c.ready, i, i+1), l)
	}
	return false
}

// vet has the broker save the hand-over of d's next n messages. An earlier holder
// died with them, and if they kill this process too, the attempt must count.
func (l *leg) vet(d *delivery, n int) {
	c, link := l.consumer, l.link
	var end Offset
	for _, s := range d.rest {
		take := min(s.Len(), uint64(n))
		if end, n = s.First+Offset(take), n-int(take); n == 0 {
			break
		}
	}
	c.vetting = d
	l.mark(d.Pass, end)
	l.flush()
	epoch := l.ticket.Epoch
	// If the request cannot be sent, the connection is ending, and the queue with it.
	_ = link.conn.begin(l.request(wire.OpSyncSubscription), &exchange{answered: func(a answer) {
		c.mu.Lock()
		defer c.mu.Unlock()
		switch {
		case l.link != link || l.ticket.Epoch != epoch || c.vetting != d:
		case a.err == nil:
			d.vetted = end
			c.changed.broadcast()
		case transient(a.err):
			l.leave(a.err)
		default:
			c.fail(a.err)
		}
	}})
}
