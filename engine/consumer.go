package engine

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/reel/reel/dispatch"
	"github.com/reel/reel/internal/env"
	"github.com/reel/reel/wire"
)

// Consumer receives a subscription's messages in this process. Many workers may
// share one. It prefetches nothing: a message is in flight from the moment that
// a receive call returns it.
type Consumer struct {
	sub     *Subscription
	state   *dispatch.Consumer
	id      uint64
	form    Form
	onReset func(Reset) error
	// wakeup wakes one waiting call, and each call that returns wakes the next.
	wakeup chan struct{}

	// Subscription.mu guards these.
	ended     error
	waiting   int     // how many calls are waiting for wakeup
	resetting bool    // OnReset is running, and the other calls wait for it
	acks      []Range // scratch memory of Ack
}

// consumerIDs numbers consumers, so that a receipt fits only its own.
var consumerIDs atomic.Uint64

// Attach adds a consumer, which lasts until it or the engine is closed. It gives
// ErrBusy if the subscription is Exclusive and the lane has a consumer.
func (s *Subscription) Attach(ctx context.Context, o ConsumerOptions) (*Consumer, error) {
	config, err := consumerConfig(o)
	if err != nil {
		return nil, err
	}
	c := &Consumer{sub: s, id: consumerIDs.Add(1), form: o.Form, onReset: o.OnReset, wakeup: make(chan struct{}, 1)}
	err = s.attach(ctx, config, o.LastEpoch, func(state *dispatch.Consumer) attachment {
		c.state = state
		return c
	})
	if err != nil {
		return nil, err
	}
	return c, nil
}

// Name returns the consumer's name.
func (c *Consumer) Name() string { return c.state.Name() }

// Epoch returns the subscription's current epoch.
func (c *Consumer) Epoch() Epoch { return c.sub.epoch() }

// Close detaches the consumer. What it held is delivered again, and costs no
// attempt. Calls that are waiting, and later ones, get ErrClosed. Closing again
// does nothing.
func (c *Consumer) Close() error {
	if err := c.lock(); err == nil {
		defer c.sub.unlock()
		c.sub.detach(c.state)
		c.end(fmt.Errorf("consumer %w", ErrClosed))
	}
	return nil
}

func (c *Consumer) wake() {
	if c.waiting > 0 {
		select {
		case c.wakeup <- struct{}{}:
		default:
		}
	}
}

func (c *Consumer) end(err error) {
	c.ended = err
	c.wake()
}

// lock is Subscription.lock, but also fails if the consumer has ended.
func (c *Consumer) lock() error {
	if err := c.sub.lock(); err != nil {
		return err
	}
	err := c.ended
	if err != nil {
		c.sub.unlock()
	}
	return err
}

// Receive waits for a message. Its bytes are the caller's to keep.
//
// Like every receive call, it first runs OnReset if there has been a seek. It
// returns an [*EvictionError] once for each loss, and a [*DamageError] until the
// damage is skipped or sought past. If ctx has ended it takes nothing.
func (c *Consumer) Receive(ctx context.Context) (m Message, err error) {
	var one [1]Span
	err = c.receive(ctx, 1, one[:0], func(u *wire.Unpacker, t wire.Ticket, spans []Span) (err error) {
		m, err = u.Message(t, spans[0].First, spans[0].Attempt)
		return err
	}, nil)
	if err != nil {
		return Message{}, err
	}
	if c.form != FormNative {
		wire.LowerDecaton(&m, c.form)
	}
	return m, nil
}

// ReceiveBatch waits for a message, and returns it with as many more as are at
// hand, up to buf.Max. They and their bytes are valid until buf is used again.
// Once buf is warm it allocates nothing for each message.
func (c *Consumer) ReceiveBatch(ctx context.Context, buf *Buffer) ([]Message, error) {
	if err := c.fill(ctx, buf, nil); err != nil {
		return nil, err
	}
	return buf.Messages(), nil
}

// View is ReceiveBatch without the copy. It calls f on this goroutine, and
// returns what f does. The messages' bytes may be the log's own memory: they
// are read-only, and touching them on another goroutine or after f has returned
// can crash the process. Receipts stay valid, and what f does not ack stays in flight.
func (c *Consumer) View(ctx context.Context, buf *Buffer, f func([]Message) error) error {
	return c.fill(ctx, buf, func() error { return f(buf.Messages()) })
}

