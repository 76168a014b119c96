package cluster

import (
	"context"
	"slices"
	"time"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"
	"go.etcd.io/raft/v3/tracker"
)

// maxLag is how many committed entries a member may lack and count as caught up.
const maxLag = 256

// hasExactly reports whether the seats are the group's voters, and it has no learner.
func (p position) hasExactly(seats []uint64) bool {
	return len(p.Learners) == 0 && len(p.Voters) == len(seats) &&
		!slices.ContainsFunc(seats, func(seat uint64) bool { return !slices.Contains(p.Voters, seat) })
}

// fit reports whether a member answers its leader and is caught up. The caller
// holds mu, and leads.
func (g *group) fit(seat uint64) (fit bool) {
	g.raft.WithProgress(func(id uint64, _ raft.ProgressType, p tracker.Progress) {
		if id == seat {
			fit = p.State == tracker.StateReplicate && p.Match+maxLag >= g.applied.Index
		}
	})
	return seat == g.seat || fit && g.answers(seat, readLease)
}

func (g *group) answers(seat uint64, window time.Duration) bool {
	stamp, ok := g.answered[seat]
	return seat == g.seat || ok && stamp > g.host.clock()-window
}

// heir returns the first of the seats that could take over from this member, which
// leads in a term, or else none.
func (g *group) heir(term uint64, seats []uint64) (heir uint64) {
	g.do(func() {
		for _, seat := range seats {
			if g.leads(term) && seat != g.seat && slices.Contains(g.applied.Voters, seat) && g.fit(seat) {
				heir = seat
				return
			}
		}
	})
	return heir
}

// steer proposes the next step towards having the wanted seats as voters, if one
// can be taken now. It reports whether all that is left is for this member to
// hand over the lead, so that it can be removed.
//
// A newcomer is a learner until it has caught up, and nobody leaves before all
// have arrived, so a move never lowers the number of copies on the way.
func (g *group) steer(term uint64, want []uint64) (mustLeave bool) {
	g.do(func() {
		if !g.leads(term) || g.changing {
			return
		}
		kind, seat := g.nextStep(want)
		if mustLeave = seat == g.seat; seat != raft.None && !mustLeave {
			// Raft drops a change while another is pending, and the caller comes back.
			_ = g.raft.ProposeConfChange(&pb.ConfChange{Type: &kind, NodeId: &seat})
		}
	})
	return mustLeave
}

func (g *group) nextStep(want []uint64) (pb.ConfChangeType, uint64) {
	voters, learners := g.applied.Voters, g.applied.Learners
	for _, seat := range learners {
		if !slices.Contains(want, seat) {
			return pb.ConfChangeRemoveNode, seat
		} else if g.fit(seat) {
			return pb.ConfChangeAddNode, seat
		}
	}
	for _, seat := range want {
		if !slices.Contains(voters, seat) && !slices.Contains(learners, seat) {
			return pb.ConfChangeAddLearnerNode, seat
		}
	}
	fit := 0
	for _, seat := range want {
		if slices.Contains(voters, seat) && g.fit(seat) {
			fit++
		}
	}
	if fit <= len(want)/2 {
		return 0, raft.None // those that stay would have no quorum
	}
	// One that does not answer goes first, and may go while others are arriving,
	// since it is no copy to count on. This member goes last.
	leaving := raft.None
	for _, seat := range voters {
		switch {
		case slices.Contains(want, seat):
		case !g.answers(seat, renewWindow):
			return pb.ConfChangeRemoveNode, seat
		case len(learners) == 0 && (leaving == raft.None || leaving == g.seat):
			leaving = seat
		}
	}
	return pb.ConfChangeRemoveNode, leaving
}

// abdicate ends this member's lead in a term, in favour of heir if there is one.
//
// The heir is elected at once, in spite of readLease, and word to it may be late.
// So even if it does not take over, this member must never serve in the term again.
func (g *group) abdicate(ctx context.Context, term, heir uint64) {
	if heir != raft.None {
		ctx, cancel := context.WithTimeout(ctx, electionTicks*tick)
		defer cancel()
		g.do(func() {
			if g.leads(term) {
				g.raft.TransferLeader(heir)
			}
		})
		_ = g.await(ctx, func() bool { return g.status.term != term && g.status.leader != raft.None })
	}
	g.do(func() {
		if g.status.term == term {
			g.stepDown()
		}
	})
}
