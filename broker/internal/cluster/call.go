package cluster

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/reel/reel/broker/internal/catalog"
	"github.com/reel/reel/wire"
)

// maxIdleCalls is how many connections for calls are kept open to each peer.
const maxIdleCalls = 32

// call is work for a partition's leader. It has one of Request and Letters.
type call struct {
	Topic   string           `json:"topic"`
	Number  int              `json:"number"`
	Group   uint64           `json:"group"`
	Request *catalog.Request `json:"request,omitempty"`
	Letters *lettersRequest  `json:"letters,omitempty"`
}

type result struct {
	Fault   *wire.Fault   `json:"fault,omitempty"`
	Reply   catalog.Reply `json:"reply,omitzero"`
	Letters lettersReply  `json:"letters,omitzero"`
}

func (c *call) partition() catalog.Partition {
	return catalog.Partition{Topic: c.Topic, Number: c.Number, Home: catalog.Home{Group: c.Group}}
}

func (c *call) repeatable() bool { return c.Request == nil || c.Request.Repeatable() }

// Do runs a request on a partition's leader, and follows the lead if it moves.
func (n *Node) Do(ctx context.Context, p catalog.Partition, r *catalog.Request) (catalog.Reply, error) {
	res, err := n.call(ctx, &call{Topic: p.Topic, Number: p.Number, Group: p.Group, Request: r})
	return res.Reply, err
}

func (n *Node) call(ctx context.Context, c *call) (result, error) {
	for failures := 0; ; failures++ {
		leader, err := n.awaitLeader(ctx, c.partition())
		if err != nil {
			return result{}, err
		}
		var res result
		if leader.ID == n.self.ID {
			res, err = n.answer(ctx, c)
		} else {
			res, err = n.ask(ctx, n.peer(leader.ID), c)
		}
		moved := errors.Is(err, wire.ErrNotLeader) || errors.Is(err, wire.ErrUnavailable)
		switch unknown := errors.Is(err, wire.ErrUnknownOutcome); {
		case !moved || unknown && !c.repeatable():
			return res, err
		case time.Duration(failures)*tick > patience:
			return res, fmt.Errorf("%w: %w", wire.ErrUnavailable, err)
		}
		if err := sleep(ctx, tick); err != nil {
			return result{}, err
		}
	}
}

// answer runs a call on this node.
func (n *Node) answer(ctx context.Context, c *call) (res result, err error) {
	p, _ := n.metadata().latest(c.partition())
	reign, err := n.reignOver(ctx, p)
	switch {
	case err != nil:
	case c.Request != nil:
		res.Reply, err = c.Request.Run(ctx, p, reign.topic, reign.seekableAt)
	case c.Letters != nil:
		res.Letters, err = c.Letters.run(ctx, reign)
	default:
		err = fmt.Errorf("%w call from another node", wire.ErrUnsupported)
	}
	return res, err
}

// ask runs a call on another node, for as long as that node is heard and its links hold.
func (n *Node) ask(ctx context.Context, p *peer, c *call) (res result, err error) {
	// A connection that has been idle may be dead, and a call that is lost on it
	// looks like one that was carried out.
	var conn *conn
	lapses := p.lapses.Load()
	if c.repeatable() {
		conn = p.takeIdle()
	}
	if conn == nil {
		if conn, err = n.dial(ctx, p, forCalls); err != nil {
			return res, fmt.Errorf("%w: %v", wire.ErrUnavailable, err) //nolint:errorlint // a refusal is not the caller's
		}
	}
	watching, cancel := context.WithCancel(ctx)
	defer cancel()
	stop := conn.closeWith(watching)
	n.spawn(func() {
		defer context.AfterFunc(n.ctx, cancel)()
		for sleep(watching, silence) == nil && p.up() && p.lapses.Load() == lapses {
			continue
		}
		cancel()
	})
	if err = sendJSON(conn, c); err == nil {
		res, err = readJSON[result](conn, maxFrameBytes)
	}
	if !stop() || err != nil || !p.keepIdle(conn) {
		_ = conn.Close()
	}
	switch {
	case err != nil && ctx.Err() != nil:
		return res, fmt.Errorf("%w: %w", wire.ErrUnknownOutcome, ctx.Err())
	case err != nil:
		p.closeIdle()
		return res, fmt.Errorf("%w: the leader became %w: %w", wire.ErrUnknownOutcome, wire.ErrUnavailable, err)
	case res.Fault != nil:
		return res, res.Fault
	}
	return res, nil
}

// serveCalls answers a peer's calls, one at a time. One is cancelled if the
// connection ends.
func (n *Node) serveCalls(c *conn) error {
	ctx, cancel := context.WithCancel(n.ctx)
	defer cancel()
	for {
		next, err := readJSON[call](c, maxFrameBytes)
		if err != nil {
			return err
		}
		n.spawn(func() {
			res, err := n.answer(ctx, &next)
			res.Fault = wire.NewFault(err)
			c.sending.Lock()
			defer c.sending.Unlock()
			if sendJSON(c, res) != nil {
				_ = c.Close()
			}
		})
	}
}

func (p *peer) takeIdle() (c *conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if n := len(p.idle); n > 0 {
		c, p.idle = p.idle[n-1], p.idle[:n-1]
	}
	return c
}

func (p *peer) keepIdle(c *conn) (kept bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if kept = len(p.idle) < maxIdleCalls && p.life.Err() == nil; kept {
		p.idle = append(p.idle, c)
	}
	return kept
}

func (p *peer) closeIdle() {
	for c := p.takeIdle(); c != nil; c = p.takeIdle() {
		_ = c.Close()
	}
}
