package pulsar

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/reel/reel/broker/internal/pulsar/entry"
	"github.com/reel/reel/wire"
)

const (
	// chunkPatience is the gap between two chunks after which their producer is
	// taken to have given up on the message.
	chunkPatience = 10 * time.Minute
	// maxGatherers bounds a consumer's unfinished messages. Clients keep far fewer.
	maxGatherers = 1024
)

// A Shared subscription would scatter the chunks of a message, and no consumer
// could join them. So there the first chunk stands for the whole message: its
// consumer borrows the others from the log, and the engine's own deliveries of
// them are acked unseen. Retention spares them for as long as the first is unacked.
type gatherer struct {
	consumer *consumer
	tap      *tap
	attempt  int
	stop     context.CancelCauseFunc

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
	if len(t.gatherers) == maxGatherers {
		t.gatherers[0].stop(errAbandoned)
		t.gatherers = slices.Delete(t.gatherers, 0, 1)
	}
	ctx, stop := context.WithCancelCause(t.ctx)
	g.stop, t.gatherers, t.behind = stop, append(t.gatherers, g), t.behind+1
	c.conn.running.Go(func() {
		defer g.end()
		if err := g.run(ctx); errors.Is(err, errSuperseded) {
			_ = t.feed.Ack(t.feed.Epoch(), wire.Range{First: g.first, End: g.first + 1}) // else it comes again
		} else if err != nil && t.ctx.Err() == nil {
			c.conn.logger.Warn("cannot join a chunked message", "topic", c.group.partition.Topic, "offset", g.first, "error", err)
		}
	})
}

func (g *gatherer) end() {
	g.stop(nil)
	g.catchUp()
	g.consumer.mu.Lock()
	defer g.consumer.mu.Unlock()
	g.tap.gatherers = slices.DeleteFunc(g.tap.gatherers, func(other *gatherer) bool { return other == g })
}

// catchUp lets the consumer's other messages go on. They wait while there are
// chunks to be had, because a client keeps only a few unfinished messages.
func (g *gatherer) catchUp() {
	c := g.consumer
	c.mu.Lock()
	defer c.mu.Unlock()
	if !g.caughtUp {
		g.caughtUp = true
		g.tap.behind--
		c.conn.out.schedule(c)
	}
}

func (g *gatherer) run(ctx context.Context) error {
	log := g.consumer.group.partition.log
	for g.next < g.chunks {
		waiting, cancel := ctx, func() {}
		if g.from >= log.Offsets().End {
			g.catchUp()
			waiting, cancel = context.WithDeadlineCause(ctx, g.latest.Add(chunkPatience), errAbandoned)
		}
		var cost int
		err := log.ViewBatches(waiting, g.from, maxQueuedBytes, func(run []byte) (err error) {
			cost, err = g.search(run)
			return err
		})
		if err == nil && cost > 0 {
			err = g.borrow(ctx, g.from-1, cost)
		}
		if err != nil && waiting.Err() != nil {
			err = context.Cause(waiting)
		}
		if cancel(); err != nil {
			return err
		}
	}
	return nil
}

// search stops just past the next chunk, if that is in run, and then returns its cost.
func (g *gatherer) search(run []byte) (cost int, _ error) {
	var u entry.Unpacker
	for b := range wire.Batches(run) {
		appended := time.Unix(0, b.Stamp().Time)
		if appended.Sub(g.latest) > chunkPatience {
			return 0, errAbandoned
		}
		if g.from = b.Offsets().End; b.Count() != 1 || b.Kind() != wire.KindData {
			continue
		}
		u.Load(b)
		e, err := u.Single(b.Offsets().First)
		switch {
		case err != nil:
			return 0, err
		case !e.Meta.IsChunk() || !bytes.Equal(e.Meta.UUID, g.uuid):
		case e.Meta.Chunk.Value == 0:
			return 0, errSuperseded
		case e.Meta.Chunk.Value == g.next:
			g.next, g.latest = g.next+1, appended
			return costOf(b.Bytes()), nil
		}
	}
	return 0, nil
}

// borrow has the chunk at o sent, and waits until it has been.
func (g *gatherer) borrow(ctx context.Context, o wire.Offset, cost int) error {
	c, share := g.consumer, min(int64(cost), g.consumer.conn.options.MaxBufferedBytes)
	if err := c.conn.borrowed.Acquire(ctx, share); err != nil {
		return err
	}
	defer c.conn.borrowed.Release(share)
	taken := make(chan struct{})
	err := entry.ViewBatch(ctx, c.group.partition.log, o, func(b wire.Batch) error {
		p := newParcel(b.Bytes(), cost, wire.Span{Range: b.Offsets(), Attempt: g.attempt})
		c.mu.Lock()
		defer c.mu.Unlock()
		p.taken, g.tap.borrowed = taken, append(g.tap.borrowed, p)
		c.conn.out.schedule(c)
		return nil
	})
	if err != nil {
		return err
	}
	select {
	case <-taken:
		return nil
	case <-g.tap.ctx.Done():
		return g.tap.ctx.Err()
	}
}
