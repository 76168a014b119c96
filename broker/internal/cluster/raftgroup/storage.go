package raftgroup

import (
	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"
)

// Storage is a replica's log and state machine. One goroutine appends and another
// applies, while Raft reads. Install and Apply never run at the same time.
type Storage interface {
	raft.Storage
	// SaveHardState returns once the state is durable.
	SaveHardState(HardState) error
	// Append adds entries, in place of any that have their indexes or later ones.
	// They are durable once Sync has returned.
	Append([]*pb.Entry) error
	Sync() error
	// Install durably replaces the log and the state machine with a snapshot.
	Install(*pb.Snapshot) error
	// Apply takes the state machine through committed entries, to a position.
	Apply([]*pb.Entry, Position) error
}

// EntryID names an entry of a Raft log.
type EntryID struct {
	Index uint64 `json:"index"`
	Term  uint64 `json:"term"`
}

// IDOf returns an entry's id.
func IDOf(e *pb.Entry) EntryID { return EntryID{e.GetIndex(), e.GetTerm()} }

// IsConfChange reports whether an entry changes the group's replicas.
func IsConfChange(e *pb.Entry) bool { return e.GetType() != pb.EntryNormal }

// Position is how far a state machine has got: the last entry that it applied, and
// the group's replicas as of that entry.
type Position struct {
	EntryID
	Voters   []uint64 `json:"voters,omitempty"`
	Learners []uint64 `json:"learners,omitempty"`
}

// Bootstrap returns the position at which each founder of a group starts. No log
// has this entry, so a replica that joins later has to begin with a snapshot.
func Bootstrap(founders []uint64) Position { return Position{EntryID: EntryID{1, 1}, Voters: founders} }

// PositionOf returns the position at which a snapshot was taken.
func PositionOf(s *pb.Snapshot) Position {
	m := s.GetMetadata()
	return Position{EntryID{m.GetIndex(), m.GetTerm()}, m.GetConfState().GetVoters(), m.GetConfState().GetLearners()}
}

// ConfState returns the replicas in Raft's form.
func (p Position) ConfState() *pb.ConfState {
	return pb.EnsureConfState(&pb.ConfState{Voters: p.Voters, Learners: p.Learners})
}

// Snapshot returns a snapshot at this position.
func (p Position) Snapshot(data []byte) *pb.Snapshot {
	return &pb.Snapshot{Data: data, Metadata: &pb.SnapshotMetadata{Index: &p.Index, Term: &p.Term, ConfState: p.ConfState()}}
}

// HardState is what a replica must remember beside its log. Commit may lag, since
// it is saved only when something else needs to be.
type HardState struct {
	Term   uint64 `json:"term"`
	Vote   uint64 `json:"vote"`
	Commit uint64 `json:"commit"`
}

// InitialState answers for a [raft.Storage] that has saved h and applied up to a
// position. What has been applied was committed, whatever h says.
func (h HardState) InitialState(applied Position) (*pb.HardState, *pb.ConfState, error) {
	term, commit := max(h.Term, applied.Term), max(h.Commit, applied.Index)
	return &pb.HardState{Term: &term, Vote: &h.Vote, Commit: &commit}, applied.ConfState(), nil
}
