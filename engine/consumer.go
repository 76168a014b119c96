package engine

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/reel/reel/dispatch"
	"github.com/reel/reel/internal/env"
	"github.com/reel/reel/internal/store"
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
	// awake wakes one waiting call, and each call that returns wakes the next.
	awake chan struct{}

	// Subscription.mu guards these.
	ended     error
	waiting   int
	resetting bool    // OnReset is running, and the other calls wait for it
	acks      []Range // scratch
}

// attachments numbers consumers, so that a receipt fits only its own.
var attachments atomic.Uint64

// Attach adds a consumer, which lasts until it or the engine is closed. It gives
// ErrBusy if the subscription is Exclusive and the lane has a consumer.
func (s *Subscription) Attach(ctx context.Context, o ConsumerOptions) (*Consumer, error) {
	config, err := consumerConfig(o)
	if err != nil {
		return nil, err
	}
	c := &Consumer{sub: s, id: attachments.Add(1), form: o.Form, onReset: o.OnReset, awake: make(chan struct{}, 1)}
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
	if c.lock() == nil {
		defer c.sub.unlock()
		c.sub.detach(c.state)
		c.end(fmt.Errorf("consumer %w", ErrClosed))
	}
	return nil
}

func (c *Consumer) wake() {
	if c.waiting > 0 {
		select {
		case c.awake <- struct{}{}:
		default:
		}
	}
}

func (c *Consumer) end(err error) {
	c.ended = err
	c.wake()
}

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
// returns what f does. The messages' bytes may be the log's own mapping: they
// are read-only, and touching them on another goroutine or after f has returned
// can crash the process. Receipts stay valid, and what f does not ack stays in flight.
func (c *Consumer) View(ctx context.Context, buf *Buffer, f func([]Message) error) error {
	return c.fill(ctx, buf, func() error { return f(buf.Messages()) })
}

var spanLists = sync.Pool{New: func() any { return new(make([]Span, 0, 1024)) }}

// fill receives into buf. With a view it borrows the bytes, for the length of that call.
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

// receive takes up to most messages and has unpack decode them, again if a seek
// comes in between. It then calls view, if there is one, with the log still pinned.
func (c *Consumer) receive(ctx context.Context, most int, spans []Span,
	unpack func(*wire.Unpacker, wire.Ticket, []Span) error, view func() error,
) error {
	for {
		h, err := c.await(ctx, most, spans)
		if err != nil {
			return err
		}
		if err = c.sub.saveFirst(&h); err == nil {
			ticket := wire.Ticket{Attachment: c.id, Epoch: h.Epoch, Pass: h.Pass}
			err = h.window.decode(func(u *wire.Unpacker) error { return unpack(u, ticket, h.Spans) })
		}
		current := h.Epoch == c.sub.epoch()
		if err == nil && current && view != nil {
			return h.window.lend(view)
		}
		h.window.release()
		if err != nil {
			c.sub.putBack(c.state, &h, err)
		}
		if current {
			return err
		}
	}
}

// lend calls f, which may touch the window's bytes, and then releases the window.
func (w *window) lend(f func() error) error {
	defer w.release()
	return store.Guard(f)
}

// await passes on what the consumer must be told, and waits for messages.
func (c *Consumer) await(ctx context.Context, most int, spans []Span) (h haul, err error) {
	s := c.sub
	if err := c.lock(); err != nil {
		return h, err
	}
	defer func() {
		if h.window == nil && c.ended == nil {
			s.dispatcher.Leave(c.state)
		}
		c.wake()
		s.unlock()
	}()
	for {
		if c.ended != nil {
			return h, c.ended
		} else if err := ctx.Err(); err != nil {
			return h, err
		}
		if !c.resetting {
			if h, err = c.step(ctx, most, spans); errors.Is(err, errAgain) {
				continue
			} else if h.window != nil || err != nil {
				return h, err
			}
		}
		gate := s.topic.tasks.gates.New(env.Delivery)
		c.waiting++
		s.unlock()
		select {
		case <-c.awake:
		case <-ctx.Done():
		}
		gate.Pass()
		s.mu.Lock()
		c.waiting--
	}
}

// step does the next thing that a receive call should. It is as Subscription.take.
func (c *Consumer) step(ctx context.Context, most int, spans []Span) (haul, error) {
	d := c.sub.dispatcher
	if r, ok := d.TakeReset(c.state); ok && c.onReset != nil {
		return haul{}, c.reset(r)
	}
	if lost, ok := d.TakeEviction(c.state); ok {
		return haul{}, &EvictionError{Lost: lost}
	}
	h, err := c.sub.take(ctx, c.state, most, spans, func() bool { return c.ended == nil })
	if h.window != nil && !h.window.begun {
		h.window.begun = true
		c.sub.readAhead(h.window)
	}
	return h, err
}

// reset runs OnReset without the lock. Unless that succeeds, r is still owed.
func (c *Consumer) reset(r Reset) error {
	s, told := c.sub, false
	c.resetting = true
	s.dispatcher.Leave(c.state)
	s.unlock()
	defer func() {
		s.mu.Lock()
		if c.resetting = false; !told {
			s.dispatcher.ReturnReset(c.state, r)
		}
	}()
	if err := c.onReset(r); err != nil {
		return err
	}
	told = true
	return errAgain
}
