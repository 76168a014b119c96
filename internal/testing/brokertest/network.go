package brokertest

import (
	"context"
	"net"
	"slices"
	"sync"
)

// Network joins named hosts in memory. What is sent along a way that has been
// blocked is held, and arrives when it is opened again, as with TCP.
type Network struct {
	mu        sync.Mutex
	changed   chan struct{}
	listeners map[string]*listener
	blocked   map[[2]string]bool // from, to
	conns     map[*stream]struct{}
	pumps     sync.WaitGroup
}

// stream is one connection: a pipe to each of its hosts, and a pump each way.
type stream struct {
	hosts [2]string
	ends  [2]net.Conn // the network's ends of the pipes
	dead  chan struct{}
	kill  func()
}

// NewNetwork returns a network with no hosts. It must be closed.
func NewNetwork() *Network {
	return &Network{
		changed: make(chan struct{}), listeners: map[string]*listener{},
		blocked: map[[2]string]bool{}, conns: map[*stream]struct{}{},
	}
}

// Listen returns the listener for an address, in place of any earlier one.
func (n *Network) Listen(addr string) net.Listener {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.listeners[addr] = &listener{conns: make(chan net.Conn), closed: make(chan struct{})}
	return n.listeners[addr]
}

// Dialer returns a func that connects from a host to a "host:port".
func (n *Network) Dialer(from string) func(context.Context, string) (net.Conn, error) {
	return func(ctx context.Context, addr string) (net.Conn, error) {
		to, _, _ := net.SplitHostPort(addr)
		if !n.await(from, to, ctx.Done()) || !n.await(to, from, ctx.Done()) {
			return nil, ctx.Err()
		}
		s := &stream{hosts: [2]string{from, to}, dead: make(chan struct{})}
		var near, far net.Conn
		near, s.ends[0] = net.Pipe()
		far, s.ends[1] = net.Pipe()
		s.kill = sync.OnceFunc(func() {
			close(s.dead)
			_, _ = s.ends[0].Close(), s.ends[1].Close()
			n.mu.Lock()
			defer n.mu.Unlock()
			delete(n.conns, s)
		})
		n.mu.Lock()
		l := n.listeners[addr]
		n.conns[s] = struct{}{}
		n.mu.Unlock()
		if l == nil || l.offer(remote{far, address(from)}) != nil {
			s.kill()
			return nil, errRefused
		}
		n.pump(s, 0, 1)
		n.pump(s, 1, 0)
		return near, nil
	}
}

func (n *Network) pump(s *stream, from, to int) {
	inFlight := make(chan []byte, 64)
	n.pumps.Go(func() {
		defer close(inFlight)
		for buf := make([]byte, 16<<10); ; {
			size, err := s.ends[from].Read(buf)
			if err != nil {
				return
			}
			select {
			case inFlight <- slices.Clone(buf[:size]):
			case <-s.dead:
				return
			}
		}
	})
	n.pumps.Go(func() {
		for p := range inFlight {
			if !n.await(s.hosts[from], s.hosts[to], s.dead) {
				return
			}
			_, _ = s.ends[to].Write(p) // if that end has closed, the other pump says so
		}
		if n.await(s.hosts[from], s.hosts[to], s.dead) {
			s.kill()
		}
	})
}

// await waits until the way from one host to another is open, or else until done.
func (n *Network) await(from, to string, done <-chan struct{}) bool {
	for {
		n.mu.Lock()
		blocked := n.blocked[[2]string{from, to}] || n.blocked[[2]string{from, ""}] || n.blocked[[2]string{"", to}]
		changed := n.changed
		n.mu.Unlock()
		if !blocked {
			return true
		}
		select {
		case <-changed:
		case <-done:
			return false
		}
	}
}

// Block holds what one host sends to another. An empty name stands for all.
func (n *Network) Block(from, to string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.blocked[[2]string{from, to}] = true
}

// Unblock undoes the Block that had the same names.
func (n *Network) Unblock(from, to string) {
	n.change(func() { delete(n.blocked, [2]string{from, to}) })
}

// Heal undoes every Block.
func (n *Network) Heal() { n.change(func() { clear(n.blocked) }) }

func (n *Network) change(f func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	f()
	close(n.changed)
	n.changed = make(chan struct{})
}

// Reset breaks a host's connections, or with no name all, and loses what they hold.
func (n *Network) Reset(host string) {
	n.mu.Lock()
	var broken []*stream
	for s := range n.conns {
		if host == "" || slices.Contains(s.hosts[:], host) {
			broken = append(broken, s)
		}
	}
	n.mu.Unlock()
	for _, s := range broken {
		s.kill()
	}
}

// Close breaks all connections, and waits for the network's goroutines.
func (n *Network) Close() {
	n.Reset("")
	n.pumps.Wait()
}
