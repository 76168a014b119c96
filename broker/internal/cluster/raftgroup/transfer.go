package raftgroup

import (
	"context"
	"slices"

	"go.etcd.io/raft/v3"
)

// Transferee returns the first of the candidates that could take over from this
// replica, which leads in a term. It returns 0 if none could.
func (g *Group) Transferee(term uint64, candidates []uint64) (transferee uint64) {
	g.do(func() {
		for _, id := range candidates {
			if g.leads(term) && id != g.Replica() && slices.Contains(g.applied.Voters, id) && g.caughtUp(id) {
				transferee = id
				return
			}
		}
	})
	return transferee
}

// TransferLeadership ends this replica's lead in a term, in favour of the transferee
// unless that is 0. The caller must have stopped serving.
//
// The transferee is elected at once, in spite of the lease, and the message that tells
// it to campaign may arrive late. So even if it does not take over in time, this
// replica must never serve in the term again, and steps down.
func (g *Group) TransferLeadership(ctx context.Context, term, transferee uint64) {
	if transferee != raft.None {
		ctx, cancel := context.WithTimeout(ctx, ElectionTimeout)
		defer cancel()
		g.do(func() {
			if g.leads(term) {
				g.raft.TransferLeader(transferee)
			}
		})
		_ = g.Await(ctx, func(s Status) bool { return s.Term != term && s.Leader != raft.None }) // the timeout is handled below
	}
	g.do(func() {
		if g.status.Term == term {
			g.stepDown()
		}
	})
}
