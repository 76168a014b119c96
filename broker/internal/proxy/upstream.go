package proxy

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/reel/reel/wire"
)

// upstream is a session's connection to one node. Frames can be queued while it
// is being made. Its methods need the session's lock, except for run and read.
type upstream struct {
	session *session
	addr    string
	out     *outbox
	ctx     context.Context // ends, with the reason, when the connection is to
	end     context.CancelCauseFunc
	silent  atomic.Bool // nothing has come since the watchdog last looked
	held    atomic.Bool // it is not being read, since the client is behind

	features  wire.FeatureSet // nil until it has said hello
	exchanges int
	pings     []*ping
	watchdog  *time.Timer
	retired   bool
}

// upstream returns the connection that takes new exchanges for an address.
func (s *session) upstream(addr string) *upstream {
	if u := s.byAddr[addr]; u != nil {
		return u
	}
	return s.connect(addr, nil)
}

// connect starts an upstream, on a connection that has been greeted or else on a new one.
func (s *session) connect(addr string, g *greeted) *upstream {
	u := &upstream{session: s, addr: addr, out: newOutbox()}
	u.ctx, u.end = context.WithCancelCause(s.proxy.ctx)
	s.byAddr[addr], s.upstreams = u, append(s.upstreams, u)
	s.workers.Go(func() {
		reached := u.run(g)
		s.mu.Lock()
		defer s.mu.Unlock()
		u.drop(reached)
	})
	return u
}

// run carries frames until the connection ends, and reports whether any can have got there.
func (u *upstream) run(g *greeted) (reached bool) {
	s := u.session
	if g == nil {
		greeted, err := s.proxy.greet(u.ctx, u.addr, &s.hello)
		if err != nil {
			u.end(err)
			return false
		}
		g = &greeted
		s.mu.Lock()
		s.setFeatures(u, g.hello.Features)
		s.mu.Unlock()
	}
	closeWith(u.ctx, g.conn)
	// Once the client has gone, the node gets a moment for what is still queued.
	defer context.AfterFunc(s.ctx, func() {
		u.out.Close()
		time.AfterFunc(nodeTimeout, func() { u.end(errClientGone) })
	})()
	s.workers.Go(func() {
		if err := u.out.run(g.conn); err != nil {
			u.end(err)
		} else if half, ok := g.conn.(interface{ CloseWrite() error }); !ok || half.CloseWrite() != nil {
			u.end(errClientGone)
		}
	})
	u.end(u.read(g))
	return true
}

var errClientGone = errors.New("the client has gone")

func (u *upstream) read(g *greeted) error {
	s := u.session
	defer g.in.Release()
	for {
		h, err := g.in.Header()
		if err != nil {
			return err
		}
		u.held.Store(true) // a frame has a time limit of its own
		body, err := g.in.Body()
		if err != nil {
			return err
		}
		s.mu.Lock()
		err = s.fromNode(u, h, body)
		if err == nil && u.retired {
			u.retire()
		}
		s.mu.Unlock()
		if err != nil {
			return err
		}
		s.out.awaitRoom(s.ctx)
		u.silent.Store(false)
		u.held.Store(false)
	}
}

func (u *upstream) begin(x *exchange, request []byte) {
	if x.op == wire.OpAttach {
		// The client may hold a lease that other nodes granted. This one must count it,
		// in case the connection is lost before the client's next heartbeat.
		u.ping(new(ping))
	}
	x.with = append(x.with, u)
	u.exchanges++
	u.out.Send(wire.FrameRequest, x.id, request)
}

func (u *upstream) leave(x *exchange) {
	x.with = slices.DeleteFunc(x.with, func(other *upstream) bool { return other == u })
	u.exchanges--
}

func (u *upstream) ping(p *ping) {
	p.unanswered++
	u.pings = append(u.pings, p)
	u.out.Send(wire.FramePing, 0, nil)
	if u.watchdog == nil {
		u.silent.Store(true)
		u.watchdog = time.AfterFunc(nodeTimeout, u.watch)
	}
}

// watch drops a node that keeps a heartbeat waiting, and with it the client's lease.
func (u *upstream) watch() {
	u.session.mu.Lock()
	defer u.session.mu.Unlock()
	switch {
	case len(u.pings) == 0:
		u.watchdog = nil
	case u.silent.Swap(true) && !u.held.Load():
		u.end(fmt.Errorf("it has not answered a heartbeat for %v", nodeTimeout))
	default:
		u.watchdog.Reset(nodeTimeout)
	}
}

// retire sends no more exchanges to a node that is shutting down, and lets go of
// it once only consumers are left, which would never end by themselves.
func (u *upstream) retire() {
	s := u.session
	if !u.retired {
		u.retired = true
		delete(s.byAddr, u.addr)
		s.proxy.shun(u.addr)
	}
	for _, x := range s.exchanges {
		if x.op != wire.OpAttach && slices.Contains(x.with, u) {
			return
		}
	}
	u.end(errors.New("it is shutting down"))
}

// drop ends the exchanges of a connection that has ended. The node is never told
// that a consumer has closed, since the client may not have heard yet.
func (u *upstream) drop(reached bool) {
	s := u.session
	u.out.Close()
	if u.watchdog != nil {
		u.watchdog.Stop()
	}
	if s.byAddr[u.addr] == u {
		delete(s.byAddr, u.addr)
	}
	s.upstreams = slices.DeleteFunc(s.upstreams, func(other *upstream) bool { return other == u })
	if s.ctx.Err() == nil && u.exchanges > 0 {
		s.proxy.shun(u.addr)
	}
	lost := errLost(u.addr, context.Cause(u.ctx))
	for _, x := range s.exchanges {
		if !slices.Contains(x.with, u) {
			continue
		}
		s.proxy.forgetMap(x.topic)
		fault := wire.NewFault(lost)
		if fault.Untouched = !reached; reached && x.op != wire.OpAttach {
			fault = wire.NewFault(fmt.Errorf("%w: %w", wire.ErrUnknownOutcome, lost))
		}
		send(s.out, wire.FrameEnd, x.id, fault)
		s.end(x)
	}
	for _, p := range u.pings {
		p.unanswered--
	}
	u.pings = nil
	s.answerPings()
}
