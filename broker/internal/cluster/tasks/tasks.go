// Package tasks runs the background goroutines of a cluster's node, so that each
// part of the node can stop its own and wait for them.
package tasks

import (
	"context"
	"sync"
	"time"
)

// Group is a set of goroutines that share a lifetime. Unlike a [sync.WaitGroup],
// it may be asked to start one while it is being closed. It is safe for
// concurrent use.
type Group struct {
	ctx    context.Context
	cancel context.CancelFunc

	mu      sync.Mutex // guards closed, and adding to running
	closed  bool
	running sync.WaitGroup
}

// NewGroup returns a Group whose context ends with parent, or at Close.
func NewGroup(parent context.Context) *Group {
	g := new(Group)
	g.ctx, g.cancel = context.WithCancel(parent)
	return g
}

// Context returns the context that tells the goroutines to return.
func (g *Group) Context() context.Context { return g.ctx }

// Go runs f on a new goroutine, unless the group has been closed.
func (g *Group) Go(f func()) (started bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.closed {
		g.running.Go(f)
	}
	return !g.closed
}

// Close ends the context, and waits for the goroutines. It is safe to repeat.
func (g *Group) Close() {
	g.mu.Lock()
	g.closed = true
	g.mu.Unlock()
	g.cancel()
	g.running.Wait()
}

// Sleep waits for d, or returns ctx's error if that ends first.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Wake tells the goroutine that receives from c to look for work. The channel has
// a buffer of one, so Wake never blocks and no wake-up is lost.
func Wake(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
