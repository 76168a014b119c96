package cluster

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/reel/reel/wire"
)

// A frame on a link is a group's id and a stamp, as u64s, and then a Raft
// message. With group 0 it is a beacon: a byte that is 1 if the sender's claims
// follow, and then for each group that it serves the id and the term, as uvarints.
// The only frames that come back are empty, and say that the link still works.
const (
	envelopeBytes = 16
	beaconGroup   = 0
	metaGroup     = 1
)

const (
	// A node that has not been heard for this long counts as down.
	silence = electionTicks * tick
	// A link that has carried nothing for this long is replaced.
	linkTimeout = 3 * silence
	// pulse is how often each end of a link shows that it is there.
	pulse = heartbeatTicks * tick
	// maxQueued bounds a link's queue. Raft bounds the bytes of the entries in it.
	maxQueued = 1 << 16
)

// peer is another node.
type peer struct {
	id uint64
	// Entries have a link of their own, so that heartbeats never wait behind them.
	control, bulk link
	life          context.Context
	stop          context.CancelFunc
	// lapses counts the links that have gone silent. Whatever befell one may have
	// befallen any connection made before.
	lapses atomic.Uint32

	mu      sync.Mutex // guards the rest
	name    string
	addr    string // as it last gave it, if it has
	heard   time.Time
	claims  map[uint64]uint64 // the term of each group that it serves; never written to
	refusal string            // why it last turned this node away
	idle    []*conn           // for calls
}

func (p *peer) up() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return time.Since(p.heard) < silence
}

// claim returns the term in which p serves a group, or 0.
func (p *peer) claim(group uint64) uint64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	if time.Since(p.heard) >= silence {
		return 0
	}
	return p.claims[group]
}

// link is a queue of messages to one peer. It drops them while it has no
// connection, which Raft makes up for.
type link struct {
	wake chan struct{}

	mu    sync.Mutex
	open  bool
	queue []envelope
}

func (l *link) push(e envelope) (queued bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if queued = l.open && len(l.queue) < maxQueued; queued {
		l.queue = append(l.queue, e)
		poke(l.wake)
	}
	return queued
}

// swap returns the queue, and puts the room of an old one in its place.
func (l *link) swap(old []envelope, open bool) []envelope {
	clear(old)
	l.mu.Lock()
	defer l.mu.Unlock()
	queue := l.queue
	l.queue, l.open = old[:0], open
	return queue
}

