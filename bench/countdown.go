package main

import (
	"context"
	"errors"
	"sync/atomic"
)

// countdown is the messages that a group of consumers has yet to get.
type countdown struct {
	left   atomic.Int64
	cancel context.CancelFunc
}

// countDown returns a context that ends when n have been taken.
func countDown(ctx context.Context, n int) (context.Context, *countdown) {
	c := new(countdown)
	c.left.Store(int64(n))
	ctx, c.cancel = context.WithCancel(ctx)
	return ctx, c
}

func (c *countdown) take(n int) {
	if c.left.Add(-int64(n)) <= 0 {
		c.cancel()
	}
}

func (c *countdown) finished() bool { return c.left.Load() <= 0 }

// failure returns why ctx ended, unless that was only because its work was done.
func failure(ctx context.Context) error {
	if err := context.Cause(ctx); !errors.Is(err, context.Canceled) {
		return err
	}
	return nil
}
