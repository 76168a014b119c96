package cluster

import (
	"context"
	crand "crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/reel/reel/broker/internal/catalog"
	"github.com/reel/reel/wire"
)

const (
	// patience is how long a request waits for a leader: enough for an election
	// that takes two rounds.
	patience = 4 * electionTicks * tick
	// retryAfter is when a question or a proposal is taken to have been lost.
	retryAfter = 5 * tick
)

// Refresh implements [catalog.Directory]. With no quorum it gives
// [wire.ErrUnavailable], at once if there has been none for a while.
func (n *Node) Refresh(ctx context.Context) error {
	for began := n.clock(); ; {
		if since := time.Duration(n.leaderless.Load()); n.clock()-began > 2*patience || since >= 0 && n.clock()-since > patience {
			return n.errNoQuorum()
		}
		err := n.catchUp(ctx)
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case n.ctx.Err() != nil:
			return fmt.Errorf("%w: node %q is %w", wire.ErrUnavailable, n.options.Name, wire.ErrClosed)
		case err == nil:
			return nil
		case !errors.Is(err, context.DeadlineExceeded):
			return fmt.Errorf("%w: metadata on node %q: %w", wire.ErrUnavailable, n.options.Name, err)
		}
	}
}

func (n *Node) catchUp(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, retryAfter)
	defer cancel()
	select {
	case <-n.ready:
		return n.meta.catchUp(ctx, crand.Text())
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (n *Node) errNoQuorum() error {
	if err := n.trouble.Load(); !n.joined() && err != nil && *err != nil {
		return fmt.Errorf("%w: %v", wire.ErrUnavailable, *err) //nolint:errorlint // the cause is not the caller's to act on
	}
	for _, p := range *n.peers.Load() {
		p.mu.Lock()
		refusal := p.refusal
		p.mu.Unlock()
		if refusal != "" {
			return fmt.Errorf("%w: node %q has no quorum, and is refused by %s", wire.ErrUnavailable, n.options.Name, refusal)
		}
	}
	return fmt.Errorf("%w: node %q cannot reach a quorum of the cluster", wire.ErrUnavailable, n.options.Name)
}

// edit changes the metadata as f says, and returns a version that has the change.
// If another edit comes between, f runs again.
func (n *Node) edit(ctx context.Context, f func(*metadata, *edit) error) (*metadata, error) {
	select {
	case n.editing <- struct{}{}:
		defer func() { <-n.editing }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	for {
		if err := n.Refresh(ctx); err != nil {
			return nil, err
		}
		m := n.metadata()
		e := &edit{Base: m.Revision, Nonce: rand.Uint64(), Topics: map[string]*catalog.Entry{}}
		if err := f(m, e); err != nil || e.empty() {
			return m, err
		}
		m, err := n.propose(ctx, e)
		switch {
		case err != nil:
			return nil, fmt.Errorf("%w: %w", wire.ErrUnknownOutcome, err)
		case slices.Contains(m.Recent, e.Nonce):
			return m, nil
		case m.Revision-e.Base > recentEdits:
			return nil, fmt.Errorf("%w: node %q fell too far behind to tell", wire.ErrUnknownOutcome, n.self.Name)
		}
	}
}

// propose offers an edit until it, or some other, has been applied to its base.
func (n *Node) propose(ctx context.Context, e *edit) (*metadata, error) {
	data, err := json.Marshal(e)
	for err == nil {
		n.meta.do(func() { _ = n.meta.raft.Propose(data) }) // if it is dropped, the wait runs out
		brief, cancel := context.WithTimeout(ctx, retryAfter)
		err = n.meta.await(brief, func() bool { return n.metadata().Revision > e.Base })
		if cancel(); err == nil {
			return n.metadata(), nil
		}
		err = n.Refresh(ctx)
	}
	return nil, err
}

// sendMetadata sends a message of the metadata group, whose snapshots are small
// enough to go as messages.
func (n *Node) sendMetadata(e envelope) {
	n.send(e)
	if e.message.GetType() == pb.MsgSnap {
		// Raft waits for a report. If the snapshot was lost, it finds out and sends another.
		n.spawn(func() {
			if sleep(n.ctx, retryAfter) == nil {
				n.meta.do(func() { n.meta.raft.ReportSnapshot(e.message.GetTo(), raft.SnapshotFinish) })
			}
		})
	}
}

// keepRegistered keeps this node's entry in the roster true, and gives the
// cluster the topics that the node had before it joined.
func (n *Node) keepRegistered() {
	for adopted := false; ; {
		edited := n.edited.Changed()
		var e edit
		err := n.register(n.metadata(), &e)
		if err != nil || !e.empty() {
			_, err = n.edit(n.ctx, n.register)
		}
		if err == nil && !adopted {
			err = n.adoptTopics(n.ctx)
			adopted = err == nil
		}
		var retry <-chan time.Time
		if n.setTrouble(err); err != nil {
			retry = time.After(retryAfter)
		}
		select {
		case <-edited:
		case <-retry:
		case <-n.ctx.Done():
			return
		}
	}
}

// leadMetadata makes the metadata group's members follow the roster, and strikes
// from the roster those that have left.
func (n *Node) leadMetadata(ctx context.Context, s status) {
	for {
		edited := n.edited.Changed()
		m := n.metadata()
		_, at := n.meta.current()
		want := m.voters()
		var retry <-chan time.Time
		switch exact := at.hasExactly(want); {
		case n.draining.Load() || !exact && n.meta.steer(s.term, want):
			if heir := n.meta.heir(s.term, want); heir != 0 {
				n.meta.abdicate(ctx, s.term, heir)
				return
			}
			fallthrough
		case !exact:
			retry = time.After(tick)
		case len(want) < len(m.Roster.Members):
			// A failure means that this node has lost the lead, and the next one will try.
			_, _ = n.edit(ctx, func(m *metadata, e *edit) error {
				if _, at := n.meta.current(); at.hasExactly(m.voters()) {
					e.Roster = m.Roster.clone()
					e.Roster.Members = slices.DeleteFunc(e.Roster.Members, func(m member) bool { return !slices.Contains(at.Voters, m.ID) })
				}
				return nil
			})
			retry = time.After(tick)
		}
		select {
		case <-edited:
		case <-retry:
		case <-ctx.Done():
			return
		}
	}
}
