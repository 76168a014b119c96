package raftstore

// A partition's commit log holds only batches, so each of Raft's entries is stored as
// one. An entry that the leader proposed is a batch already. Raft's own entries are
// wrapped in a batch of a kind below.

import (
	"slices"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/reel/reel/broker/internal/cluster/raftgroup"
	"github.com/reel/reel/internal/store/commitlog"
	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

// These kinds of batch cover no offsets, so those who read messages pass over them.
const (
	kindEmpty      wire.Kind = 16 + iota // an entry of Raft's with no data
	kindConfChange                       // the body is Raft's change of replicas
	// KindChange carries a state.Change to the topic's saved state.
	KindChange
	// KindRoll begins a segment, so that the one before can be trimmed.
	KindRoll
	// kindChangePart is a part of a change that is too large for one batch. The parts are
	// consecutive entries, and the last is a KindChange. It needs the feature self-healing.
	kindChangePart
)

// SplitChange returns the batches that carry a change to the saved state. That is one, unless
// the change is too large for a batch. They must be proposed together.
func SplitChange(c *state.Change) (batches []wire.Batch) {
	rest := c.Bytes()
	if len(rest) > wire.MaxBatchBytes-wire.HeaderBytes {
		for ; len(rest) > raftgroup.MaxMessageBytes; rest = rest[raftgroup.MaxMessageBytes:] {
			batches = append(batches, wire.NewBatch(kindChangePart, 0, rest[:raftgroup.MaxMessageBytes]))
		}
	}
	return append(batches, wire.NewBatch(KindChange, 0, rest))
}

func isChangePart(e *pb.Entry) bool {
	if raftgroup.IsConfChange(e) {
		return false
	}
	for b := range wire.Batches(e.Data) {
		return b.Kind() == kindChangePart
	}
	return false
}

// entryOf returns a copy of a stored batch as an entry.
func entryOf(b wire.Batch) *pb.Entry {
	stamp := b.Stamp()
	e := &pb.Entry{Term: &stamp.Term, Index: &stamp.Index}
	switch b.Kind() {
	case kindEmpty:
	case kindConfChange:
		e.Type, e.Data = pb.EntryConfChange.Enum(), slices.Clone(b.Bytes()[wire.HeaderBytes:])
	default:
		e.Data = slices.Clone(b.Bytes())
	}
	return e
}

// batchOf returns an entry as the batch that comes next in log.
func batchOf(e *pb.Entry, log *commitlog.Log) (wire.Batch, error) {
	kind := kindEmpty
	if raftgroup.IsConfChange(e) {
		kind = kindConfChange
	} else if len(e.Data) > 0 {
		return wire.ParseBatch(e.Data)
	}
	b := wire.NewBatch(kind, 0, e.Data)
	wire.Stamp{First: log.Written(), Time: log.Mark().Time}.Put(b.Bytes(), 0)
	return b, nil
}

func idOfStamp(s wire.Stamp) raftgroup.EntryID {
	return raftgroup.EntryID{Index: s.Index, Term: s.Term}
}
