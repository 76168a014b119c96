package client

import (
	"errors"
	"slices"
	"sync"

	"github.com/reel/reel/internal/frameio"
	"github.com/reel/reel/wire"
)

// A producer keeps many batches in flight, and must store each once and in order
// even if the connection breaks. Every batch carries the producer's name and a
// sequence number, by which the broker recognises a duplicate. So a batch stays
// queued until it is confirmed, and a new stream simply sends the whole queue
// again.

const (
	// maxUnanswered is the most batches in flight to one partition. A topic
	// remembers the offsets of that many, so it can answer any that is sent again.
	maxUnanswered = 64
	// eagerBatches is how many batches may be in flight before the next one is
	// kept open, to fill until an answer comes. An idle producer thus sends at
	// once, and a busy one sends large batches, with no timer.
	eagerBatches = 2
)

// batch is a group of records for one partition, from the first Send to the
// outcome.
type batch struct {
	builder     wire.Builder
	encoded     wire.Batch // set when it is sealed
	bytes       int        // what it counts for in Producer.pending
	callbacks   []callback
	loan        frameio.Loan // tracks whether a connection's writer still uses encoded
	maybeStored bool         // it was sent, and no answer came
}

type callback struct {
	index int // of its record within the batch
	done  func(Appended, error)
}

var batches = sync.Pool{New: func() any { return new(batch) }}

// free returns b to the pool, unless it is large or a writer still uses its bytes.
func (b *batch) free() {
	const maxPooledBytes = 4 << 20
	if b.bytes <= maxPooledBytes && !b.loan.Out() {
		clear(b.callbacks)
		*b = batch{builder: b.builder, callbacks: b.callbacks[:0]}
		batches.Put(b)
	}
}

// partitionProducer is a producer's state for one partition. Producer.mu guards
// it, and the caller of every method but connect holds that lock.
type partitionProducer struct {
	producer  *Producer
	partition int

	open     *batch   // takes the next record
	queue    []*batch // sealed and unanswered, oldest first
	sent     int      // how many of queue have been sent on stream
	sequence uint64   // of the newest batch
	// enqueued counts batches, and finished those whose callbacks have returned.
	enqueued, finished uint64

	stream      *publishStream // nil while there is no stream
	connecting  bool
	sessionTurn uint32   // counts publish requests; see wire.Session
	backoff     *backoff // counts failures since a batch was last stored; connect works on a copy
}

// newBatch starts a batch under the next sequence, unless options bring their own.
func (pp *partitionProducer) newBatch(options wire.BatchOptions) (*batch, error) {
	if options.Producer == "" && options.Sequence == 0 {
		pp.sequence++
		options.Producer, options.Sequence = pp.producer.name, pp.sequence
	}
	b := batches.Get().(*batch)
	return b, b.builder.Reset(options)
}

// seal queues the open batch, if it has records.
func (pp *partitionProducer) seal() {
	if b := pp.open; b != nil && b.builder.Count() > 0 {
		pp.open = nil
		pp.enqueue(b)
	}
}

// enqueue seals b and queues it. Records with no key then move on to the next
// partition, if they were going to this one.
func (pp *partitionProducer) enqueue(b *batch) {
	b.encoded = b.builder.Batch()
	pp.queue = append(pp.queue, b)
	pp.enqueued++
	if p := pp.producer; p.keylessPartition == pp.partition {
		p.keylessPartition++
	}
}

// busy reports whether a connection or an answer is awaited, whose arrival will
// call push.
func (pp *partitionProducer) busy() bool { return pp.connecting || pp.sent >= eagerBatches }

func (pp *partitionProducer) idle() bool {
	return len(pp.queue) == 0 && (pp.open == nil || pp.open.builder.Count() == 0)
}

// push sends as many queued batches as may be in flight, or starts to connect if
// there is no stream.
func (pp *partitionProducer) push() {
	if pp.stream == nil {
		pp.reconnect(nil)
		return
	}
	if len(pp.queue) < eagerBatches {
		pp.seal()
	}
	for conn := pp.stream.conn; pp.sent < min(len(pp.queue), maxUnanswered); pp.sent++ {
		b := pp.queue[pp.sent]
		conn.out.Lend(wire.FramePublish, pp.stream.exchange.id, bytesFor(b.encoded, conn.negotiated()), &b.loan)
	}
}

// bytesFor returns b's bytes for a broker with the given features: decompressed,
// if that broker lacks b's compression.
func bytesFor(b wire.Batch, features wire.FeatureSet) []byte {
	if b.Flags()&(wire.FlagZstd|wire.FlagS2) == 0 || b.Flags()&features.Avoid() == 0 {
		return b.Bytes()
	}
	var u wire.Unpacker
	u.Load(b.Bytes())
	plain, err := u.Repack(nil, []wire.Span{{Range: b.Offsets()}}, features.Avoid())
	if err != nil {
		return b.Bytes() // the broker will refuse it, and name the missing feature
	}
	return plain
}

// reconnect opens a stream in the background, if there is anything to send.
// cause is what ended the last one.
func (pp *partitionProducer) reconnect(cause error) {
	if pp.connecting || pp.idle() {
		return
	}
	pp.connecting = true
	// connect gets a copy, because it runs without the lock, and a stream that
	// opens may reset pp.backoff at once.
	retry := *pp.backoff
	pp.producer.scope.route.client.spawn(func() { pp.connect(&retry, cause) })
}

