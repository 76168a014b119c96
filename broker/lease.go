package broker

import (
	"fmt"
	"time"

	"github.com/reel/reel/wire"
)

// pong renews the lease. Consumers whose lease may not be renewed are told of
// their end first, so that they have nothing left to hand out under it.
func (c *conn) pong() {
	for _, f := range c.feeds() {
		if err := f.checkLease(); err != nil {
			f.lose(err)
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastPing = time.Now()
	c.out.Put(8, func(dst []byte) []byte { return wire.AppendPong(dst, c.broker.options.Lease) })
}

// checkLease returns nil if a lease may cover f's deliveries.
func (f *feed) checkLease() error {
	if !f.conn.broker.catalog.MayRenew(f.key.topic, f.key.partition) {
		return &wire.NotLeaderError{Topic: f.key.topic, Partition: f.key.partition}
	}
	return nil
}

// leaseEnd returns when the client's lease will have ended, unless it is renewed.
func (c *conn) leaseEnd() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.lastPing.Add(c.broker.options.Lease)
}

// guard cuts the connection if it goes silent while it has consumers, whose
// messages others are waiting for. It needs c.mu.
func (c *conn) guard() {
	if c.watchdog != nil || c.inProcess {
		return
	}
	period := max(2*c.broker.options.Lease, 5*time.Second)
	c.watchdog = time.AfterFunc(period, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.watchdog = nil
		switch {
		case len(c.feedsLocked()) == 0 || c.life.Err() != nil:
		case c.reader.Load() == readerSilent:
			c.cut(fmt.Errorf("client is %w: it has consumers, and sent no heartbeat for %v", wire.ErrUnavailable, period))
		default:
			c.reader.CompareAndSwap(readerWaiting, readerSilent)
			c.guard()
		}
	})
}

// leasedUntil notes that a client which did not say goodbye may be handing out
// messages until end.
func (b *Broker) leasedUntil(end time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if end.After(b.leasesEnd) {
		b.leasesEnd = end
	}
}
