package client

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/reel/reel/wire"
)

// drainGrace is how long the application gets to settle what it holds, once its
// broker has begun to shut down.
const drainGrace = 2 * time.Second

var errDraining = fmt.Errorf("broker is %w: it is shutting down", ErrUnavailable)

// leg is a consumer's part on one partition, through all its attachments.
// Consumer.mu guards it.
type leg struct {
	consumer *Consumer

	link *attachment // nil while it is away
	turn uint32      // counts its requests to attach
	// ticket is for what it hands out. Attachment is the consumer's id and the
	// turn, or zero from the moment that the broker stops listening to link.
	ticket wire.Ticket
	// place is what it presents when it attaches. That moves on only with a reset,
	// so a reset that is lost with a connection is owed again.
	place       wire.Place
	incarnation uint64
	bornAt      uint32 // the first turn in that incarnation

	queue    []*delivery
	unpacker wire.Unpacker // loaded with the head of queue
	listed   bool          // in Consumer.ready
	last     mark          // of the last message handed out
	held     int           // handed out and not settled; an ack that is repeated makes it low
	unsent

	// These wait for a receive call.
	reset   Reset
	evicted Range
	stalled error

	// settles counts calls like Ack, and synced those known to be durable.
	settles, synced uint64
	left            error // why the last attachment ended
	lost            error // left, if acks may have been lost to it and nobody has been told
	lostLately      bool  // since it last attached; the messages of earlier losses have come again
	// handlers cancel the contexts of worker pools, which last for one epoch of one attachment.
	handlers map[*pool]context.CancelCauseFunc
}

// partition needs no lock, as it never changes.
func (l *leg) partition() int { return int(l.ticket.Partition) }

func (l *leg) request(op wire.Op) *wire.Request {
	return l.consumer.sub.Partition(l.partition()).request(op)
}

// attach gives the leg a link, unless it returns an error.
func (l *leg) attach(ctx context.Context, p *patience) error {
	c, o := l.consumer, &l.consumer.options
	req := l.request(wire.OpAttach)
	req.Lane = o.Lane
	req.Attach = wire.Attach{
		Name: o.Name, MaxInFlight: o.MaxInFlight, MaxInFlightBytes: o.MaxInFlightBytes,
		Priority: o.Priority, Form: o.Form, Window: c.window,
	}
	return c.sub.scope.route.atLeader(ctx, l.partition(), p, *req, func(conn *conn, req *wire.Request, x *exchange) {
		conn.needLease()
		c.mu.Lock()
		defer c.mu.Unlock()
		l.turn++
		req.Session, req.Attach.Last = wire.Session{ID: c.session, Turn: l.turn}, l.place
		x.stream = &attachment{leg: l, conn: conn, exchange: x, turn: l.turn, tries: p.tries}
	}).err
}

// reattach tries for as long as the consumer lives, having failed so many times
// already, the last of them for cause.
func (l *leg) reattach(tries int, cause error) {
	c := l.consumer
	p := &patience{client: c.client, forever: true, tries: tries}
	again, err := true, error(nil)
	if cause != nil {
		again, err = c.sub.scope.route.recover(c.life, l.partition(), p, cause)
	}
	if again {
		err = l.attach(c.life, p)
	}
	if err != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.fail(err)
	}
}

// fence makes sure that nothing prefetched so far is handed out, and stops the
// handlers of what has been.
func (l *leg) fence(cause error) {
	l.emptyQueue()
	l.discard()
	l.held = 0
	l.setStalled(nil)
	for _, cancel := range l.handlers {
		cancel(cause)
	}
	clear(l.handlers)
}

func (l *leg) emptyQueue() {
	c := l.consumer
	for _, d := range l.queue {
		if c.vetting == d {
			c.vetting = nil
			c.changed.broadcast()
		}
		d.release()
	}
	l.queue = nil
}

// leave sends what is unsent and asks the broker to detach the leg, if it is attached.
func (l *leg) leave(cause error) {
	if l.ticket.Attachment == 0 {
		return
	}
	l.flush()
	l.fence(cause)
	l.ticket.Attachment, l.left = 0, cause
	l.link.conn.cancel(l.link.exchange)
}

// begin starts the epoch of r.
func (l *leg) begin(r Reset) {
	l.fence(fmt.Errorf("%w: a seek has begun epoch %d", ErrStaleEpoch, r.Epoch))
	r.Partition = l.partition()
	l.reset, l.evicted, l.lost = l.reset.Then(r), Range{}, nil
	l.ticket.Epoch, l.place.Epoch, l.place.Incarnation = r.Epoch, r.Epoch, l.incarnation
	l.notice()
}

func (l *leg) notice() {
	c := l.consumer
	if !slices.Contains(c.noticed, l) {
		c.noticed = append(c.noticed, l)
	}
	c.changed.broadcast()
}

func (l *leg) setStalled(err error) {
	if l.stalled != nil {
		l.consumer.stalled--
	}
	if l.stalled = err; err != nil {
		l.consumer.stalled++
		l.consumer.changed.broadcast()
	}
}

// attachment is one stream of a leg. Consumer.mu guards what changes.
type attachment struct {
	leg      *leg
	conn     *conn
	exchange *exchange
	turn     uint32

	tries    int           // that it took to get here; 0 once it has proved to work
	since    time.Duration // when it opened
	settles  uint64        // the leg's, when it opened
	due      bool          // in conn.unflushed
	draining bool
	grace    *time.Timer
}

