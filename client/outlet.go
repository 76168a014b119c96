package client

import (
	"errors"
	"slices"
	"sync"

	"github.com/reel/reel/internal/frameio"
	"github.com/reel/reel/wire"
)

const (
	// maxUnanswered batches are on their way to a partition at once. A topic
	// remembers where it stored as many, so each resent one learns its offset.
	maxUnanswered = 64
	// eagerBatches may be on their way before a batch waits, and fills, until one
	// of them is answered. That is what batches a busy producer and not an idle one.
	eagerBatches = 2
)

// batch is records on their way to a partition.
type batch struct {
	builder   wire.Builder
	encoded   wire.Batch // once sealed
	bytes     int        // what it counts for in Producer.pending
	callbacks []callback
	loan      frameio.Loan // of encoded
	doubtful  bool         // it was sent, and no answer came
}

type callback struct {
	index int // of its record
	done  func(Appended, error)
}

var batches = sync.Pool{New: func() any { return new(batch) }}

func (b *batch) free() {
	const maxPooledBytes = 4 << 20
	if b.bytes <= maxPooledBytes && !b.loan.Out() {
		clear(b.callbacks)
		*b = batch{builder: b.builder, callbacks: b.callbacks[:0]}
		batches.Put(b)
	}
}

// outlet is a producer's pipeline to one partition. Producer.mu guards it.
type outlet struct {
	producer  *Producer
	partition int

	open     *batch   // takes the next record
	queue    []*batch // sealed and unanswered, oldest first
	sent     int      // how many of queue have gone out on link
	sequence uint64
	// enqueued counts batches, and finished those whose callbacks have returned.
	enqueued, finished uint64

	link       *publishing // nil while there is no stream
	connecting bool
	turn       uint32
	patience   *patience // since the last batch was stored; connect's while that runs
}

// newBatch starts a batch under the next sequence, unless options bring their own.
func (o *outlet) newBatch(options wire.BatchOptions) (*batch, error) {
	if options.Producer == "" {
		o.sequence++
		options.Producer, options.Sequence = o.producer.name, o.sequence
	}
	b := batches.Get().(*batch)
	return b, b.builder.Reset(options)
}

// seal queues the open batch, if it has records.
func (o *outlet) seal() {
	if b := o.open; b != nil && b.builder.Count() > 0 {
		o.open = nil
		o.enqueue(b)
	}
}

func (o *outlet) enqueue(b *batch) {
	b.encoded = b.builder.Batch()
	o.queue = append(o.queue, b)
	o.enqueued++
	if p := o.producer; p.turn == o.partition {
		p.turn++
	}
}

// busy reports whether something is under way that will end in a push.
func (o *outlet) busy() bool { return o.connecting || o.sent >= eagerBatches }

func (o *outlet) idle() bool {
	return len(o.queue) == 0 && (o.open == nil || o.open.builder.Count() == 0)
}

// push sends what can go now.
func (o *outlet) push() {
	if o.link == nil {
		o.reconnect(nil)
		return
	}
	if len(o.queue) < eagerBatches {
		o.seal()
	}
	for conn := o.link.conn; o.sent < min(len(o.queue), maxUnanswered); o.sent++ {
		b := o.queue[o.sent]
		conn.out.Lend(wire.FramePublish, o.link.exchange.id, fit(b.encoded, conn.using()), &b.loan)
	}
}

// fit returns b's bytes, decompressed if the broker could not.
func fit(b wire.Batch, features wire.FeatureSet) []byte {
	if b.Flags()&(wire.FlagZstd|wire.FlagS2) == 0 || b.Flags()&features.Avoid() == 0 {
		return b.Bytes()
	}
	var u wire.Unpacker
	u.Load(b.Bytes())
	plain, err := u.Repack(nil, []wire.Span{{Range: b.Offsets()}}, features.Avoid())
	if err != nil {
		return b.Bytes() // which the broker refuses, by the feature's name
	}
	return plain
}

// reconnect opens a stream in the background, if there is anything to send.
// cause is what ended the last one.
func (o *outlet) reconnect(cause error) {
	if o.connecting || o.idle() {
		return
	}
	o.connecting = true
	// A copy, because a stream that opens makes the outlet's own anew at once.
	p := *o.patience
	o.producer.scope.route.client.spawn(func() { o.connect(&p, cause) })
}

