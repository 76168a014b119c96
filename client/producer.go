package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"

	"github.com/cespare/xxhash/v2"

	"github.com/reel/reel/wire"
)

// ProducerOptions configure a [Producer].
type ProducerOptions struct {
	// Lane is for records that name none, and are not sent under [WithLane].
	Lane string
	// Compression is used where the broker supports it, and it makes a batch smaller.
	Compression Compression
	// BatchBytes is the size at which a batch is closed. The default is 256 KiB.
	// A smaller batch goes as soon as the broker has caught up: no timer holds it.
	BatchBytes int
	// MaxPendingBytes makes Send wait while this much is unconfirmed. The default is 8 MiB.
	MaxPendingBytes int
}

// ProducerStats count a producer's records. Once it has been flushed, Sent is
// the sum of the rest, and on each partition those stored were the first sent.
type ProducerStats struct {
	Sent, Stored uint64
	// Refused records are known not to be stored.
	Refused uint64
	// Unknown records were on their way when the broker was lost for good, or its
	// disk failed.
	Unknown uint64
}

// Producer gathers records into batches, and keeps many batches on their way.
// Each record is stored once, whatever becomes of the connection, and in the
// order of the calls within its partition. A record with a key goes to partition
// xxhash64(key) mod the count; those with none go to each in turn, by the batch.
//
// The first batch to fail ends the Producer, so that nothing overtakes it:
// nothing later is stored on that partition, and Send and Flush return its error.
type Producer struct {
	scope   scope
	options ProducerOptions
	session uint64
	name    string
	// independentBatches lets the producer go on after a batch is refused. It is
	// set for the producer behind Topic.Append, whose callers are unrelated.
	independentBatches bool

	mu               sync.Mutex // guards the rest, and every partitionProducer
	changed          signal
	partitions       []*partitionProducer // by partition; nil until used
	keylessPartition int                  // where records with no key go next
	pending          int                  // bytes taken and not yet confirmed or failed
	stats            ProducerStats
	err              error
	closed           bool
}

var errProducerClosed = fmt.Errorf("producer is %w", ErrClosed)

// Producer returns a new producer for the handle's partitions. It connects when
// it is first used.
func (t *Topic) Producer(o ProducerOptions) (*Producer, error) {
	const maxBatchBytes = wire.MaxBatchBytes / 2 // which leaves room for the record that closes a batch
	errs := []error{new(wire.Builder).Reset(wire.BatchOptions{Compression: o.Compression}), t.scope.check(t.client().lifetime)}
	if o.Lane != "" {
		errs = append(errs, wire.CheckName("lane", o.Lane))
	}
	if o.BatchBytes < 0 || o.BatchBytes > maxBatchBytes {
		errs = append(errs, fmt.Errorf("%w BatchBytes %d: want 0 to %d", ErrInvalid, o.BatchBytes, maxBatchBytes))
	}
	if o.MaxPendingBytes < 0 {
		errs = append(errs, fmt.Errorf("%w MaxPendingBytes %d: it is negative", ErrInvalid, o.MaxPendingBytes))
	}
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	return newProducer(t.scope, o), nil
}

func newProducer(s scope, o ProducerOptions) *Producer {
	o.BatchBytes = cmp.Or(o.BatchBytes, 256<<10)
	o.MaxPendingBytes = cmp.Or(o.MaxPendingBytes, 8<<20)
	session := newSession()
	return &Producer{scope: s, options: o, session: session, name: fmt.Sprintf("%016x", session), keylessPartition: rand.N(wire.MaxPartitions)}
}

// newSession returns a random id that is not zero.
func newSession() uint64 { return max(rand.Uint64(), 1) }

type laneKey struct{}

// WithLane returns a context under which appended and sent records take the
// given lane, unless they name their own. An empty lane undoes an outer one.
func WithLane(ctx context.Context, lane string) context.Context {
	return context.WithValue(ctx, laneKey{}, lane)
}

// defaultLane returns the lane for records that name none and, if there is such a
// lane, the topic's format, which [wire.DefaultLane] needs to apply it.
func (p *Producer) defaultLane(ctx context.Context) (lane string, f Format, err error) {
	lane, _ = ctx.Value(laneKey{}).(string)
	if lane == "" {
		lane = p.options.Lane
	}
	if lane != "" {
		f, err = p.scope.route.format(ctx)
	}
	return lane, f, err
}

// Send copies r into a batch and returns. It waits only while MaxPendingBytes are
// unconfirmed. If it returns an error r was not taken, and if the error is about
// r itself the Producer goes on.
func (p *Producer) Send(ctx context.Context, r Record) error { return p.send(ctx, &r, nil) }

// SendFunc is Send, and unless it returns an error, later calls done once with
// the outcome. done runs on a goroutine of the client's, in order within a
// partition, and must not block or call the client.
func (p *Producer) SendFunc(ctx context.Context, r Record, done func(Appended, error)) error {
	return p.send(ctx, &r, done)
}

// Append sends r and waits for the outcome. Concurrent callers share batches. If
// ctx ends after r was taken, the error matches [ErrUnknownOutcome].
func (p *Producer) Append(ctx context.Context, r Record) (Appended, error) {
	w := make(waiter, 1)
	if err := p.send(ctx, &r, w.done); err != nil {
		return Appended{}, err
	}
	return w.wait(ctx)
}