// unsynced reports whether acks were made on a that are not known to be durable.
func (a *attachment) unsynced() bool { return a.leg.settles > max(a.leg.synced, a.settles) }

func (a *attachment) opened(reply *wire.Reply) {
	l, c, now := a.leg, a.leg.consumer, reply.Attached
	c.mu.Lock()
	defer c.mu.Unlock()
	l.link, l.lostLately = a, false
	a.since, a.settles = c.client.now(), l.settles
	l.ticket.Attachment, l.ticket.Epoch = uint64(c.id)<<32|uint64(a.turn), now.Epoch
	if l.incarnation != now.Incarnation {
		l.incarnation, l.bornAt = now.Incarnation, a.turn
	}
	l.place.Standing = now.Standing
	switch was := l.place; {
	case was.Epoch == 0 || was.Epoch == now.Epoch && (was.Incarnation == 0 || was.Incarnation == now.Incarnation):
		l.place = now.Place
	case !now.Notify:
		l.begin(Reset{Epoch: now.Epoch, Offset: reply.Offset})
	}
	if c.err != nil {
		l.leave(c.err)
	} else if a.conn.retired.Load() {
		l.leave(errDraining)
	}
}

func (a *attachment) frame(kind wire.FrameKind, body []byte) error {
	switch kind {
	case wire.FrameDeliver:
		return a.deliver()
	case wire.FrameReset:
		r, err := wire.ParseReset(body)
		if err == nil {
			a.reset(r)
		}
		return err
	case wire.FrameNotice:
		var n wire.Notice
		err := wire.DecodeBody(body, &n)
		if err == nil {
			a.notice(&n)
		}
		return err
	default:
		return unexpected(kind)
	}
}

func (a *attachment) deliver() error {
	d := deliveries.Get().(*delivery)
	d.block, d.users = a.conn.in.Keep(), 1
	if err := wire.ParseDelivery(d.block.B, &d.Delivery); err != nil {
		return err
	}
	d.rest = d.Spans

	l, c := a.leg, a.leg.consumer
	c.mu.Lock()
	defer c.mu.Unlock()
	if d.Epoch != l.ticket.Epoch {
		return protocolError(fmt.Sprintf("a delivery of epoch %d in epoch %d", d.Epoch, l.ticket.Epoch))
	}
	if l.ticket.Attachment == 0 || a.draining {
		d.release()
		return nil
	}
	if l.queue = append(l.queue, d); len(l.queue) == 1 {
		l.unpacker.Load(d.Batches)
	}
	if !l.listed {
		l.listed, c.ready = true, append(c.ready, l)
	}
	a.tries = 0
	l.setStalled(nil)
	c.changed.broadcast()
	return nil
}

// reset empties the queue and confirms, here on the connection's reader, so that
// a seek never waits for the application.
func (a *attachment) reset(r Reset) {
	l := a.leg
	l.consumer.mu.Lock()
	defer l.consumer.mu.Unlock()
	l.begin(r)
	l.put(&wire.Settle{Verb: wire.VerbConfirm})
}

func (a *attachment) notice(n *wire.Notice) {
	l := a.leg
	l.consumer.mu.Lock()
	defer l.consumer.mu.Unlock()
	if lost := n.Evicted; lost != nil {
		if l.evicted.Len() > 0 {
			lost.First, lost.End = min(lost.First, l.evicted.First), max(lost.End, l.evicted.End)
		}
		l.evicted = *lost
		l.notice()
	}
	if n.Stalled != nil {
		l.setStalled(n.Stalled)
	} else if n.Resumed {
		l.setStalled(nil)
	}
}

// wake has receive calls look again, as the lease has been renewed.
func (a *attachment) wake() {
	c := a.leg.consumer
	c.mu.Lock()
	defer c.mu.Unlock()
	c.changed.broadcast()
}

// drain leaves a broker that is shutting down, once the application has settled
// what it holds, so that none of it is handled twice.
func (a *attachment) drain() {
	l, c := a.leg, a.leg.consumer
	c.mu.Lock()
	defer c.mu.Unlock()
	if a.draining {
		return
	}
	a.draining = true
	l.emptyQueue()
	if l.held <= 0 {
		l.leave(errDraining)
		return
	}
	a.grace = time.AfterFunc(drainGrace, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if l.link == a {
			l.leave(errDraining)
		}
	})
}

func (a *attachment) ended(err error) {
	l, c := a.leg, a.leg.consumer
	c.mu.Lock()
	defer c.mu.Unlock()
	if a.grace != nil {
		a.grace.Stop()
	}
	sought := errors.Is(err, ErrStaleEpoch) // all that a broker without reset-notify can say
	switch {
	case err == nil && l.ticket.Attachment != 0:
		err = protocolError("a stream ended for no reason")
	case err == nil:
		err = l.left
	case l.settles > l.synced && !sought:
		l.lost, l.lostLately = err, l.lostLately || a.unsynced()
	}
	l.fence(err)
	l.link, l.ticket.Attachment, l.left = nil, 0, err
	c.changed.broadcast()

	if c.client.now()-a.since > time.Second {
		a.tries = 0
	}
	switch {
	case c.err != nil:
	case sought:
		c.client.spawn(func() { l.reattach(0, nil) })
	case transient(err):
		c.client.spawn(func() { l.reattach(a.tries, err) })
	default:
		c.fail(err)
	}
}
