package listener

import (
	"fmt"
	"net"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/reel/reel/wire"
)

// Limits bound what the connections of one protocol can take.
type Limits struct {
	// MaxConnections caps the admitted connections, and MaxConnectionsPerHost those
	// from one address.
	MaxConnections, MaxConnectionsPerHost int
	// MaxBufferedBytes is the memory that [Conn.ReserveFrame] shares out. A protocol
	// that never calls it may leave this zero.
	MaxBufferedBytes int64
}

// Stats count the connections of one protocol.
type Stats struct {
	// Open is how many are admitted at present.
	Open int
	// Accepted and Refused are how many were ever admitted, and turned away at a limit.
	Accepted, Refused uint64
}

// Limiter counts connections, in all and by host, so that no one machine can take
// all that there is. It is safe for concurrent use.
type Limiter struct {
	limits Limits

	mu    sync.Mutex // guards the rest, and host.conns
	hosts map[string]*host
	stats Stats
}

// host is what the connections from one address share.
type host struct {
	name   string
	conns  int
	frames *semaphore.Weighted
}

// NewLimiter returns a limiter that has admitted nothing.
func NewLimiter(l Limits) *Limiter {
	return &Limiter{limits: l, hosts: make(map[string]*host)}
}

// Admit counts socket until release is called, which must happen once. At a limit it
// returns a [wire.ErrUnavailable] that names the limit.
func (l *Limiter) Admit(socket net.Conn) (release func(), err error) {
	h, err := l.admit(hostOf(socket), false)
	if err != nil {
		return nil, err
	}
	return func() { l.release(h) }, nil
}

// admit counts a connection, and returns its host. An exempt connection is counted,
// but never refused.
func (l *Limiter) admit(hostName string, exempt bool) (*host, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	h := l.hosts[hostName]
	if h == nil {
		h = &host{name: hostName, frames: semaphore.NewWeighted(l.limits.MaxBufferedBytes / 2)}
	}
	switch {
	case exempt:
	case l.stats.Open >= l.limits.MaxConnections:
		l.stats.Refused++
		return nil, fmt.Errorf("broker is %w: it is at its limit of %d connections", wire.ErrUnavailable, l.limits.MaxConnections)
	case h.conns >= l.limits.MaxConnectionsPerHost:
		l.stats.Refused++
		return nil, fmt.Errorf("broker is %w: it is at its limit of %d connections from one host", wire.ErrUnavailable, l.limits.MaxConnectionsPerHost)
	}
	h.conns++
	l.stats.Open++
	l.stats.Accepted++
	l.hosts[hostName] = h
	return h, nil
}

func (l *Limiter) release(h *host) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.stats.Open--
	h.conns--
	if h.conns == 0 {
		delete(l.hosts, h.name)
	}
}

// countRefusal records a connection that was turned away before it asked to be admitted.
func (l *Limiter) countRefusal() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.stats.Refused++
}

// Stats returns the present counts.
func (l *Limiter) Stats() Stats {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.stats
}

// hostOf returns the client's address without its port.
func hostOf(socket net.Conn) string {
	addr := socket.RemoteAddr()
	if addr == nil {
		return ""
	}
	if name, _, err := net.SplitHostPort(addr.String()); err == nil {
		return name
	}
	return addr.String()
}
