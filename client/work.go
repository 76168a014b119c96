package client

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/reel/reel/wire"
)

// WorkOptions configure [Consumer.Work].
type WorkOptions struct {
	// Workers is how many handlers run at once. The default is one.
	Workers int
	// PassLane puts the lane of each message in its handler's context, as by
	// [WithLane], so that a canary carries through a chain of services.
	PassLane bool
	// Grace is how long the handlers that are running when the work ends may go
	// on before their context is cancelled. No new ones start meanwhile.
	Grace time.Duration
	// OnError hears of the errors that do not end the work: those of handlers, and
	// notices of eviction. It may be called by several workers at once.
	OnError func(error)
}

// Work receives messages and calls handle for each, on a pool of goroutines.
// Messages with the same key are handled one at a time, in order. If handle
// returns nil its message is acked, and otherwise nacked.
//
// The context that handle gets is cancelled, with its cause, when the result no
// longer counts: by a seek, before that returns; by the loss of the connection;
// or by the end of the work and its Grace. A failure after that costs no attempt.
//
// Work ends when ctx does or a receive call fails, as it does after Close, and
// returns that error once every handler has returned.
func (c *Consumer) Work(ctx context.Context, o WorkOptions, handle func(ctx context.Context, m Message) error) error {
	if o.Workers < 0 || o.Grace < 0 {
		return fmt.Errorf("%w Workers %d and Grace %v: neither may be negative", ErrInvalid, o.Workers, o.Grace)
	}
	o.Workers = max(o.Workers, 1)
	if o.OnError == nil {
		o.OnError = func(error) {}
	}
	p := &pool{
		consumer: c, options: o, handle: handle,
		receiving: make(chan struct{}, 1),
		slots:     make(chan struct{}, 16*o.Workers),
		contexts:  make(map[int32]epochContext),
		keys:      make(map[string][]job),
	}
	working, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	handling, finish := withGrace(working, o.Grace)
	defer finish()
	var workers sync.WaitGroup
	for range o.Workers {
		workers.Go(func() { stop(p.work(working, handling)) })
	}
	workers.Wait()

	c.mu.Lock()
	defer c.mu.Unlock()
	for _, pc := range c.ownPartitions() {
		delete(pc.handlers, p)
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return context.Cause(working)
}

// withGrace returns a context that ends grace after parent does, with parent's
// cause.
func withGrace(parent context.Context, grace time.Duration) (context.Context, context.CancelFunc) {
	if grace == 0 {
		return context.WithCancel(parent)
	}
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(parent))
	context.AfterFunc(parent, func() {
		select {
		case <-time.After(grace):
			cancel(context.Cause(parent))
		case <-ctx.Done():
		}
	})
	return ctx, func() { cancel(nil) }
}

// pool is the state of one call of Work. One worker at a time receives. If another
// worker is handling the message's key, the message is queued for that worker,
// which keeps each key in order without holding up the others.
type pool struct {
	consumer *Consumer
	options  WorkOptions
	handle   func(context.Context, Message) error

	receiving chan struct{}          // held by the worker that is receiving; guards contexts
	contexts  map[int32]epochContext // by partition
	slots     chan struct{}          // a semaphore that bounds the jobs waiting in keys

	mu   sync.Mutex
	keys map[string][]job // for each key that is being handled, what waits behind it
}

type job struct {
	ctx     context.Context
	message Message
}

// epochContext is the context for the messages of one ticket, whatever their pass.
type epochContext struct {
	ctx    context.Context
	ticket wire.Ticket
}

// work starts jobs until ctx ends. Their contexts derive from handling.
func (p *pool) work(ctx, handling context.Context) error {
	for {
		j, err := p.receive(ctx, handling)
		if err != nil {
			return err
		}
		key := p.orderingKey(&j.message)
		for more := true; more; j, more = p.nextJob(key) {
			p.run(ctx, j)
		}
	}
}

// orderingKey returns the key within which m must be handled in order, or "" if it
// needs no ordering beyond what a single worker gives.
func (p *pool) orderingKey(m *Message) string {
	if p.options.Workers == 1 {
		return ""
	}
	return string(m.Key)
}

// receive returns the next job whose key is free, and leaves the others to the
// workers that have their keys.
func (p *pool) receive(ctx, handling context.Context) (job, error) {
	p.receiving <- struct{}{} // needs no select: the holder returns when ctx ends
	defer func() { <-p.receiving }()
	for {
		m, err := p.consumer.Receive(ctx)
		if _, notice := errors.AsType[*EvictionError](err); notice {
			p.options.OnError(err)
			continue
		} else if err != nil {
			return job{}, err
		}
		j, key := job{p.contextOf(handling, m.Receipt), m}, p.orderingKey(&m)
		if key == "" {
			return j, nil
		}
		p.slots <- struct{}{} // needs no select: workers drain their keys even after ctx ends
		p.mu.Lock()
		waiting, taken := p.keys[key]
		if taken {
			waiting = append(waiting, j)
		}
		p.keys[key] = waiting
		p.mu.Unlock()
		if !taken {
			<-p.slots
			return j, nil
		}
	}
}

// nextJob returns the next job that waits for key, or frees the key if there is
// none.
func (p *pool) nextJob(key string) (job, bool) {
	if key == "" {
		return job{}, false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	waiting := p.keys[key]
	if len(waiting) == 0 {
		delete(p.keys, key)
		return job{}, false
	}
	p.keys[key] = waiting[1:]
	<-p.slots
	return waiting[0], true
}

// contextOf returns the context for r's handler, which is cancelled when r's epoch
// or attachment ends.
func (p *pool) contextOf(parent context.Context, r Receipt) context.Context {
	t, _ := wire.OpenReceipt(r)
	t.Pass = wire.AnyPass
	if known := p.contexts[t.Partition]; known.ticket == t {
		return known.ctx
	}
	ctx, cancel := context.WithCancelCause(parent)
	p.contexts[t.Partition] = epochContext{ctx, t}
	c := p.consumer
	c.mu.Lock()
	defer c.mu.Unlock()
	switch pc := c.issuer(t); {
	case pc.stale(t):
		cancel(ErrStaleEpoch)
	case pc.ticket != t && !pc.carries(t):
		cancel(pc.detachCause)
	case pc.handlers == nil:
		pc.handlers = map[*pool]context.CancelCauseFunc{p: cancel}
	case pc.handlers[p] != nil: // handlers from before a recall may still be running
		cancelEarlier := pc.handlers[p]
		pc.handlers[p] = func(cause error) {
			cancelEarlier(cause)
			cancel(cause)
		}
	default:
		pc.handlers[p] = cancel
	}
	return ctx
}

// run handles one message and settles it. It ignores the errors of settling: a
// stale receipt needs no settling, and if the consumer has ended the next receive
// call says so.
func (p *pool) run(working context.Context, j job) {
	c, m, ctx := p.consumer, &j.message, j.ctx
	if working.Err() != nil || ctx.Err() != nil {
		_ = c.Release(m.Receipt)
		return
	}
	if p.options.PassLane {
		ctx = WithLane(ctx, m.Meta.Lane)
	}
	switch err := p.handle(ctx, *m); {
	case err == nil:
		_ = c.Ack(m.Receipt)
	case j.ctx.Err() != nil:
		_ = c.Release(m.Receipt)
	default:
		_ = c.Nack(0, m.Receipt)
		p.options.OnError(fmt.Errorf("handling offset %d of partition %d, attempt %d: %w", m.Offset, m.Partition, m.Attempt, err))
	}
}
