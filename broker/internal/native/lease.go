package native

// A seek promises that no consumer hands out an old message afterwards, but a client
// that is cut off cannot be told to drop what it has prefetched. So a client may hand
// out prefetched messages only under a lease, which each answered ping renews. A seek
// that cannot reach a consumer then only has to wait for its lease to end.

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/reel/reel/broker/internal/cluster"
	"github.com/reel/reel/engine"
	"github.com/reel/reel/wire"
)

// leasePartition returns the partition to which a consumer asks to attach. In a cluster it
// also enters the consumer with the partition's leader, which must account for its lease to
// the next one.
func (c *conn) leasePartition(ctx context.Context, req *wire.Request) (*engine.Topic, *cluster.Lease, error) {
	node := c.server.options.Node
	holder := cluster.LeaseHolder{Subscription: req.Subscription, Session: req.Session.ID, Recallable: c.activeFeatures().Has(wire.FeatureRecall)}
	for {
		topic, err := c.partition(ctx, req)
		if err != nil || node == nil {
			return topic, nil, err
		}
		lease, err := node.GrantLease(ctx, req.Topic, partitionOf(req), topic, holder)
		if !errors.Is(err, wire.ErrNotLeader) { // otherwise the next round names the new leader
			return topic, lease, err
		}
	}
}

// recall asks the client to detach, because the partition's lead is about to move.
func (f *feed) recall(grace time.Duration) {
	f.conn.notify(f.exchange.id, &wire.Notice{Recall: &grace})
}

// pong answers a ping, which renews the lease of all the connection's consumers. It first
// ends the feeds of partitions that this node may have stopped leading, so that the
// client drops their messages before it sees the renewal.
func (c *conn) pong() {
	for _, f := range c.feeds() {
		if err := f.checkLease(); err != nil {
			f.lose(err)
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastPing = time.Now()
	c.out.Put(8, func(dst []byte) []byte { return wire.AppendPong(dst, c.server.options.Lease) })
}

// checkLease returns nil if a lease may cover f's deliveries.
func (f *feed) checkLease() error {
	if !f.conn.server.catalog.MayRenew(f.key.topic, f.key.partition) {
		return &wire.NotLeaderError{Topic: f.key.topic, Partition: f.key.partition}
	}
	return nil
}

// leaseEnd returns when the client's lease will have ended, unless it is renewed.
func (c *conn) leaseEnd() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.lastPing.Add(c.server.options.Lease)
}

// The states of a connection's reader. The reader sets the first two. The watchdog turns
// readerWaiting into readerSilent, and aborts a connection that is still silent a period later.
const (
	readerWaiting = iota
	readerBusy
	readerSilent
)

// armWatchdog has the connection aborted if it goes silent while it has consumers, so
// that others can get the messages that they hold. The caller holds c.mu.
func (c *conn) armWatchdog() {
	if c.watchdog != nil || c.accepted.InProcess {
		return
	}
	period := max(2*c.server.options.Lease, 5*time.Second)
	c.watchdog = time.AfterFunc(period, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.watchdog = nil
		switch {
		case len(c.feedsLocked()) == 0 || c.ctx.Err() != nil:
		case c.reader.Load() == readerSilent:
			c.abort(fmt.Errorf("client is %w: it has consumers, and sent no heartbeat for %v", wire.ErrUnavailable, period))
		default:
			c.reader.CompareAndSwap(readerWaiting, readerSilent)
			c.armWatchdog()
		}
	})
}

// LeasesOutstanding reports whether a lost consumer may still be handing out messages.
func (s *Server) LeasesOutstanding() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Now().Before(s.leasesEnd)
}

// extendLeasesEnd notes that a lost consumer may be handing out messages until end.
func (s *Server) extendLeasesEnd(end time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if end.After(s.leasesEnd) {
		s.leasesEnd = end
	}
}