func (o *outlet) connect(patience *patience, err error) {
	p, r := o.producer, o.producer.scope.route
	again := true
	if err != nil {
		again, err = r.recover(r.client.life, o.partition, patience, err)
	}
	var link *publishing
	if again {
		err = r.atLeader(r.client.life, o.partition, patience, wire.Request{Op: wire.OpPublish}, func(c *conn, req *wire.Request, x *exchange) {
			p.mu.Lock()
			defer p.mu.Unlock()
			o.turn++
			*o.patience = *patience
			link = &publishing{outlet: o, conn: c, exchange: x}
			req.Session, x.stream = wire.Session{ID: p.session, Turn: o.turn}, link
		}).err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err == nil || link != nil && link.wasOpen {
		return // the stream has taken over
	}
	if r.client.life.Err() != nil {
		err = errClientClosed
	}
	o.connecting = false
	o.fail(err, true)
}

// fail ends the oldest batch with err, or all of them. It unlocks for their callbacks.
func (o *outlet) fail(err error, all bool) {
	p := o.producer
	o.seal()
	n := len(o.queue)
	if p.forgiving && !all {
		n = min(n, 1)
	}
	failed := slices.Clone(o.queue[:n])
	o.queue, o.patience.tries = slices.Delete(o.queue, 0, n), 0
	for _, b := range failed {
		if b.doubtful {
			p.stats.Unknown += uint64(b.builder.Count())
		} else {
			p.stats.Refused += uint64(b.builder.Count())
		}
	}
	errorOf := func(b *batch) error {
		if b.doubtful {
			return unknownOutcome(err)
		}
		return err
	}
	if n > 0 && p.err == nil && !p.forgiving {
		p.err = errorOf(failed[0])
	}
	for _, b := range failed {
		o.finish(b, Appended{}, errorOf(b))
	}
	o.push()
}

// finish tells of a batch's outcome. It unlocks for the callbacks.
func (o *outlet) finish(b *batch, a Appended, err error) {
	p := o.producer
	if len(b.callbacks) > 0 {
		p.mu.Unlock()
		for _, c := range b.callbacks {
			a := a
			if err == nil && a.First != UnknownOffset {
				a.First += Offset(c.index)
			}
			c.done(a, err)
		}
		p.mu.Lock()
	}
	p.pending -= b.bytes
	o.finished++
	p.changed.broadcast()
	b.free()
}

// publishing is one stream of an outlet. The broker answers its batches in
// order, and ends it at the first that it refuses.
type publishing struct {
	outlet   *outlet
	conn     *conn
	exchange *exchange
	wasOpen  bool
}

func (s *publishing) opened(reply *wire.Reply) {
	o := s.outlet
	o.producer.scope.route.setFormat(reply.TopicOptions.Format)
	o.producer.mu.Lock()
	defer o.producer.mu.Unlock()
	s.wasOpen, o.link, o.connecting = true, s, false
	o.push()
}

func (s *publishing) frame(kind wire.FrameKind, body []byte) error {
	if kind != wire.FrameStored {
		return unexpected(kind)
	}
	a, err := wire.ParseStored(body)
	if err != nil {
		return err
	}
	o, p := s.outlet, s.outlet.producer
	p.mu.Lock()
	defer p.mu.Unlock()
	if o.link != s || o.sent == 0 {
		return protocolError("a confirmation of nothing")
	}
	b := o.queue[0]
	o.queue, o.sent, o.patience.tries = slices.Delete(o.queue, 0, 1), o.sent-1, 0
	p.stats.Stored += uint64(b.builder.Count())
	o.push()
	// That the client itself had to send it twice is no news to the caller.
	a.Partition, a.Duplicate = o.partition, a.Duplicate && !b.doubtful
	o.finish(b, a, nil)
	return nil
}

func (s *publishing) ended(err error) {
	o := s.outlet
	o.producer.mu.Lock()
	defer o.producer.mu.Unlock()
	if o.link != s {
		return
	}
	if err == nil {
		err = protocolError("a stream ended for no reason")
	}
	sent := o.queue[:o.sent]
	o.link, o.sent = nil, 0
	doubt := inDoubt(err)
	// A batch that is refused for what it holds, or for want of room, is not a
	// duplicate. So no earlier try stored it, nor any that was sent behind it.
	certain := !doubt && (errors.Is(err, ErrInvalid) || errors.Is(err, ErrTooLarge) || errors.Is(err, ErrFull))
	for _, b := range sent {
		b.doubtful = doubt || b.doubtful && !certain
	}
	switch {
	case transient(err):
		o.reconnect(err)
	case len(sent) > 0:
		o.fail(err, doubt)
	}
}