func poke(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

// peer returns the node with an id, and starts its links if it is new.
func (n *Node) peer(id uint64) *peer {
	if p := (*n.peers.Load())[id]; p != nil {
		return p
	}
	n.peering.Lock()
	defer n.peering.Unlock()
	peers := maps.Clone(*n.peers.Load())
	if peers[id] == nil {
		ctx, stop := context.WithCancel(n.ctx)
		p := &peer{id: id, life: ctx, stop: stop}
		for _, l := range []*link{&p.control, &p.bulk} {
			l.wake = make(chan struct{}, 1)
			n.spawn(func() { n.keepLink(ctx, p, l) })
		}
		peers[id] = p
		n.peers.Store(&peers)
	}
	return peers[id]
}

// keepPeers links this node to every member, and to no node that has been removed.
func (n *Node) keepPeers(r *roster) {
	for _, m := range r.Members {
		if m.ID != n.self.ID {
			n.peer(m.ID)
		}
	}
	n.peering.Lock()
	defer n.peering.Unlock()
	peers := maps.Clone(*n.peers.Load())
	for id, p := range peers {
		if id <= r.LastNode && r.numbered(id) == nil {
			p.stop()
			p.closeIdle()
			delete(peers, id)
		}
	}
	n.peers.Store(&peers)
}

// send is the way out for every group's messages. It never waits.
func (n *Node) send(e envelope) (queued bool) {
	p := (*n.peers.Load())[nodeOf(e.message.GetTo())]
	if p == nil {
		return false
	}
	if kind := e.message.GetType(); kind == pb.MsgApp || kind == pb.MsgSnap || kind == pb.MsgProp {
		return p.bulk.push(e)
	}
	return p.control.push(e)
}

// dial connects to a peer, at the address that it gave, or else the one that
// this node was started with, or else the one in the roster.
func (n *Node) dial(ctx context.Context, p *peer, why purpose) (*conn, error) {
	p.mu.Lock()
	to := member{Node: wire.Node{Name: p.name, Addr: p.addr}}
	p.mu.Unlock()
	if m := n.metadata().Roster.numbered(p.id); m != nil {
		to.Name, to.Store = m.Name, m.Store
		for _, addr := range []string{n.options.Peers[m.Name], m.Addr} {
			if to.Addr == "" {
				to.Addr = addr
			}
		}
	}
	c, err := n.dialMember(ctx, to, why)
	var refusal string
	if _, refused := errors.AsType[*wire.Fault](err); refused || errors.Is(err, errSecret) {
		refusal = err.Error()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if refusal != "" && refusal != p.refusal {
		n.logger.Error("refused by another node", "error", err)
	}
	p.refusal = refusal
	return c, err
}

func (n *Node) dialMember(ctx context.Context, to member, why purpose) (*conn, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*silence)
	defer cancel()
	raw, err := n.options.Dial(ctx, to.Addr)
	if err != nil {
		return nil, fmt.Errorf("node %q: %w", to.Name, err)
	}
	c := newConn(raw)
	h := n.hello(why)
	h.To, h.ToStore = to.Name, to.Store
	stop := c.closeWith(ctx)
	if err = c.greet(n.options.Secret, h); !stop() {
		err = ctx.Err()
	}
	if err != nil {
		_ = c.Close()
		return nil, fmt.Errorf("node %q at %s: %w", to.Name, to.Addr, err)
	}
	return c, nil
}

func (n *Node) keepLink(ctx context.Context, p *peer, l *link) {
	for {
		if c, err := n.dial(ctx, p, forRaft); err == nil {
			life, end := context.WithCancelCause(ctx)
			c.closeWith(life)
			n.spawn(func() { end(p.watchLink(c)) })
			end(n.feedLink(life, p, l, c))
			n.logger.Debug("link has ended", "peer", p.id, "error", context.Cause(life))
		}
		if sleep(ctx, tick) != nil {
			return
		}
	}
}

// watchLink returns once c has ended or gone silent. Writes into a connection that
// the network has forgotten go on succeeding for many minutes, and the peer may
// well be heard on others meanwhile.
func (p *peer) watchLink(c *conn) (err error) {
	for err == nil {
		_ = c.SetReadDeadline(time.Now().Add(linkTimeout)) // on a broken connection the read fails anyway
		_, err = c.read(0)
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		p.lapses.Add(1)
		p.closeIdle()
	}
	return err
}

// feedLink writes l's queue to c until that fails.
func (n *Node) feedLink(ctx context.Context, p *peer, l *link, c *conn) (err error) {
	var (
		batch []envelope
		frame []byte
		told  *claims
	)
	defer func() { l.swap(batch, false) }()
	beats := time.NewTicker(pulse)
	defer beats.Stop()
	for beat := true; ; {
		_ = c.SetWriteDeadline(time.Now().Add(ioTimeout)) // on a broken connection the write fails anyway
		if now := n.claims.Load(); l == &p.control && now != told {
			told, err = now, c.write(now.beacon())
		} else if beat {
			err = c.write(make([]byte, envelopeBytes+1))
		}
		batch = l.swap(batch, true)
		for _, e := range batch {
			frame = le.AppendUint64(le.AppendUint64(frame[:0], e.group), uint64(e.stamp))
			if frame, err = (proto.MarshalOptions{}).MarshalAppend(frame, e.message); err != nil {
				return err
			}
			err = c.write(frame)
		}
		if err = errors.Join(err, c.out.Flush()); err != nil {
			return err
		}
		if cap(frame) > keptBufferBytes {
			frame = nil
		}
		select {
		case <-l.wake:
			beat = false
		case <-beats.C:
			beat = true
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// claims gives the term of each group that this node serves. It is never written to.
type claims map[uint64]uint64

func (c claims) beacon() []byte {
	frame := append(make([]byte, envelopeBytes), 1)
	for group, term := range c {
		frame = binary.AppendUvarint(binary.AppendUvarint(frame, group), term)
	}
	return frame
}

// setClaim tells every node that this one serves a group in a term or, with 0, does not.
func (n *Node) setClaim(group, term uint64) {
	n.peering.Lock()
	defer n.peering.Unlock()
	next := maps.Clone(*n.claims.Load())
	if next[group] = term; term == 0 {
		delete(next, group)
	}
	n.claims.Store(&next)
	for _, p := range *n.peers.Load() {
		poke(p.control.wake)
	}
	n.Notify()
}

var errFrame = fmt.Errorf("%w frame from another node", wire.ErrInvalid)

func (n *Node) hearBeacon(p *peer, body []byte) error {
	var heard claims
	if len(body) > 0 && body[0] == 1 {
		heard = claims{}
		for body = body[1:]; len(body) > 0; {
			group, i := binary.Uvarint(body)
			term, j := binary.Uvarint(body[max(i, 0):])
			if i <= 0 || j <= 0 {
				return errFrame
			}
			heard[group], body = term, body[i+j:]
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.heard = time.Now(); heard != nil {
		p.claims = heard
		n.Notify()
	}
	return nil
}

// readLink hands a peer's messages to their groups.
func (n *Node) readLink(p *peer, c *conn) error {
	n.spawn(func() {
		for sleep(n.ctx, pulse) == nil && c.send(nil) == nil {
			continue
		}
	})
	for {
		// A frame that has begun may be a large one.
		if c.in.Buffered() == 0 {
			c.allow(linkTimeout)
			if head, err := c.in.Peek(4); err != nil {
				return err
			} else if le.Uint32(head) > maxMessageBytes/16 {
				c.allow(ioTimeout)
			}
		} else {
			c.allow(ioTimeout)
		}
		frame, err := c.read(maxFrameBytes)
		if err == nil {
			err = n.deliver(p, frame)
		}
		if err != nil {
			return err
		}
	}
}

func (n *Node) deliver(p *peer, frame []byte) error {
	if len(frame) < envelopeBytes {
		return errFrame
	}
	e := envelope{group: le.Uint64(frame), stamp: time.Duration(le.Uint64(frame[8:])), message: new(pb.Message)}
	if e.group == beaconGroup {
		return n.hearBeacon(p, frame[envelopeBytes:])
	}
	if err := proto.Unmarshal(frame[envelopeBytes:], e.message); err != nil {
		return fmt.Errorf("%w: %w", errFrame, err)
	}
	if e.message.GetType() == pb.MsgSnap && e.group != metaGroup {
		return errFrame // a partition's snapshot comes with its data
	}
	if g := n.group(e.group); g != nil && g.seat == e.message.GetTo() {
		g.receive(e)
	}
	return nil
}

// Accept takes over a connection from another node, whose [Magic] has been read.
// It returns once that node has been admitted or refused.
func (n *Node) Accept(raw net.Conn) {
	c := newConn(raw)
	h, err := c.admit(n.options.Secret, n.checkHello)
	if err != nil {
		// The other side logs the reason once, and this would be logged at each try.
		n.logger.Debug("refused a node", "from", raw.RemoteAddr(), "error", err)
	}
	if err != nil || !n.spawn(func() { n.serve(c, &h) }) {
		_ = c.Close()
	}
}

func (n *Node) serve(c *conn, h *hello) {
	defer func() { _ = c.Close() }()
	defer c.closeWith(n.ctx)()
	if h.Purpose == forProbe {
		c.allow(handshakeTimeout)
		_ = sendJSON(c, n.probeReply()) // it will ask again
		return
	}
	p := n.peer(h.ID)
	defer c.closeWith(p.life)() // a node that is removed finds out when it dials again
	p.mu.Lock()
	p.name, p.addr = h.Name, h.Addr
	p.mu.Unlock()
	var err error
	switch h.Purpose {
	case forRaft:
		err = n.readLink(p, c)
	case forCalls:
		err = n.serveCalls(c)
	case forSnapshot:
		err = n.receiveSnapshot(c)
	}
	n.logger.Debug("connection from a node has ended", "peer", h.Name, "purpose", h.Purpose, "error", err)
}

func sleep(ctx context.Context, d time.Duration) error {
	t := time.NewTimer(d)
	defer t.Stop()
	select {
	case <-t.C:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
