package broker

import (
	"context"

	"github.com/reel/reel/wire"
)

// pageBytes is about how much one read returns.
const pageBytes = 1 << 20

// read waits for the first message of a range, and sends the stored batches from there.
func (c *conn) read(ctx context.Context, x *exchange, req *wire.Request) error {
	topic, err := c.partition(ctx, req)
	if err != nil {
		return err
	}
	from := req.Range.First
	if from >= topic.Offsets().End {
		if err := topic.ViewBatches(ctx, from, 1, func([]byte) error { return nil }); err != nil {
			return err
		}
	}
	// One read at a time, and only while the client keeps up, bounds their memory.
	select {
	case c.reading <- struct{}{}:
		defer func() { <-c.reading }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := c.awaitRoom(ctx, congestedBytes); err != nil {
		return err
	}
	return topic.ViewBatches(ctx, from, pageBytes, func(run []byte) error {
		run, err := fitPage(run, req.Range.End, c.using().Avoid())
		if err == nil {
			c.finish(x, func() { c.out.Send(wire.FrameBatches, x.id, run) })
		}
		return err
	})
}

// fitPage cuts run after the batch that reaches end. Batches with a flag to avoid
// are decompressed, as many as fill a page.
func fitPage(run []byte, end wire.Offset, avoid wire.Flags) (page []byte, err error) {
	var u wire.Unpacker
	size, copied := 0, false
	for b := range wire.Batches(run) {
		switch {
		case b.Flags()&avoid != 0:
			if !copied {
				page, copied = append([]byte(nil), run[:size]...), true
			}
			u.Load(b.Bytes())
			if page, err = u.Repack(page, []wire.Span{{Range: b.Offsets()}}, avoid); err != nil {
				return nil, err
			}
		case copied:
			page = append(page, b.Bytes()...)
		default:
			size += len(b.Bytes())
			page = run[:size]
		}
		if b.Offsets().End >= end || len(page) >= pageBytes {
			break
		}
	}
	return page, nil
}
