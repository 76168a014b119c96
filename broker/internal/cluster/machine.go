package cluster

import (
	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"
)

// point names an entry of a Raft log.
type point struct {
	Index uint64 `json:"index"`
	Term  uint64 `json:"term"`
}

// position is how far a machine has got.
type position struct {
	point
	Voters   []uint64 `json:"voters,omitempty"`
	Learners []uint64 `json:"learners,omitempty"`
}

// founding is the position at which each founder of a group starts. No log has
// this entry, so a later member has to begin with a snapshot.
func founding(founders []uint64) position { return position{point: point{1, 1}, Voters: founders} }

func positionOf(s *pb.Snapshot) position {
	m := s.GetMetadata()
	return position{point{m.GetIndex(), m.GetTerm()}, m.GetConfState().GetVoters(), m.GetConfState().GetLearners()}
}

func (p position) conf() *pb.ConfState {
	return pb.EnsureConfState(&pb.ConfState{Voters: p.Voters, Learners: p.Learners})
}

func (p position) snapshot(data []byte) *pb.Snapshot {
	return &pb.Snapshot{Data: data, Metadata: &pb.SnapshotMetadata{Index: &p.Index, Term: &p.Term, ConfState: p.conf()}}
}

// ballot is Raft's hard state. Commit may lag.
type ballot struct {
	Term   uint64 `json:"term"`
	Vote   uint64 `json:"vote"`
	Commit uint64 `json:"commit"`
}

func (b ballot) initialState(applied position) (*pb.HardState, *pb.ConfState, error) {
	return &pb.HardState{Term: new(max(b.Term, applied.Term)), Vote: &b.Vote, Commit: new(max(b.Commit, applied.Index))}, applied.conf(), nil
}

// machine is a group's log and state on one node. One goroutine stores and
// another applies, while Raft reads; install and apply never overlap.
type machine interface {
	raft.Storage
	// saveBallot and install return once they are durable, and store after sync.
	saveBallot(ballot) error
	store([]*pb.Entry) error
	sync() error
	install(*pb.Snapshot) error
	// apply takes the machine through committed entries to a position.
	apply([]*pb.Entry, position) error
}
