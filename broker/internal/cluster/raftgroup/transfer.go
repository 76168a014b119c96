package raftgroup

import (
	"context"
	"slices"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"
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
	g.TransferWithNote(ctx, term, transferee, nil)
}

// TransferWithNote is TransferLeadership with a note, which the transferee gets from
// [Group.TransferNote] if it wins the next term.
func (g *Group) TransferWithNote(ctx context.Context, term, transferee uint64, note []byte) {
	if transferee != raft.None {
		ctx, cancel := context.WithTimeout(ctx, ElectionTimeout)
		defer cancel()
		g.do(func() {
			if g.leads(term) {
				g.notes.sent = transferNote{term, note}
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

// TransferNote returns the note that the leader of the term just before this one left
// for this replica, or nil. An older note does not count, since another replica may
// have led in between.
func (g *Group) TransferNote(term uint64) []byte {
	g.mu.Lock()
	defer g.mu.Unlock()
	if note := g.notes.received; note.term+1 == term {
		return note.data
	}
	return nil
}

// transferNotes has the last note that a replica sent, and the last that it received.
// A note travels as the context of the message that tells the transferee to campaign,
// which Raft does not use. Group.mu guards them.
type transferNotes struct{ sent, received transferNote }

type transferNote struct {
	term uint64 // in which its sender led
	data []byte
}

func (n *transferNotes) attach(timeoutNow *pb.Message) {
	if timeoutNow.GetTerm() == n.sent.term {
		timeoutNow.Context = n.sent.data
	}
}

func (n *transferNotes) observe(m *pb.Message) {
	if m.GetType() == pb.MsgTimeoutNow && m.GetTerm() > n.received.term {
		n.received = transferNote{m.GetTerm(), m.Context}
	}
}
