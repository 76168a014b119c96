package client

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/reel/reel/wire"
)

const (
	// flushDelay is the longest that an ack, a grant or a report of a hand-over
	// waits for others to share its frame. None waits that a delivery may hang on.
	flushDelay = time.Millisecond
	// maxReasonBytes bounds what Reject passes on.
	maxReasonBytes = 1 << 10
)

// Ack marks deliveries as done. It is safe to repeat, and never waits: acks
// travel in the background, and [Consumer.Sync] makes them durable. Receipts
// from before a seek that the client has heard of give [ErrStaleEpoch], while the
// others of the same call apply.
func (c *Consumer) Ack(rs ...Receipt) error {
	return c.eachRange(rs, func(l *leg, _ wire.Pass, r Range) {
		if n := len(l.acks); n > 0 && l.acks[n-1].End == r.First {
			l.acks[n-1].End = r.End
		} else {
			l.acks = append(l.acks, r)
		}
		l.acked += int(r.Len())
		if len(l.acks) == wire.MaxSettleRanges {
			l.flush()
		}
	})
}

// AckThrough acks r, and what the consumer still holds of r's partition that was
// handed out before it.
func (c *Consumer) AckThrough(r Receipt) error {
	return c.eachRange([]Receipt{r}, func(l *leg, pass wire.Pass, r Range) {
		l.send(wire.Settle{Verb: wire.VerbAckThrough, Pass: pass}, r)
		if l.last == (mark{pass, r.End}) {
			l.held = 0
		}
	})
}

// Nack fails an attempt. The messages come again after delay, or if that is zero,
// after the subscription's back-off.
func (c *Consumer) Nack(delay time.Duration, rs ...Receipt) error {
	return c.settle(wire.Settle{Verb: wire.VerbNack, Delay: max(delay, 0)}, rs)
}

// Extend makes the ack timeout end d from now, or if d is zero, a whole timeout from now.
func (c *Consumer) Extend(d time.Duration, rs ...Receipt) error {
	return c.eachRange(rs, func(l *leg, pass wire.Pass, r Range) {
		l.send(wire.Settle{Verb: wire.VerbExtend, Pass: pass, Delay: max(d, 0)}, r)
		l.held += int(r.Len()) // still
	})
}

// Release gives messages back at once, and costs them no attempt.
func (c *Consumer) Release(rs ...Receipt) error {
	return c.settle(wire.Settle{Verb: wire.VerbRelease}, rs)
}

// Reject moves messages to the dead-letter topic, with up to 1 KiB of reason.
func (c *Consumer) Reject(reason string, rs ...Receipt) error {
	if len(reason) > maxReasonBytes {
		reason = strings.ToValidUTF8(reason[:maxReasonBytes], "")
	}
	return c.settle(wire.Settle{Verb: wire.VerbReject, Reason: reason}, rs)
}

// Stale reports whether the client has heard of a seek since r was delivered.
func (c *Consumer) Stale(r Receipt) bool {
	t, _ := wire.OpenReceipt(r)
	c.mu.Lock()
	defer c.mu.Unlock()
	l := c.issuer(t)
	return l != nil && l.stale(t)
}

func (c *Consumer) settle(s wire.Settle, rs []Receipt) error {
	return c.eachRange(rs, func(l *leg, pass wire.Pass, r Range) {
		s.Pass = pass
		l.send(s, r)
	})
}

// eachRange calls f, under c.mu, for each run of receipts that still count.
func (c *Consumer) eachRange(rs []Receipt, f func(*leg, wire.Pass, Range)) (err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return c.err
	}
	var last *leg
	for len(rs) > 0 {
		t, r := wire.ReceiptRun(rs)
		rs = rs[r.Len():]
		switch l := c.issuer(t); {
		case l == nil:
			err = fmt.Errorf("%w receipt: it is not from consumer %q", ErrInvalid, c.Name())
		case l.stale(t):
			if err == nil {
				err = fmt.Errorf("%w: %d, and the subscription is in epoch %d", ErrStaleEpoch, t.Epoch, l.ticket.Epoch)
			}
		case t.Attachment != l.ticket.Attachment:
			l.lost, l.lostLately = l.left, l.ticket.Attachment == 0
		default:
			if last != l && last != nil {
				last.settled()
			}
			last = l
			l.settles++
			l.held -= int(r.Len())
			f(l, t.Pass, r)
		}
	}
	if last != nil {
		last.settled()
	}
	return err
}

// issuer returns the leg that a ticket is from, if it is this consumer's.
func (c *Consumer) issuer(t wire.Ticket) *leg {
	if uint32(t.Attachment>>32) != c.id || uint(t.Partition) >= uint(len(c.legs)) {
		return nil
	}
	return c.legs[t.Partition]
}

func (l *leg) stale(t wire.Ticket) bool {
	return t.Epoch != l.ticket.Epoch || uint32(t.Attachment) < l.bornAt
}

// mark says that the application has been handed all of a pass below an offset.
type mark struct {
	pass wire.Pass
	end  Offset
}

