package work

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/reel/reel/wire"
)

// A subscription has no Backoff by default, so a message whose handler always fails would
// come again as fast as it can be nacked. For such a subscription the pool names a delay.

const (
	defaultBackoff    = 100 * time.Millisecond
	defaultMaxBackoff = time.Minute
	// optionsLifetime is how long a subscription's options are taken to be unchanged.
	// Asking for them costs a client a round trip.
	optionsLifetime = time.Second
)

// backoff chooses the delay after a failed handler. It is safe for concurrent use.
type backoff struct{ cached atomic.Pointer[cachedOptions] }

type cachedOptions struct {
	wire.SubscriptionOptions
	expires time.Time
}

// delay returns what to nack m with: zero, which leaves the delay to the subscription, if
// that has a Backoff.
func (b *backoff) delay(ctx context.Context, c Consumer, m *wire.Message) time.Duration {
	o := b.options(ctx, c, m.Partition)
	if o.Backoff > 0 {
		return 0
	}
	const maxDoublings = 32 // more could overflow
	doublings := min(max(m.Attempt-1, 0), maxDoublings)
	return min(defaultBackoff<<doublings, cmp.Or(o.MaxBackoff, defaultMaxBackoff))
}

// options returns the subscription's options, or if they cannot be had, the last known.
func (b *backoff) options(ctx context.Context, c Consumer, partition int) wire.SubscriptionOptions {
	known := cmp.Or(b.cached.Load(), &cachedOptions{})
	if time.Now().Before(known.expires) {
		return known.SubscriptionOptions
	}
	o, err := c.SubscriptionOptions(ctx, partition)
	if err != nil {
		return known.SubscriptionOptions
	}
	b.cached.Store(&cachedOptions{o, time.Now().Add(optionsLifetime)})
	return o
}
