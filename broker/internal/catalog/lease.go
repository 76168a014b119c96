package catalog

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/reel/reel/engine"
	"github.com/reel/reel/wire"
)

const leaseKey = "catalog/lease"

// leaseNote is a durable note that clients may hold leases, and for how long. A
// broker that finds one at its start lets that long pass before it answers a seek.
type leaseNote struct {
	engine *engine.Engine
	lease  time.Duration
	expiry time.Time // of the leases of the broker before this one

	mu     sync.Mutex
	stored time.Duration // 0: there is no note
}

func readLeaseNote(e *engine.Engine, lease time.Duration) (*leaseNote, error) {
	n := &leaseNote{engine: e, lease: lease}
	text, err := e.Property(leaseKey)
	if errors.Is(err, wire.ErrNotFound) {
		return n, nil
	} else if err != nil {
		return nil, err
	}
	if n.stored, err = time.ParseDuration(string(text)); err != nil {
		return nil, fmt.Errorf("%w: property %q: %w", wire.ErrCorrupt, leaseKey, err)
	}
	n.expiry = time.Now().Add(n.stored)
	return n, nil
}

// RecordLeases notes durably that clients may hold leases. Call it before granting
// one. It is cheap after the first time.
func (c *Catalog) RecordLeases(ctx context.Context) error {
	n := c.leases
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.stored >= n.lease {
		return nil
	}
	if err := n.engine.SetProperty(ctx, leaseKey, []byte(n.lease.String())); err != nil {
		return err
	}
	n.stored = n.lease
	return nil
}

// ClearLeases notes that no client holds a lease from this broker any more, so
// that the next one need not wait before it answers a seek.
func (c *Catalog) ClearLeases(ctx context.Context) error {
	n := c.leases
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.stored == 0 || time.Now().Before(n.expiry) {
		return nil
	}
	n.stored = 0 // even after an error, since the note may be gone
	return n.engine.SetProperty(ctx, leaseKey, nil)
}
