package raftstore

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/reel/reel/broker/internal/cluster/raftgroup"
	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

// The rows of a MetaLog.
const (
	metaRows         = "meta/"
	metaHardStateRow = metaRows + "ballot"
	metaAppliedRow   = metaRows + "applied"
	metaSnapshotRow  = metaRows + "snapshot"
	metaEntryRows    = metaRows + "log/"
)

// snapshotEvery is how many entries a MetaLog grows by before a snapshot replaces them.
const snapshotEvery = 128

func metaEntryRow(index uint64) string { return fmt.Sprintf("%s%016x", metaEntryRows, index) }

// MetaLog is a [raftgroup.Storage] for a small state machine, whose state is an S and
// whose snapshots are that S as JSON. All of it is in memory, and its log is saved as
// rows beside the engine's state.
type MetaLog[S any] struct {
	*raft.MemoryStorage
	db       *state.DB
	next     func(*S, []byte) (*S, error)
	onChange func()
	state    atomic.Pointer[S]

	hardState     raftgroup.HardState // as it was when the MetaLog was opened
	applied       raftgroup.Position  // only Apply and Install use this and the next
	snapshotIndex uint64
	unsynced      state.NodeChange // the append worker's
}

// BootstrapMetaLog adds to c the MetaLog with which a founder starts.
func BootstrapMetaLog[S any](c *state.NodeChange, founders []uint64, first *S) error {
	data, err := json.Marshal(first)
	if err != nil {
		return err
	}
	return putSnapshot(c, raftgroup.Bootstrap(founders).Snapshot(data))
}

// putSnapshot adds to c a snapshot, and the removal of the entries that it stands for.
func putSnapshot(c *state.NodeChange, s *pb.Snapshot) error {
	data, err := proto.Marshal(s)
	if err != nil {
		return err
	}
	at := raftgroup.PositionOf(s)
	c.Set(metaSnapshotRow, data)
	c.DeleteRange(metaEntryRows, metaEntryRow(at.Index+1))
	return PutRow(c, metaAppliedRow, at)
}

// OpenMetaLog opens a node's MetaLog, which is empty unless it was bootstrapped. next
// returns the state that follows from an entry, and must not change the one that it is
// given. onChange is called after the state has changed.
func OpenMetaLog[S any](db *state.DB, next func(*S, []byte) (*S, error), onChange func()) (*MetaLog[S], error) {
	l := &MetaLog[S]{MemoryStorage: raft.NewMemoryStorage(), db: db, next: next, onChange: onChange}
	l.state.Store(new(S))
	rows, err := db.NodeRows(metaRows)
	if err != nil {
		return nil, err
	}
	if l.hardState, err = decodeRow[raftgroup.HardState](rows, metaHardStateRow); err != nil {
		return nil, err
	}
	if l.applied, err = decodeRow[raftgroup.Position](rows, metaAppliedRow); err != nil {
		return nil, err
	}
	if err := l.load(rows); err != nil {
		return nil, fmt.Errorf("%w: cluster metadata: %w", wire.ErrCorrupt, err)
	}
	return l, nil
}

// State returns the latest state, which must not be changed.
func (l *MetaLog[S]) State() *S { return l.state.Load() }

// Applied returns the position of the state. It must not be called once Raft has started.
func (l *MetaLog[S]) Applied() raftgroup.Position { return l.applied }

func (l *MetaLog[S]) load(rows map[string][]byte) error {
	if data, ok := rows[metaSnapshotRow]; ok {
		snapshot := new(pb.Snapshot)
		if err := proto.Unmarshal(data, snapshot); err != nil {
			return err
		}
		if err := l.restore(snapshot); err != nil {
			return err
		}
	}
	var entries []*pb.Entry
	for _, row := range slices.Sorted(maps.Keys(rows)) {
		if !strings.HasPrefix(row, metaEntryRows) {
			continue
		}
		e := new(pb.Entry)
		if err := proto.Unmarshal(rows[row], e); err != nil {
			return err
		} else if want := l.snapshotIndex + 1 + uint64(len(entries)); e.GetIndex() != want {
			return fmt.Errorf("entry %d is missing", want)
		}
		entries = append(entries, e)
	}
	if l.applied.Index < l.snapshotIndex || l.applied.Index > l.snapshotIndex+uint64(len(entries)) {
		return fmt.Errorf("entry %d was applied, and is not in the log", l.applied.Index)
	}
	s, err := l.stateAfter(entries[:l.applied.Index-l.snapshotIndex])
	if err != nil {
		return err
	}
	l.state.Store(s)
	return l.MemoryStorage.Append(entries)
}