var spanLists = sync.Pool{New: func() any { return new(make([]Span, 0, 1024)) }}

// fill receives into buf. If view is not nil, the messages point into the log instead
// of being copied, and fill calls view while that is safe.
func (c *Consumer) fill(ctx context.Context, buf *Buffer, view func() error) error {
	spans := spanLists.Get().(*[]Span)
	defer spanLists.Put(spans)
	return c.receive(ctx, buf.Reset(), *spans, func(u *wire.Unpacker, t wire.Ticket, spans []Span) error {
		buf.Reset()
		for _, span := range spans {
			if err := u.Unpack(buf, t, span, view != nil); err != nil {
				return err
			}
		}
		for i, ms := 0, buf.Messages(); c.form != FormNative && i < len(ms); i++ {
			wire.LowerDecaton(&ms[i], c.form)
		}
		return nil
	}, view)
}

// receive takes up to most messages and has unpack decode them. If a seek comes in
// between, it drops them and starts again. It then calls view, if there is one, while
// their bytes are still pinned.
func (c *Consumer) receive(ctx context.Context, most int, spans []Span,
	unpack func(*wire.Unpacker, wire.Ticket, []Span) error, view func() error,
) error {
	for {
		taken, err := c.await(ctx, most, spans)
		if err != nil {
			return err
		}
		err = c.sub.saveFirst(&taken)
		if err == nil {
			ticket := wire.Ticket{Attachment: c.id, Epoch: taken.Epoch, Pass: taken.Pass}
			err = taken.window.decode(func(u *wire.Unpacker) error { return unpack(u, ticket, taken.Spans) })
		}
		current := taken.Epoch == c.sub.epoch()
		if err == nil && current && view != nil {
			return taken.window.view(view)
		}
		taken.window.release()
		if err != nil {
			c.sub.putBack(c.state, &taken, err)
		}
		if current {
			return err
		}
	}
}

// await waits until it has taken some messages. A reset or an eviction that the
// consumer has not been told of comes first.
func (c *Consumer) await(ctx context.Context, most int, spans []Span) (taken takenBatch, err error) {
	s := c.sub
	if err := c.lock(); err != nil {
		return taken, err
	}
	defer func() {
		if taken.window == nil && c.ended == nil {
			s.dispatcher.Leave(c.state)
		}
		c.wake()
		s.unlock()
	}()
	for {
		if c.ended != nil {
			return taken, c.ended
		} else if err := ctx.Err(); err != nil {
			return taken, err
		}
		if !c.resetting {
			taken, err = c.step(ctx, most, spans)
			if errors.Is(err, errAgain) {
				continue
			} else if taken.window != nil || err != nil {
				return taken, err
			}
		}
		gate := s.topic.tasks.gates.New(env.Delivery)
		c.waiting++
		s.unlock()
		select {
		case <-c.wakeup:
		case <-ctx.Done():
		}
		gate.Pass()
		s.mu.Lock()
		c.waiting--
	}
}

// step does the next thing that a receive call should: run OnReset, report an
// eviction, or take messages. Its results, and its use of s.mu, are as for
// Subscription.take.
func (c *Consumer) step(ctx context.Context, most int, spans []Span) (takenBatch, error) {
	d := c.sub.dispatcher
	if r, ok := d.TakeReset(c.state); ok && c.onReset != nil {
		return takenBatch{}, c.reset(r)
	}
	if lost, ok := d.TakeEviction(c.state); ok {
		return takenBatch{}, &EvictionError{Lost: lost}
	}
	taken, err := c.sub.take(ctx, c.state, most, spans, func() bool { return c.ended == nil })
	if taken.window != nil && !taken.window.started {
		taken.window.started = true
		c.sub.reader.startReadAhead(taken.window)
	}
	return taken, err
}

// reset runs OnReset with s.mu released. If OnReset fails or panics, the dispatcher
// gets r back, so that the next receive call runs it again.
func (c *Consumer) reset(r Reset) error {
	s, told := c.sub, false
	c.resetting = true
	s.dispatcher.Leave(c.state)
	s.unlock()
	defer func() {
		s.mu.Lock()
		c.resetting = false
		if !told {
			s.dispatcher.ReturnReset(c.state, r)
		}
	}()
	if err := c.onReset(r); err != nil {
		return err
	}
	told = true
	return errAgain
}
