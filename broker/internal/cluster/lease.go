package cluster

import (
	"time"

	pb "go.etcd.io/raft/v3/raftpb"
)

// confirmed reports whether this member leads in a term, and a quorum has
// answered a heartbeat that it sent within the window. It goes by the time of
// sending, since a process that was paused reads old answers when it wakes.
func (g *group) confirmed(term uint64, window time.Duration) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	since, votes := g.host.clock()-window, 0
	for _, seat := range g.applied.Voters {
		// The commit of the term's first entry was a quorum's answer too.
		if seat == g.seat || max(g.answered[seat], g.elected) > since {
			votes++
		}
	}
	return g.leads(term) && votes > len(g.applied.Voters)/2
}

// heeds notes what a message means for the leader's lease, and reports whether
// Raft may see it. The caller holds mu.
//
// Raft too ignores rivals for a while after it has heard from a leader. But it
// forgets that in a restart, and it counts ticks, which come in a bunch after
// their goroutine has been held up.
func (g *group) heeds(e envelope) bool {
	m, now := e.message, g.host.clock()
	switch m.GetType() {
	case pb.MsgHeartbeatResp:
		// Only in a term that this process leads is the stamp from its own clock.
		if m.GetTerm() == g.status.term && g.status.leader == g.seat {
			g.answered[m.GetFrom()] = max(g.answered[m.GetFrom()], e.stamp)
		}
	case pb.MsgHeartbeat, pb.MsgApp, pb.MsgSnap:
		if m.GetTerm() >= g.status.term {
			g.loyalUntil = now + readLease
		}
	case pb.MsgVote, pb.MsgPreVote, pb.MsgPreVoteResp:
		// Only an heir's request has a context, and its leader has stopped serving.
		return now >= g.loyalUntil || len(m.Context) > 0
	}
	return true
}