func (l *MetaLog[S]) restore(snapshot *pb.Snapshot) error {
	s := new(S)
	if err := json.Unmarshal(snapshot.Data, s); err != nil {
		return err
	}
	l.state.Store(s)
	l.snapshotIndex = raftgroup.PositionOf(snapshot).Index
	return l.ApplySnapshot(snapshot)
}

// stateAfter returns what some entries make of the present state.
func (l *MetaLog[S]) stateAfter(entries []*pb.Entry) (s *S, err error) {
	s = l.State()
	for _, e := range entries {
		if len(e.Data) == 0 || raftgroup.IsConfChange(e) {
			continue
		}
		if s, err = l.next(s, e.Data); err != nil {
			return nil, fmt.Errorf("entry %d: %w", e.GetIndex(), err)
		}
	}
	return s, nil
}

// InitialState implements [raft.Storage].
func (l *MetaLog[S]) InitialState() (*pb.HardState, *pb.ConfState, error) {
	return l.hardState.InitialState(l.applied)
}

// SaveHardState implements [raftgroup.Storage].
func (l *MetaLog[S]) SaveHardState(h raftgroup.HardState) error {
	if err := PutRow(&l.unsynced, metaHardStateRow, h); err != nil {
		return err
	}
	return l.Sync()
}

// Append implements [raftgroup.Storage].
func (l *MetaLog[S]) Append(entries []*pb.Entry) error {
	if last, _ := l.LastIndex(); entries[0].GetIndex() <= last {
		l.unsynced.DeleteRange(metaEntryRow(entries[0].GetIndex()), metaEntryRow(last+1))
	}
	for _, e := range entries {
		data, err := proto.Marshal(e)
		if err != nil {
			return err
		}
		l.unsynced.Set(metaEntryRow(e.GetIndex()), data)
	}
	return l.MemoryStorage.Append(entries)
}

// Sync implements [raftgroup.Storage].
func (l *MetaLog[S]) Sync() error {
	defer func() { l.unsynced = state.NodeChange{} }()
	return l.db.CommitNode(&l.unsynced)
}

// Install implements [raftgroup.Storage].
func (l *MetaLog[S]) Install(snapshot *pb.Snapshot) error {
	l.unsynced.DeleteRange(metaEntryRows, metaEntryRow(1<<63))
	if err := putSnapshot(&l.unsynced, snapshot); err != nil {
		return err
	}
	if err := l.Sync(); err != nil {
		return err
	}
	l.applied = raftgroup.PositionOf(snapshot)
	defer l.onChange()
	return l.restore(snapshot)
}

// Apply implements [raftgroup.Storage]. It saves its position before anyone sees the
// new state, so a node never acts on metadata that it could forget in a crash.
func (l *MetaLog[S]) Apply(entries []*pb.Entry, to raftgroup.Position) error {
	s, err := l.stateAfter(entries)
	if err != nil {
		return err
	}
	var c state.NodeChange
	// A new replica accepts only a snapshot that names it, so each change of replicas makes one.
	if to.Index >= l.snapshotIndex+snapshotEvery || slices.ContainsFunc(entries, raftgroup.IsConfChange) {
		err = l.compact(&c, s, to)
	} else {
		err = PutRow(&c, metaAppliedRow, to)
	}
	if err == nil {
		err = l.db.CommitNode(&c)
	}
	if err != nil {
		return err
	}
	l.applied = to
	l.state.Store(s)
	l.onChange()
	return nil
}

// compact makes a snapshot of s, and adds it to c.
func (l *MetaLog[S]) compact(c *state.NodeChange, s *S, to raftgroup.Position) error {
	data, err := json.Marshal(s)
	if err != nil {
		return err
	}
	snapshot, err := l.CreateSnapshot(to.Index, to.ConfState(), data)
	if err != nil {
		return err
	}
	// Memory keeps the entries since the snapshot before, for replicas that are just behind.
	if first, _ := l.FirstIndex(); l.snapshotIndex >= first {
		if err := l.Compact(l.snapshotIndex); err != nil {
			return err
		}
	}
	l.snapshotIndex = to.Index
	return putSnapshot(c, snapshot)
}
