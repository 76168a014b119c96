package broker

import (
	"context"
	"fmt"
	"net"
	"slices"

	"golang.org/x/sync/semaphore"

	"github.com/reel/reel/wire"
)

const (
	// largeFrameBytes is the most that a connection may buffer, or have
	// decompressed, without drawing on the memory that all of them share.
	largeFrameBytes = 512 << 10
	// minGreeting connections may always be waiting to say hello.
	minGreeting = 128
)

// memory is what connections share. It is two budgets, because a connection
// waits for the second while it holds part of the first.
type memory struct {
	frames, plain *semaphore.Weighted
}

func newMemory(bytes int64) memory {
	return memory{semaphore.NewWeighted(bytes), semaphore.NewWeighted(bytes)}
}

// host is what the connections from one address share, so that no one machine
// can take all there is.
type host struct {
	conns  int
	frames *semaphore.Weighted
}

// door keeps count of connections. Broker.mu guards it.
type door struct {
	// greeting connections have not been admitted, oldest first. They do not count
	// toward the limits, or a flood of silent ones would shut everyone out.
	greeting          []*conn
	admitted          map[*conn]struct{}
	hosts             map[string]*host
	accepted, refused uint64
}

func newDoor() door {
	return door{admitted: make(map[*conn]struct{}), hosts: make(map[string]*host)}
}

func hostOf(addr net.Addr) string {
	if addr == nil {
		return ""
	}
	if name, _, err := net.SplitHostPort(addr.String()); err == nil {
		return name
	}
	return addr.String()
}

// start serves a new connection, unless the broker is closing.
func (b *Broker) start(socket net.Conn, inProcess bool) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.isClosing() {
		_ = socket.Close() // nothing has been said on it
		return false
	}
	c, d := newConn(b, socket, inProcess), &b.door
	if limit := max(b.options.MaxConnections, minGreeting); len(d.greeting) >= limit {
		// The newcomer's own host pays if it can: in a flood, that is the flooder.
		i := max(slices.IndexFunc(d.greeting, func(other *conn) bool { return other.hostName == c.hostName }), 0)
		d.greeting[i].cut(nil)
		d.greeting = slices.Delete(d.greeting, i, i+1)
		d.refused++
	}
	d.greeting = append(d.greeting, c)
	b.workers.Go(c.serve)
	return true
}

// admit takes in a connection that has said hello, and answers it.
func (b *Broker) admit(c *conn) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.isClosing() {
		return errDraining
	}
	d, o := &b.door, &b.options
	h := d.hosts[c.hostName]
	if h == nil {
		h = &host{frames: semaphore.NewWeighted(o.MaxBufferedBytes / 2)}
	}
	switch {
	case c.inProcess:
	case len(d.admitted) >= o.MaxConnections:
		d.refused++
		return fmt.Errorf("broker is %w: it is at its limit of %d connections", wire.ErrUnavailable, o.MaxConnections)
	case h.conns >= o.MaxConnectionsPerHost:
		d.refused++
		return fmt.Errorf("broker is %w: it is at its limit of %d connections from one host", wire.ErrUnavailable, o.MaxConnectionsPerHost)
	}
	h.conns++
	d.accepted++
	d.hosts[c.hostName], d.admitted[c], c.host = h, struct{}{}, h
	d.greeting = slices.DeleteFunc(d.greeting, func(other *conn) bool { return other == c })

	// Under the lock, so that no change of features falls between this and the next.
	offered := b.offered()
	c.use(offered)
	return send(c, wire.FrameHello, 0, &wire.Hello{
		Protocol: wire.Protocol, Features: offered, Lease: o.Lease, Unguarded: b.catalog.Unguarded(), Nodes: b.catalog.Nodes(),
	})
}

// dismiss forgets a connection that has ended.
func (b *Broker) dismiss(c *conn) {
	b.mu.Lock()
	defer b.mu.Unlock()
	d := &b.door
	if c.host == nil {
		d.greeting = slices.DeleteFunc(d.greeting, func(other *conn) bool { return other == c })
		return
	}
	delete(d.admitted, c)
	if c.host.conns--; c.host.conns == 0 {
		delete(d.hosts, c.hostName)
	}
}

// connections counts those of the native protocol.
func (b *Broker) connections() (open int, accepted, refused uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.door.admitted), b.door.accepted, b.door.refused
}

// within runs f while it holds n bytes of a budget, if n is large.
func within(ctx context.Context, budget *semaphore.Weighted, n int, f func() error) error {
	if n > largeFrameBytes {
		if err := budget.Acquire(ctx, int64(n)); err != nil {
			return err
		}
		defer budget.Release(int64(n))
	}
	return f()
}
