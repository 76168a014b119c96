package pulsar

import (
	"bytes"
	"context"
	"errors"
	"time"

	"github.com/reel/reel/broker/internal/pulsar/entry"
	"github.com/reel/reel/wire"
)

// chunkPatience is the gap between two chunks after which their producer is
// taken to have given up on the message.
const chunkPatience = 10 * time.Minute

// A Shared subscription would scatter the chunks of a message, and no consumer
// could join them. So there the first chunk stands for the whole message: its
// consumer borrows the others from the log, and the engine's own deliveries of
// them are acked unseen. Retention spares them for as long as the first is unacked.
type gatherer struct {
	consumer *consumer
	tap      *tap
	attempt  int
	unpacker entry.Unpacker

	uuid         []byte
	first, from  wire.Offset
	next, chunks int32
	latest       time.Time // when the last chunk so far was appended
	caughtUp     bool
}

var (
	errAbandoned  = errors.New("its producer did not finish it")
	errSuperseded = errors.New("its producer began again")
)

// gather has the chunks after first sent. It needs mu, and does not wait.
func (c *consumer) gather(t *tap, first *entry.Entry, attempt int) {
	g := &gatherer{
		consumer: c, tap: t, attempt: attempt, uuid: bytes.Clone(first.Meta.UUID),
		first: first.Offsets.First, from: first.Offsets.End, next: 1, chunks: first.Meta.Chunks, latest: time.UnixMilli(first.Time),
	}
	t.gatherers++
	c.conn.running.Go(func() {
		defer g.catchUp()
		if err := g.run(); errors.Is(err, errSuperseded) {
			_ = t.feed.Ack(t.feed.Epoch(), wire.Range{First: g.first, End: g.first + 1}) // else it comes again
		} else if err != nil && t.ctx.Err() == nil {
			c.conn.logger.Warn("cannot join a chunked message", "topic", c.group.partition.Topic, "offset", g.first, "error", err)
		}
	})
}

// catchUp lets the consumer's other messages go on. They wait while there are
// chunks to be had, because a client keeps only a few unfinished messages.
func (g *gatherer) catchUp() {
	c := g.consumer
	c.mu.Lock()
	defer c.mu.Unlock()
	if !g.caughtUp {
		g.caughtUp = true
		g.tap.gatherers--
		c.conn.out.schedule(c)
	}
}

func (g *gatherer) run() error {
	c, log := g.consumer, g.consumer.group.partition.log
	for g.next < g.chunks {
		ctx, cancel := g.tap.ctx, func() {}
		if g.from >= log.Offsets().End {
			g.catchUp()
			ctx, cancel = context.WithDeadlineCause(ctx, g.latest.Add(chunkPatience), errAbandoned)
		}
		var found *parcel
		err := log.ViewBatches(ctx, g.from, maxQueuedBytes, func(run []byte) (err error) {
			found, err = g.search(run)
			return err
		})
		if err != nil && ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		if cancel(); err != nil {
			return err
		}
		if found == nil {
			continue
		}
		taken := make(chan struct{})
		c.mu.Lock()
		found.taken, g.tap.borrowed = taken, append(g.tap.borrowed, found)
		c.conn.out.schedule(c)
		c.mu.Unlock()
		select {
		case <-taken:
		case <-g.tap.ctx.Done():
			return g.tap.ctx.Err()
		}
	}
	return nil
}

// search returns the next chunk, if it is in run.
func (g *gatherer) search(run []byte) (*parcel, error) {
	for b := range wire.Batches(run) {
		appended := time.Unix(0, b.Stamp().Time)
		if appended.Sub(g.latest) > chunkPatience {
			return nil, errAbandoned
		}
		if g.from = b.Offsets().End; b.Count() != 1 || b.Kind() != wire.KindData {
			continue
		}
		g.unpacker.Load(b)
		e, err := g.unpacker.Single(b.Offsets().First)
		switch {
		case err != nil:
			return nil, err
		case !e.Meta.IsChunk() || !bytes.Equal(e.Meta.UUID, g.uuid):
		case e.Meta.Chunk.Value == 0:
			return nil, errSuperseded
		case e.Meta.Chunk.Value == g.next:
			g.next, g.latest = g.next+1, appended
			return newParcel(b.Bytes(), wire.Span{Range: e.Offsets, Attempt: g.attempt}), nil
		}
	}
	return nil, nil
}
