package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/reel/reel/engine"
	"github.com/reel/reel/wire"
)

// publisher appends one stream's batches to a partition, and answers them in
// order. The first that is refused ends the stream, so that none overtakes it.
type publisher struct {
	conn     *conn
	exchange *exchange
	key      sessionKey
	topic    *engine.Topic
	release  func()
	stored   func(wire.Appended, error) // answer, made once

	// appending is held from the check that the stream goes on until the engine has the batch.
	appending sync.Mutex

	mu         sync.Mutex // guards the rest
	unanswered int
	stopped    bool
	cause      error
	ended      bool
}

func (c *conn) publish(ctx context.Context, x *exchange, req *wire.Request) error {
	topic, err := c.partition(ctx, req)
	if err != nil {
		return err
	}
	key := keyOf(req)
	return c.broker.sessions.open(ctx, key, req.Session.Turn, func(release func()) (stream, error) {
		p := &publisher{conn: c, exchange: x, key: key, topic: topic, release: release}
		p.stored = p.answer
		if err := c.open(ctx, x, p, &wire.Reply{TopicOptions: topic.Options()}); err != nil {
			return nil, err
		}
		return p, nil
	})
}

func (p *publisher) publish(body []byte) {
	p.appending.Lock()
	defer p.appending.Unlock()
	p.mu.Lock()
	stopped := p.stopped
	if !stopped {
		p.unanswered++
	}
	p.mu.Unlock()
	if stopped {
		return
	}
	if err := p.append(body); err != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.unanswered--
		p.stop(err)
	}
}

func (p *publisher) append(body []byte) error {
	c := p.conn
	batch, err := wire.ParseBatch(body)
	if err != nil {
		return err
	}
	if len(batch.Bytes()) != len(body) {
		return fmt.Errorf("%w publish frame: it has bytes after its batch", wire.ErrInvalid)
	}
	if err := c.using().Admit(batch); err != nil {
		return err
	}
	topic, err := c.broker.catalog.Partition(c.life, p.key.topic, p.key.partition)
	if err != nil {
		return err
	}
	if topic != p.topic { // the lead was lost and won again, and earlier batches may have been lost with it
		return &wire.NotLeaderError{Topic: p.key.topic, Partition: p.key.partition}
	}
	return within(c.life, c.broker.memory.plain, batch.PlainBytes(), func() error { return topic.AppendBatch(batch, p.stored) })
}

func (p *publisher) answer(a wire.Appended, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.ended:
	case err != nil:
		// The batches behind this one are with the engine too, whatever it makes of them.
		if !errors.Is(err, wire.ErrUnknownOutcome) {
			err = fmt.Errorf("%w: %w", wire.ErrUnknownOutcome, err)
		}
		p.unanswered, p.cause = 0, err
		p.stop(err)
	default:
		p.conn.out.Put(9, func(dst []byte) []byte { return wire.AppendStored(dst, p.exchange.id, a) })
		if p.unanswered--; p.stopped {
			p.stop(nil)
		}
	}
}

// stop takes no more batches, and ends the stream once the rest are answered. It needs p.mu.
func (p *publisher) stop(cause error) {
	p.stopped, p.cause = true, cmp.Or(p.cause, cause)
	if p.unanswered <= 0 && !p.ended {
		p.ended = true
		p.conn.finish(p.exchange, func() { p.conn.sendEnd(p.exchange.id, p.cause) })
		p.release()
	}
}

func (p *publisher) close() { p.lose(nil) }

func (p *publisher) lose(cause error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stop(cause)
}

func (p *publisher) replace() {
	p.appending.Lock()
	defer p.appending.Unlock()
	p.lose(errReplaced)
}