func (p *Producer) send(ctx context.Context, r *Record, done func(Appended, error)) error {
	lane, format, err := p.defaultLane(ctx)
	if err != nil {
		return err
	}
	if lane != "" {
		wire.DefaultLane(r, lane, format)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.admit(ctx); err != nil {
		return err
	}
	pp := p.partitionProducer(p.partitionOf(p.scope.only, r.Key))
	b := pp.open
	if b == nil {
		b, err = pp.newBatch(wire.BatchOptions{Compression: p.options.Compression})
		if err != nil {
			return err
		}
		pp.open = b
	}
	if err := b.builder.Add(r); err != nil {
		return err
	}
	if done != nil {
		b.callbacks = append(b.callbacks, callback{b.builder.Count() - 1, done})
	}
	p.stats.Sent++
	size := b.builder.Size()
	p.pending += size - b.bytes
	b.bytes = size
	if size >= p.options.BatchBytes || b.builder.Count() == wire.MaxBatchRecords {
		pp.seal()
	} else if pp.busy() {
		return nil
	}
	pp.push()
	return nil
}

// admit waits until less than MaxPendingBytes is unconfirmed. The caller holds
// p.mu, which is released during the wait.
func (p *Producer) admit(ctx context.Context) error {
	err := ctx.Err()
	for err == nil {
		switch {
		case p.err != nil:
			return p.err
		case p.closed:
			return errProducerClosed
		case p.pending < p.options.MaxPendingBytes:
			return nil
		}
		err = p.changed.wait(ctx, &p.mu)
	}
	return err
}

// partitionOf returns the partition for a key, or *only if the handle has one
// partition. The caller holds p.mu.
func (p *Producer) partitionOf(only *int, key []byte) int {
	if only != nil {
		return *only
	}
	switch n := p.scope.route.partitions(); {
	case n == 1:
		return 0
	case len(key) == 0:
		p.keylessPartition %= n
		return p.keylessPartition
	default:
		return int(xxhash.Sum64(key) % uint64(n))
	}
}

func (p *Producer) partitionProducer(partition int) *partitionProducer {
	for len(p.partitions) <= partition {
		p.partitions = append(p.partitions, nil)
	}
	if p.partitions[partition] == nil {
		p.partitions[partition] = &partitionProducer{producer: p, partition: partition, backoff: p.scope.route.client.newBackoff()}
	}
	return p.partitions[partition]
}

// appendBatch sends rs as a batch of their own, and waits for the outcome.
func (p *Producer) appendBatch(ctx context.Context, only *int, o AppendOptions, rs []Record) (Appended, error) {
	w := make(waiter, 1)
	if err := p.sendBatch(ctx, only, o, rs, w.done); err != nil {
		return Appended{}, err
	}
	return w.wait(ctx)
}

func (p *Producer) sendBatch(ctx context.Context, only *int, options AppendOptions, rs []Record, done func(Appended, error)) error {
	lane, format, err := p.defaultLane(ctx)
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.admit(ctx); err != nil {
		return err
	}
	partition, err := p.partitionOfAll(only, options.Producer, rs)
	if err != nil {
		return err
	}
	pp := p.partitionProducer(partition)
	b, err := pp.newBatch(wire.BatchOptions{
		Producer: options.Producer, Sequence: options.Sequence, Headers: options.Headers, Compression: options.Compression,
	})
	for i := 0; i < len(rs) && err == nil; i++ {
		r := rs[i]
		wire.DefaultLane(&r, lane, format)
		err = b.builder.Add(&r)
	}
	if err != nil {
		return err
	}
	b.callbacks = append(b.callbacks, callback{0, done})
	b.bytes = b.builder.Size()
	p.pending += b.bytes
	pp.enqueue(b)
	pp.push()
	return nil
}

// partitionOfAll returns the one partition that all of rs belong to. If none has a
// key it goes by the producer's name, so that a repeated sequence reaches the
// partition that remembers it.
func (p *Producer) partitionOfAll(only *int, producer string, rs []Record) (int, error) {
	partition := -1
	for i := range rs {
		if key := rs[i].Key; len(key) > 0 {
			at := p.partitionOf(only, key)
			if partition >= 0 && at != partition {
				return 0, fmt.Errorf("%w append: its keys belong to partitions %d and %d, and only one partition can take it whole; use a Producer", ErrInvalid, partition, at)
			}
			partition = at
		}
	}
	if partition < 0 {
		partition = p.partitionOf(only, []byte(producer))
	}
	return partition, nil
}

// Flush waits until every record sent before it has an outcome, and returns the
// error that ended the Producer, if one has.
func (p *Producer) Flush(ctx context.Context) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	goals := make([]uint64, len(p.partitions))
	for i, pp := range p.partitions {
		if pp != nil {
			pp.seal()
			pp.push()
			goals[i] = pp.enqueued
		}
	}
	for i, goal := range goals {
		for goal > 0 && p.partitions[i].finished < goal {
			if err := p.changed.wait(ctx, &p.mu); err != nil {
				return err
			}
		}
	}
	return p.err
}

// Stats returns the counts so far.
func (p *Producer) Stats() ProducerStats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stats
}

// Close flushes, and ends the producer's streams. Later sends give [ErrClosed].
func (p *Producer) Close() error {
	p.mu.Lock()
	p.closed = true
	p.changed.broadcast()
	p.mu.Unlock()
	err := p.Flush(context.Background())

	p.mu.Lock()
	defer p.mu.Unlock()
	for _, pp := range p.partitions {
		if pp != nil && pp.stream != nil {
			pp.stream.conn.cancel(pp.stream.exchange)
			pp.stream = nil
		}
	}
	return err
}

// waiter turns a callback into a wait.
type waiter chan outcome

type outcome struct {
	appended Appended
	err      error
}

func (w waiter) done(a Appended, err error) { w <- outcome{a, err} }

func (w waiter) wait(ctx context.Context) (Appended, error) {
	select {
	case o := <-w:
		return o.appended, o.err
	case <-ctx.Done():
		return Appended{}, unknownOutcome(ctx.Err())
	}
}
