package cluster

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/reel/reel/broker/internal/catalog"
	"github.com/reel/reel/engine"
	storereplica "github.com/reel/reel/internal/store/replica"
	"github.com/reel/reel/wire"
)

// steadyFor is how long a partition's preferred leader must have been fit before
// it gets the lead back, so that a node that keeps failing is left alone.
const steadyFor = 3 * electionTicks * tick

// reign is a partition as its leader serves it, for one term.
type reign struct {
	term       uint64
	topic      *engine.Topic
	served     storereplica.Served[*engine.Topic]
	seekableAt time.Time
}

// lead serves the partition until ctx ends with the term, or until the lead
// should go to another member.
func (r *replica) lead(ctx context.Context, s status) {
	heir, err := r.serve(ctx, s)
	if ctx.Err() != nil {
		return
	}
	if err != nil {
		// Another replica may do better. If there is none, this one tries again.
		r.logger.Error("cannot serve a partition", "error", err)
		_ = sleep(ctx, silence)
		heir = r.group.heir(s.term, wantedSeats(r.partition.Load().Home))
	}
	r.group.abdicate(r.ctx, s.term, heir)
}

func (r *replica) serve(ctx context.Context, s status) (heir uint64, err error) {
	n, p := r.node, r.partition.Load()
	var seekableAt time.Time
	if !s.first {
		seekableAt = n.afterLeases()
	}
	refusal := &wire.NotLeaderError{Topic: p.Topic, Partition: p.Number}
	r.files.RLock()
	id, j := r.id, newJournal(r.group, s.term, r.log, refusal)
	r.files.RUnlock()
	r.journal.Store(j)
	defer close(j.gone)
	defer context.AfterFunc(ctx, j.end)()
	// Had the lead been lost already, the group could have missed the journal.
	if now, _ := r.group.current(); !now.leading || now.term != s.term {
		return 0, errNotLeading
	}

	served, err := n.host.Serve(storereplica.Partition{
		Name: catalog.PartitionName(p.Topic, p.Number), ID: id, Log: j.log, Journal: j, DeadLetters: n.openDeadLetters,
	})
	if err != nil {
		return 0, err
	}
	var announcer sync.WaitGroup
	announcer.Go(func() { j.announce(served.Committed) })
	defer announcer.Wait()
	defer j.end()

	r.reign.Store(&reign{s.term, served.Topic(), served, seekableAt})
	n.setClaim(r.record.Group, s.term)
	r.logger.Debug("leading", "term", s.term)

	tending, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(served.Life(), cancel)()
	heir = r.tend(tending, s.term)

	r.reign.Store(nil)
	n.setClaim(r.record.Group, 0)
	// If the lead is being handed over, this commits the last acks.
	if err := served.Close(refusal, heir != 0); heir == 0 {
		return 0, err
	}
	return heir, nil
}

// afterLeases returns when no client can still hold a lease from a leader that has
// been succeeded by now.
func (n *Node) afterLeases() time.Time {
	lease := n.options.Lease
	for _, m := range n.metadata().Roster.Members {
		lease = max(lease, m.Lease)
	}
	return time.Now().Add(renewWindow + lease)
}

// tend makes the group agree with the map. It returns the member that should take
// over, or 0 when ctx has ended.
func (r *replica) tend(ctx context.Context, term uint64) (heir uint64) {
	g := r.group
	for unfit := time.Now(); ctx.Err() == nil; {
		p := r.partition.Load()
		want := wantedSeats(p.Home)
		_, at := g.current()
		retry := time.After(tick)
		switch {
		case r.node.draining.Load():
			heir = g.heir(term, slices.Concat(want, at.Voters))
		case len(p.MovingTo) > 0 || !at.hasExactly(want):
			heir = r.carryOn(ctx, term)
			unfit = time.Time{} // whoever asked for the move expects its first node to lead
		case want[0] == g.seat:
			retry = nil
		case g.heir(term, want[:1]) == 0:
			unfit = time.Now()
		case time.Since(unfit) >= steadyFor:
			heir = want[0]
		}
		if heir != 0 {
			return heir
		}
		select {
		case <-r.wake:
		case <-retry:
		case <-ctx.Done():
		}
	}
	return 0
}

// carryOn takes the next step of a move, and returns an heir if that step is for
// this member to leave. Whatever fails is tried again.
func (r *replica) carryOn(ctx context.Context, term uint64) (heir uint64) {
	n, g := r.node, r.group
	// An old map could undo what an earlier leader did by a newer one.
	if n.Refresh(ctx) != nil {
		return 0
	}
	p, exists := n.metadata().latest(*r.partition.Load())
	if !exists {
		return 0
	}
	want := wantedSeats(p.Home)
	if _, at := g.current(); !at.hasExactly(want) {
		if g.steer(term, want) {
			return g.heir(term, want)
		}
		return 0
	}
	_, _ = n.edit(ctx, func(m *metadata, e *edit) error {
		p, exists := m.latest(p)
		if !exists || len(p.MovingTo) == 0 {
			return nil
		}
		// The nodes that lose their seats will delete their copies, so the membership
		// that allows it must be the group's latest.
		if err := g.barrier(ctx, term); err != nil {
			return err
		}
		if _, at := g.current(); at.hasExactly(wantedSeats(p.Home)) {
			p.Home = arrive(p.Home)
			e.setHome(m, p)
		}
		return nil
	})
	return 0
}