// connect opens a stream to the partition's leader, or fails every queued batch if
// it cannot. err is what ended the last stream, if anything did.
func (pp *partitionProducer) connect(retry *backoff, err error) {
	p, r := pp.producer, pp.producer.scope.route
	again := true
	if err != nil {
		again, err = r.prepareRetry(r.client.lifetime, pp.partition, retry, err)
	}
	var stream *publishStream
	if again {
		err = r.callLeader(r.client.lifetime, pp.partition, retry, wire.Request{Op: wire.OpPublish}, func(c *conn, req *wire.Request, x *exchange) {
			p.mu.Lock()
			defer p.mu.Unlock()
			pp.sessionTurn++
			*pp.backoff = *retry
			stream = &publishStream{owner: pp, conn: c, exchange: x}
			req.Session, x.stream = wire.Session{ID: p.session, Turn: pp.sessionTurn}, stream
		}).err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err == nil || stream != nil && stream.wasOpen {
		return // from here on, the stream's ended method handles failures
	}
	if r.client.lifetime.Err() != nil {
		err = errClientClosed
	}
	pp.connecting = false
	pp.fail(err, true)
}

// fail ends the queued batches with err. For a producer with independentBatches it
// ends only the oldest, unless all is set. It releases Producer.mu while their
// callbacks run.
func (pp *partitionProducer) fail(err error, all bool) {
	p := pp.producer
	pp.seal()
	n := len(pp.queue)
	if p.independentBatches && !all {
		n = min(n, 1)
	}
	failed := slices.Clone(pp.queue[:n])
	pp.queue, pp.backoff.tries = slices.Delete(pp.queue, 0, n), 0
	for _, b := range failed {
		if b.maybeStored {
			p.stats.Unknown += uint64(b.builder.Count())
		} else {
			p.stats.Refused += uint64(b.builder.Count())
		}
	}
	errorOf := func(b *batch) error {
		if b.maybeStored {
			return unknownOutcome(err)
		}
		return err
	}
	if n > 0 && p.err == nil && !p.independentBatches {
		p.err = errorOf(failed[0])
	}
	for _, b := range failed {
		pp.finish(b, Appended{}, errorOf(b))
	}
	pp.push()
}

// finish reports a batch's outcome and frees it. It releases Producer.mu while the
// callbacks run.
func (pp *partitionProducer) finish(b *batch, a Appended, err error) {
	p := pp.producer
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
	pp.finished++
	p.changed.broadcast()
	b.free()
}

// publishStream is the stream on which a partitionProducer sends, over one
// connection. The broker answers its batches in order, and ends it at the first
// that it refuses.
type publishStream struct {
	owner    *partitionProducer
	conn     *conn
	exchange *exchange
	wasOpen  bool
}

func (s *publishStream) opened(reply *wire.Reply) {
	pp := s.owner
	pp.producer.scope.route.setFormat(reply.TopicOptions.Format)
	pp.producer.mu.Lock()
	defer pp.producer.mu.Unlock()
	s.wasOpen, pp.stream, pp.connecting = true, s, false
	pp.push()
}

// frame handles the confirmation of the oldest batch in flight.
func (s *publishStream) frame(kind wire.FrameKind, body []byte) error {
	if kind != wire.FrameStored {
		return unexpected(kind)
	}
	a, err := wire.ParseStored(body)
	if err != nil {
		return err
	}
	pp, p := s.owner, s.owner.producer
	p.mu.Lock()
	defer p.mu.Unlock()
	if pp.stream != s || pp.sent == 0 {
		return protocolError("a confirmation of nothing")
	}
	b := pp.queue[0]
	pp.queue, pp.sent, pp.backoff.tries = slices.Delete(pp.queue, 0, 1), pp.sent-1, 0
	p.stats.Stored += uint64(b.builder.Count())
	pp.push()
	// A duplicate that the client caused by resending is not reported, since the
	// caller sent the batch only once.
	a.Partition, a.Duplicate = pp.partition, a.Duplicate && !b.maybeStored
	pp.finish(b, a, nil)
	return nil
}

// ended works out which of the batches in flight may have been stored, and then
// reconnects or fails them.
func (s *publishStream) ended(err error) {
	pp := s.owner
	pp.producer.mu.Lock()
	defer pp.producer.mu.Unlock()
	if pp.stream != s {
		return
	}
	if err == nil {
		err = protocolError("a stream ended for no reason")
	}
	sent := pp.queue[:pp.sent]
	pp.stream, pp.sent = nil, 0
	unknown := inDoubt(err)
	// The broker does not refuse a duplicate for its contents or for lack of room.
	// So after such a refusal, no earlier try can have stored that batch, or any
	// that was sent behind it.
	certain := !unknown && (errors.Is(err, ErrInvalid) || errors.Is(err, ErrTooLarge) || errors.Is(err, ErrFull))
	for _, b := range sent {
		b.maybeStored = unknown || b.maybeStored && !certain
	}
	switch {
	case transient(err):
		pp.reconnect(err)
	case len(sent) > 0:
		pp.fail(err, unknown)
	}
}
