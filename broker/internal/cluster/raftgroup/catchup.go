package raftgroup

// A rolling restart must not stop one node while the last is still behind, so a replica
// has to know whether it is. Heartbeats do not tell it: the commit index in one is never
// past what the follower has. So a replica that has just started, or has been without a
// leader, asks for the leader's commit index, and is behind until it has applied that.
// From then on it goes by the commit index that comes with entries.

import (
	"crypto/rand"
	"slices"
	"time"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"
)

// lagLimit is how long a replica may lack a committed entry, or a leader, before it
// counts as behind. An ordinary election is shorter.
const lagLimit = 4 * ElectionTimeout

// Readiness says whether a replica could stand in for another.
type Readiness int

// A replica goes through these in order when it joins its group.
const (
	// NoVote is a learner, or a replica that the group has yet to add or has removed.
	NoVote Readiness = iota
	// NoLeader is a voter that cannot tell whether it is behind.
	NoLeader
	// Behind is a voter that lacks committed entries.
	Behind
	// Ready is a voter that has caught up.
	Ready
)

// catchUp tracks whether a replica is behind. Group.mu guards it.
type catchUp struct {
	done    bool
	request string // the id of the question to the leader
	target  uint64 // the leader's answer; 0 until it has come

	hadLeader    time.Duration // when the replica last had one
	leaderCommit uint64        // the highest commit index that has come with entries
	// checkpoint is what leaderCommit was at checkedAt.
	checkpoint uint64
	checkedAt  time.Duration
}

// tickCatchUp updates g.catchUp. The caller holds mu.
func (g *Group) tickCatchUp() {
	c, now := &g.catchUp, g.now()
	if g.status.Leader != raft.None {
		c.hadLeader = now
	}
	lagging := false
	if now-c.checkedAt >= lagLimit {
		lagging = g.applied.Index < c.checkpoint
		c.checkpoint, c.checkedAt = c.leaderCommit, now
	}
	switch {
	case lagging || now-c.hadLeader > lagLimit:
		c.done, c.request, c.target = false, "", 0
	case c.done || g.status.Leader == raft.None:
	case g.status.Leading || c.target != 0 && g.applied.Index >= c.target:
		c.done = true
	case c.target == 0:
		if c.request == "" {
			c.request = rand.Text()
		}
		g.raft.ReadIndex([]byte(c.request)) // the question or its answer can be lost, so each tick asks again
	}
}

// observe notes the leader's commit index in a message that has arrived.
func (c *catchUp) observe(m *pb.Message) {
	if m.GetType() == pb.MsgApp {
		c.leaderCommit = max(c.leaderCommit, m.GetCommit())
	}
}

// Readiness says whether this replica is a voter that has caught up.
func (g *Group) Readiness() Readiness {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case !slices.Contains(g.applied.Voters, g.Replica()):
		return NoVote
	case g.catchUp.done || g.status.Leading:
		return Ready
	case g.status.Leader == raft.None:
		return NoLeader
	default:
		return Behind
	}
}
