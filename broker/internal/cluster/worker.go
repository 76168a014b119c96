package cluster

import (
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/reel/reel/wire"
)

// queue is the work of one worker.
type queue struct {
	messages []*pb.Message
	running  bool
	since    time.Duration // when the worker took up what it has in hand
}

// stalled reports whether a worker is stuck. The caller holds mu.
func (g *group) stalled(q *queue) bool { return q.running && g.host.clock()-q.since > stallLimit }

var errStalled = fmt.Errorf("%w: its disk is full, or has stalled", wire.ErrUnavailable)

// health returns why the member takes no part, if it does not.
func (g *group) health() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.status.err == nil && g.stalled(&g.toStore) {
		return errStalled
	}
	return g.status.err
}

// respond tells those who wait for a piece of work that it is done, once.
func (g *group) respond(work *pb.Message) {
	for _, response := range work.Responses {
		g.route(response)
	}
	work.Responses = nil
}

func (g *group) enqueue(q *queue, m *pb.Message, work func([]*pb.Message) error) {
	if q.messages = append(q.messages, m); q.running {
		return
	}
	q.running, q.since = true, g.host.clock()
	g.workers.Go(func() {
		var done []*pb.Message
		for {
			var next []*pb.Message
			g.do(func() {
				for _, m := range done {
					g.respond(m)
				}
				g.pump()
				next, q.messages, q.running = q.messages, nil, len(q.messages) > 0
				q.since = g.host.clock()
			})
			if len(next) == 0 {
				return
			}
			if err := work(next); err != nil {
				g.fail(err)
				return
			}
			done = next
		}
	})
}

// storeAll makes a run of writes durable, with one sync of the log.
func (g *group) storeAll(writes []*pb.Message) error {
	commit, reconfigured := g.ballot.Commit, false
	for _, m := range writes {
		// A term is saved before any entry of that term.
		if m.Term != nil && (m.GetTerm() != g.ballot.Term || m.GetVote() != g.ballot.Vote) {
			g.ballot.Term, g.ballot.Vote = m.GetTerm(), m.GetVote()
			if err := g.machine.saveBallot(g.ballot); err != nil {
				return err
			}
		}
		if m.Snapshot != nil {
			if err := g.install(m.Snapshot); err != nil {
				return err
			}
		}
		if len(m.Entries) > 0 {
			if err := g.machine.store(m.Entries); err != nil {
				return err
			}
		}
		commit = max(commit, m.GetCommit())
		reconfigured = reconfigured || slices.ContainsFunc(m.Entries, isConfChange)
	}
	if err := g.machine.sync(); err != nil {
		return err
	}
	if g.ballot.Commit = commit; !reconfigured {
		return nil
	}
	// A member that holds a change of membership must remember that the one before
	// it was committed. Otherwise, after a crash, it could campaign two changes
	// behind, with a quorum that shares no member with the current one.
	return g.machine.saveBallot(g.ballot)
}

func isConfChange(e *pb.Entry) bool { return e.GetType() != pb.EntryNormal }

func (g *group) install(s *pb.Snapshot) error {
	g.applying.Lock()
	defer g.applying.Unlock()
	if err := g.machine.install(s); err != nil {
		return err
	}
	g.do(func() {
		g.applied = positionOf(s)
		g.wake()
	})
	return nil
}

func (g *group) applyAll(commits []*pb.Message) error {
	g.applying.Lock()
	defer g.applying.Unlock()
	var entries []*pb.Entry
	for _, m := range commits {
		entries = append(entries, m.Entries...)
	}
	var from, to position
	err := g.run(func() error {
		// A snapshot that Raft has accepted stands for these, membership included.
		entries = slices.DeleteFunc(entries, func(e *pb.Entry) bool { return e.GetIndex() <= g.restored })
		from, to = g.applied, g.applied
		for _, e := range entries {
			if to.point = (point{e.GetIndex(), e.GetTerm()}); isConfChange(e) {
				var change pb.ConfChange
				if err := proto.Unmarshal(e.Data, &change); err != nil {
					return err
				}
				conf := g.raft.ApplyConfChange(&change)
				to.Voters, to.Learners, g.changing = conf.Voters, conf.Learners, true
			}
		}
		// Raft hears before the machine, which may trim these entries as it applies them:
		// to campaign, Raft reads all that it takes to be unapplied, and panics if it cannot.
		for _, m := range commits {
			g.respond(m)
		}
		return nil
	})
	if err != nil || len(entries) == 0 {
		return err
	}
	if err := g.machine.apply(entries, to); err != nil {
		return err
	}
	g.do(func() {
		g.applied, g.changing = to, false
		g.wake()
		if s := g.status; !s.leading && s.leader == g.seat && s.term == to.Term {
			s.leading, s.first = true, from.Index == 1 && entries[0].GetTerm() == s.term
			g.setStatus(s)
		}
	})
	return nil
}
