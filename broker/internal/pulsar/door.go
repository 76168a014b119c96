package pulsar

import (
	"fmt"
	"net"
	"slices"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/reel/reel/wire"
)

// minGreeting connections may always be waiting to say CONNECT.
const minGreeting = 128

// host is what the connections from one address share, so that no one machine
// can take all there is.
type host struct {
	connections int
	frames      *semaphore.Weighted
}

// door keeps the limits on connections.
type door struct {
	options *Options

	mu sync.Mutex
	// greeting connections have not been admitted, oldest first. They do not count
	// toward the limits, or a flood of silent ones would shut everyone out.
	greeting          []*conn
	hosts             map[string]*host
	open              int
	accepted, refused uint64
}

func hostOf(c *conn) string {
	if addr, ok := c.socket.RemoteAddr().(*net.TCPAddr); ok {
		return addr.IP.String()
	}
	return c.socket.RemoteAddr().String()
}

// knock makes room for a new connection, at the cost of its own host if it can.
func (d *door) knock(c *conn) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.greeting) >= max(d.options.MaxConnections, minGreeting) {
		i := max(slices.IndexFunc(d.greeting, func(other *conn) bool { return other.hostName == c.hostName }), 0)
		d.greeting[i].cancel()
		d.greeting = slices.Delete(d.greeting, i, i+1)
		d.refused++
	}
	d.greeting = append(d.greeting, c)
}

// admit takes in a connection that has been authenticated, and sets its host.
func (d *door) admit(c *conn) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	h := d.hosts[c.hostName]
	if h == nil {
		h = &host{frames: semaphore.NewWeighted(d.options.MaxBufferedBytes / 2)}
	}
	if o := d.options; d.open >= o.MaxConnections || h.connections >= o.MaxConnectionsPerHost {
		d.refused++
		return fmt.Errorf("broker is %w: it is limited to %d Pulsar connections, and %d from one host",
			wire.ErrUnavailable, o.MaxConnections, o.MaxConnectionsPerHost)
	}
	d.forget(c)
	d.hosts[c.hostName], c.host = h, h
	d.open, d.accepted, h.connections = d.open+1, d.accepted+1, h.connections+1
	return nil
}

func (d *door) forget(c *conn) {
	d.greeting = slices.DeleteFunc(d.greeting, func(other *conn) bool { return other == c })
}

func (d *door) leave(c *conn) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if c.host == nil {
		d.forget(c)
		return
	}
	d.open--
	if c.host.connections--; c.host.connections == 0 {
		delete(d.hosts, c.hostName)
	}
}

// Connections counts those that are open, and all that were let in or turned away.
func (g *Gateway) Connections() (open int, accepted, refused uint64) {
	g.door.mu.Lock()
	defer g.door.mu.Unlock()
	return g.door.open, g.door.accepted, g.door.refused
}