// unsent is what a leg has yet to tell the broker, all of it in the present epoch.
type unsent struct {
	acks    []Range
	acked   int // messages in acks
	marks   []mark
	permits int
}

func (u *unsent) discard() { *u = unsent{acks: u.acks[:0], marks: u.marks[:0]} }

func (l *leg) mark(pass wire.Pass, end Offset) {
	if n := len(l.marks); n > 0 && l.marks[n-1].pass == pass {
		l.marks[n-1].end = end
	} else {
		l.marks = append(l.marks, mark{pass, end})
	}
}

// handedOut notes that the application has been given s.
func (l *leg) handedOut(pass wire.Pass, s wire.Span) {
	l.mark(pass, s.End)
	l.last = mark{pass, s.End}
	l.held += int(s.Len())
	// A window as large as MaxInFlight is reopened by acks, which take the grant along.
	c := l.consumer
	if l.permits += int(s.Len()); c.window < c.options.MaxInFlight && 2*l.permits >= c.window {
		l.flush()
	} else {
		l.flushSoon()
	}
}

// settled sends acks at once if deliveries may be waiting for them.
func (l *leg) settled() {
	switch {
	case l.link.draining && l.held <= 0:
		l.leave(errDraining)
	case len(l.queue) == 0 || 4*l.acked >= l.consumer.options.MaxInFlight:
		l.flush()
	default:
		l.flushSoon()
	}
}

// send sends s for r, after everything that came before it.
func (l *leg) send(s wire.Settle, r Range) {
	l.flush()
	s.Ranges = []Range{r}
	l.put(&s)
}

func (l *leg) put(s *wire.Settle) {
	s.Epoch = l.ticket.Epoch
	id := l.link.exchange.id
	l.link.conn.out.Put(32+len(s.Reason)+4*len(s.Ranges), func(dst []byte) []byte { return wire.AppendSettle(dst, id, s) })
}

// flush sends all that is unsent. Acks go before the reports of hand-overs, which
// then leave the broker little to do.
func (l *leg) flush() {
	if l.ticket.Attachment == 0 {
		return
	}
	if l.permits > 0 {
		l.put(&wire.Settle{Verb: wire.VerbGrant, Permits: l.permits})
	}
	if len(l.acks) > 0 && l.link.conn.using().Has(wire.FeatureRangeAcks) {
		l.put(&wire.Settle{Verb: wire.VerbAck, Ranges: l.acks})
	} else if len(l.acks) > 0 {
		l.putSingleAcks()
	}
	for _, m := range l.marks {
		l.put(&wire.Settle{Verb: wire.VerbHandedOver, Pass: m.pass, Ranges: []Range{{End: m.end}}})
	}
	l.discard()
}

func (l *leg) putSingleAcks() {
	singles := make([]Range, 0, min(l.acked, wire.MaxSettleRanges))
	left := l.acked
	for _, r := range l.acks {
		for o := r.First; o < r.End; o++ {
			singles = append(singles, Range{First: o, End: o + 1})
			if left--; left == 0 || len(singles) == cap(singles) {
				l.put(&wire.Settle{Verb: wire.VerbAck, Ranges: singles})
				singles = singles[:0]
			}
		}
	}
}

// flushSoon has l flushed within flushDelay, or before the connection's next request.
func (l *leg) flushSoon() {
	if l.link.due {
		return
	}
	l.link.due = true
	c := l.link.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	switch c.unflushed = append(c.unflushed, l.link); {
	case len(c.unflushed) > 1 || c.err != nil:
	case c.flusher == nil:
		c.flusher = time.AfterFunc(flushDelay, c.flush)
	default:
		c.flusher.Reset(flushDelay)
	}
}

// flush sends what the connection's consumers have held back.
func (c *conn) flush() {
	c.flushing.Lock()
	defer c.flushing.Unlock()
	c.mu.Lock()
	c.flushed, c.unflushed = c.unflushed, c.flushed[:0]
	c.mu.Unlock()
	for _, a := range c.flushed {
		a.leg.consumer.mu.Lock()
		a.due = false
		a.leg.flush()
		a.leg.consumer.mu.Unlock()
	}
	clear(c.flushed)
}

// sync is Consumer.Sync for one partition.
func (l *leg) sync(ctx context.Context) error {
	c := l.consumer
	c.mu.Lock()
	l.flush()
	link, settles := l.link, l.settles
	unsynced := settles > l.synced && l.lost == nil
	c.mu.Unlock()

	var err error
	if link != nil {
		// On the same connection, or it could overtake the acks.
		if _, err = link.conn.call(ctx, l.request(wire.OpSyncSubscription)); transient(err) {
			err = lostAcks(err)
		}
	} else if unsynced {
		err = c.sub.syncPartition(ctx, l.partition())
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		return err
	}
	l.synced = max(l.synced, settles)
	if cause := l.lost; cause != nil {
		l.lost = nil
		return lostAcks(cause)
	}
	return nil
}
