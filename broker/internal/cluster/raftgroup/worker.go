package raftgroup

// Raft runs under the group's lock, on goroutines that all groups share, so it must
// not wait for a write. It addresses its writes to two local "threads" instead, as
// messages that carry the answers to send once the work is done. This file has the
// workers that stand for those threads.

import (
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/reel/reel/wire"
)

// stallLimit is how long a worker may take over one piece of work. After that a
// leader steps down, and a follower stops answering heartbeats. Heartbeats do not wait
// for the disk, so otherwise a group that can commit nothing would keep its leader,
// and writes would wait for ever.
const stallLimit = 100 * TickInterval

// workQueue is the work of one worker. Group.mu guards it.
type workQueue struct {
	messages []*pb.Message
	running  bool
	since    time.Duration // when the worker took up what it has in hand
}

func (q *workQueue) stalled(now time.Duration) bool { return q.running && now-q.since > stallLimit }

var errStalled = fmt.Errorf("%w: its disk is full, or has stalled", wire.ErrUnavailable)

// Health returns why the replica takes no part in its group, if it does not.
func (g *Group) Health() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.status.Err == nil && g.appends.stalled(g.now()) {
		return errStalled
	}
	return g.status.Err
}

// respond sends the answers that wait for a piece of work, once. The caller holds mu.
func (g *Group) respond(work *pb.Message) {
	for _, response := range work.Responses {
		g.route(response)
	}
	work.Responses = nil
}

// enqueue adds to a worker's queue, and starts the worker if it is not running. The
// worker takes all that is queued at once. The caller holds mu.
func (g *Group) enqueue(q *workQueue, m *pb.Message, work func([]*pb.Message) error) {
	q.messages = append(q.messages, m)
	if q.running {
		return
	}
	q.running, q.since = true, g.now()
	g.workers.Go(func() {
		var done []*pb.Message
		for {
			var next []*pb.Message
			g.do(func() {
				for _, m := range done {
					g.respond(m)
				}
				g.handleReady()
				next, q.messages = q.messages, nil
				q.running, q.since = len(next) > 0, g.now()
			})
			if len(next) == 0 {
				return
			}
			if err := work(next); err != nil {
				g.Fail(err)
				return
			}
			done = next
		}
	})
}

// appendAll makes a run of writes durable, with one sync of the log.
func (g *Group) appendAll(writes []*pb.Message) error {
	storage, hard := g.config.Storage, &g.hardState
	commit, reconfigured := hard.Commit, false
	for _, m := range writes {
		// A term is saved before any entry of that term.
		if m.Term != nil && (m.GetTerm() != hard.Term || m.GetVote() != hard.Vote) {
			hard.Term, hard.Vote = m.GetTerm(), m.GetVote()
			if err := storage.SaveHardState(*hard); err != nil {
				return err
			}
		}
		if m.Snapshot != nil {
			if err := g.install(m.Snapshot); err != nil {
				return err
			}
		}
		if len(m.Entries) > 0 {
			if err := storage.Append(m.Entries); err != nil {
				return err
			}
		}
		commit = max(commit, m.GetCommit())
		reconfigured = reconfigured || slices.ContainsFunc(m.Entries, IsConfChange)
	}
	if err := storage.Sync(); err != nil {
		return err
	}
	hard.Commit = commit
	if !reconfigured {
		return nil
	}
	// A replica that holds a change of membership must remember that the one before it
	// was committed. Otherwise, after a crash, it could campaign two changes behind,
	// with a quorum that shares no replica with the current one.
	return storage.SaveHardState(*hard)
}

func (g *Group) install(s *pb.Snapshot) error {
	g.applying.Lock()
	defer g.applying.Unlock()
	if err := g.config.Storage.Install(s); err != nil {
		return err
	}
	g.do(func() {
		g.applied = PositionOf(s)
		g.wakeWaiters()
	})
	return nil
}

// applyAll applies a run of committed entries: first to Raft, then to the Storage.
func (g *Group) applyAll(commits []*pb.Message) error {
	g.applying.Lock()
	defer g.applying.Unlock()
	var entries []*pb.Entry
	for _, m := range commits {
		entries = append(entries, m.Entries...)
	}
	var from, to Position
	err := g.run(func() error {
		// A snapshot that Raft has accepted stands for these, membership included.
		entries = slices.DeleteFunc(entries, func(e *pb.Entry) bool { return e.GetIndex() <= g.restored })
		from, to = g.applied, g.applied
		for _, e := range entries {
			to.EntryID = IDOf(e)
			if !IsConfChange(e) {
				continue
			}
			var change pb.ConfChange
			if err := proto.Unmarshal(e.Data, &change); err != nil {
				return err
			}
			conf := g.raft.ApplyConfChange(&change)
			to.Voters, to.Learners, g.confPending = conf.Voters, conf.Learners, true
		}
		// Raft is answered before the Storage applies the entries, since that may trim
		// them. To campaign, Raft reads all that it takes to be unapplied, and panics if
		// it cannot.
		for _, m := range commits {
			g.respond(m)
		}
		return nil
	})
	if err != nil || len(entries) == 0 {
		return err
	}
	if err := g.config.Storage.Apply(entries, to); err != nil {
		return err
	}
	g.do(func() {
		g.applied, g.confPending = to, false
		g.wakeWaiters()
		if s := g.status; !s.Leading && s.Leader == g.Replica() && s.Term == to.Term {
			s.Leading, s.FirstLeader = true, from.Index == 1 && entries[0].GetTerm() == s.Term
			g.setStatus(s)
		}
	})
	return nil
}
