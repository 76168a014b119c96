package catalog

// After a crash, clients may go on handing out prefetched messages until the leases that
// the old broker granted have ended. The new broker does not know who they are, so it cannot
// tell them of a seek. It finds a marker instead, and lets a lease pass before any seek.
// A cluster's node keeps no marker, since each new leader waits for its predecessor's leases.

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/reel/reel/engine"
	"github.com/reel/reel/internal/names"
	"github.com/reel/reel/wire"
)

// leaseMarker is the durable record that clients may hold leases, and for how long.
type leaseMarker struct {
	engine *engine.Engine
	lease  time.Duration
	expiry time.Time // when the previous broker's leases end

	mu     sync.Mutex
	stored time.Duration // 0: there is no marker
}

func readLeaseMarker(e *engine.Engine, lease time.Duration) (*leaseMarker, error) {
	n := &leaseMarker{engine: e, lease: lease}
	text, err := e.Property(names.LeaseKey)
	if errors.Is(err, wire.ErrNotFound) {
		return n, nil
	} else if err != nil {
		return nil, err
	}
	n.stored, err = time.ParseDuration(string(text))
	if err != nil {
		return nil, fmt.Errorf("%w: property %q: %w", wire.ErrCorrupt, names.LeaseKey, err)
	}
	n.expiry = time.Now().Add(n.stored)
	return n, nil
}

// RecordLeases records durably that clients may hold leases. Call it before granting
// one. It is cheap after the first time.
func (c *Catalog) RecordLeases(ctx context.Context) error {
	n := c.leases
	if n == nil {
		return nil
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.stored >= n.lease {
		return nil
	}
	if err := n.engine.SetProperty(names.AsBroker(ctx), names.LeaseKey, []byte(n.lease.String())); err != nil {
		return err
	}
	n.stored = n.lease
	return nil
}

// ClearLeases records that no client holds a lease from this broker any more, so
// that the next one need not wait before it answers a seek.
func (c *Catalog) ClearLeases(ctx context.Context) error {
	n := c.leases
	if n == nil {
		return nil
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.stored == 0 || time.Now().Before(n.expiry) {
		return nil
	}
	n.stored = 0 // even after an error, since the marker may be gone
	return n.engine.SetProperty(names.AsBroker(ctx), names.LeaseKey, nil)
}
