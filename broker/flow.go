package broker

import (
	"context"
	"fmt"
	"slices"

	"github.com/reel/reel/wire"
)

const (
	// congestedBytes waiting to be written stop deliveries and reads.
	congestedBytes = 1 << 20
	// backedUpBytes stop the reader too, as each frame may call for an answer.
	backedUpBytes = 8 << 20
)

// awaitRoom waits until no more than limit bytes are queued.
func (c *conn) awaitRoom(ctx context.Context, limit int) error {
	for ctx.Err() == nil && c.out.Queued() > limit {
		c.mu.Lock()
		if c.drained == nil {
			c.drained = make(chan struct{})
		}
		drained := c.drained
		c.mu.Unlock()
		if c.out.Queued() > limit {
			select {
			case <-drained:
			case <-ctx.Done():
			}
		}
	}
	return ctx.Err()
}

// wrote runs after each write, and restarts what waited for it.
func (c *conn) wrote() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.drained != nil {
		close(c.drained)
		c.drained = nil
	}
	for n := len(c.paused); n > 0 && !c.draining && c.out.Queued() < congestedBytes; n-- {
		f := c.paused[0]
		c.paused = slices.Delete(c.paused, 0, 1)
		c.mu.Unlock()
		f.feed.Resume()
		c.mu.Lock()
	}
}

// deliver queues d, unless that would leave too little room for other frames. A
// feed is paused only after a delivery, so when many wake at once, as at a seek
// over partitions, one each could be enough to have the connection cut.
func (c *conn) deliver(id uint32, d *wire.Delivery) (queued bool) {
	size := 32 + 12*len(d.Spans) + len(d.Batches)
	c.delivering.Lock()
	defer c.delivering.Unlock()
	if ahead := c.out.Queued(); ahead >= congestedBytes && int64(ahead+size) > c.broker.options.MaxBufferedBytes/2 {
		return false
	}
	c.out.Put(size, func(dst []byte) []byte { return wire.AppendDelivery(dst, id, d) })
	return true
}

// pause reports whether f must stop delivering, and if so has it resumed later.
func (c *conn) pause(f *feed) bool {
	if c.out.Queued() < congestedBytes && !c.broker.isClosing() {
		return false
	}
	c.checkBacklog()
	c.mu.Lock()
	defer c.mu.Unlock()
	// Under the lock, or the last write might already have looked for it.
	if c.out.Queued() < congestedBytes && !c.draining {
		return false
	}
	c.paused = append(c.paused, f)
	return true
}

// checkBacklog bounds what many requests together can queue for a client that
// does not read.
func (c *conn) checkBacklog() {
	if limit := c.broker.options.MaxBufferedBytes; int64(c.out.Queued()) > limit {
		c.cut(fmt.Errorf("%w: what the client has yet to read is over the limit of %d bytes", wire.ErrTooLarge, limit))
	}
}

// send queues a frame with a JSON body.
func send[T *wire.Hello | *wire.Reply | *wire.Fault | *wire.Notice](c *conn, kind wire.FrameKind, id uint32, v T) error {
	body, err := wire.EncodeBody(kind, v)
	if err == nil {
		c.out.Send(kind, id, body)
		c.checkBacklog()
	}
	return err
}

// notify and sendEnd cannot fail: their bodies are small, and hold only text and numbers.
func (c *conn) notify(id uint32, n *wire.Notice) { _ = send(c, wire.FrameNotice, id, n) }

func (c *conn) sendEnd(id uint32, err error) {
	if err == nil {
		c.out.Send(wire.FrameEnd, id, nil)
		return
	}
	_ = send(c, wire.FrameEnd, id, wire.NewFault(err))
}
