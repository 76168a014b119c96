package cluster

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

	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

// The rows that a node keeps for itself.
const (
	identityRow  = "identity"
	metaRows     = "meta/"
	metaBallot   = metaRows + "ballot"
	metaApplied  = metaRows + "applied"
	metaSnapshot = metaRows + "snapshot"
	metaLog      = metaRows + "log/"
)

// snapshotEvery is how many edits the metadata's log grows by before it is cut.
const snapshotEvery = 128

func metaEntryRow(index uint64) string { return fmt.Sprintf("%s%016x", metaLog, index) }

// metaStore is the metadata group's machine. It is small, so all of it is in
// memory, and its log is rows beside the engine's state.
type metaStore struct {
	*raft.MemoryStorage
	db      *state.DB
	now     atomic.Pointer[metadata]
	changed func()

	ballot  ballot   // as read at the start
	applied position // guarded, like cut, by the group's applying lock
	cut     uint64   // the index of the stored snapshot
	pending state.NodeChange
}

// foundMetadata adds to c what a founder starts with.
func foundMetadata(c *state.NodeChange, founders []wire.Node) error {
	m := foundingMetadata(founders)
	data, err := json.Marshal(m)
	if err != nil {
		return err
	}
	return putSnapshot(c, founding(m.voters()).snapshot(data))
}

// putSnapshot adds to c a snapshot, and the removal of the entries that it stands for.
func putSnapshot(c *state.NodeChange, s *pb.Snapshot) error {
	data, err := proto.Marshal(s)
	if err != nil {
		return err
	}
	c.Set(metaSnapshot, data)
	c.DeleteRange(metaLog, metaEntryRow(positionOf(s).Index+1))
	return putJSON(c, metaApplied, positionOf(s))
}

func putJSON[T any](c *state.NodeChange, row string, v T) error {
	data, err := json.Marshal(v)
	c.Set(row, data)
	return err
}

// getJSON decodes a row, and leaves v alone if there is none.
func getJSON[T any](rows map[string][]byte, row string, v *T) error {
	if data, ok := rows[row]; ok {
		if err := json.Unmarshal(data, v); err != nil {
			return fmt.Errorf("%w: cluster state %q: %w", wire.ErrCorrupt, row, err)
		}
	}
	return nil
}

func openMetaStore(db *state.DB, changed func()) (*metaStore, error) {
	s := &metaStore{MemoryStorage: raft.NewMemoryStorage(), db: db, changed: changed}
	s.now.Store(new(metadata))
	rows, err := db.NodeRows(metaRows)
	if err != nil {
		return nil, err
	}
	if err := getJSON(rows, metaBallot, &s.ballot); err != nil {
		return nil, err
	}
	if err := getJSON(rows, metaApplied, &s.applied); err != nil {
		return nil, err
	}
	if err := s.load(rows); err != nil {
		return nil, fmt.Errorf("%w: cluster metadata: %w", wire.ErrCorrupt, err)
	}
	return s, nil
}

func (s *metaStore) load(rows map[string][]byte) error {
	if data, ok := rows[metaSnapshot]; ok {
		snapshot := new(pb.Snapshot)
		if err := proto.Unmarshal(data, snapshot); err != nil {
			return err
		}
		if err := s.restore(snapshot); err != nil {
			return err
		}
	}
	var entries []*pb.Entry
	for _, row := range slices.Sorted(maps.Keys(rows)) {
		if !strings.HasPrefix(row, metaLog) {
			continue
		}
		e := new(pb.Entry)
		if err := proto.Unmarshal(rows[row], e); err != nil {
			return err
		} else if want := s.cut + 1 + uint64(len(entries)); e.GetIndex() != want {
			return fmt.Errorf("entry %d is missing", want)
		}
		entries = append(entries, e)
	}
	if s.applied.Index < s.cut || s.applied.Index > s.cut+uint64(len(entries)) {
		return fmt.Errorf("entry %d was applied, and is not in the log", s.applied.Index)
	}
	m, err := s.now.Load().withEntries(entries[:s.applied.Index-s.cut])
	if err != nil {
		return err
	}
	s.now.Store(m)
	return s.Append(entries)
}

func (s *metaStore) restore(snapshot *pb.Snapshot) error {
	m := new(metadata)
	if err := json.Unmarshal(snapshot.Data, m); err != nil {
		return err
	}
	s.now.Store(m)
	s.cut = positionOf(snapshot).Index
	return s.ApplySnapshot(snapshot)
}

func (m *metadata) withEntries(entries []*pb.Entry) (*metadata, error) {
	for _, entry := range entries {
		if len(entry.Data) == 0 || isConfChange(entry) {
			continue
		}
		var e edit
		if err := json.Unmarshal(entry.Data, &e); err != nil {
			return nil, fmt.Errorf("entry %d: %w", entry.GetIndex(), err)
		}
		m = m.with(&e)
	}
	return m, nil
}

func (s *metaStore) InitialState() (*pb.HardState, *pb.ConfState, error) {
	return s.ballot.initialState(s.applied)
}

func (s *metaStore) saveBallot(b ballot) error {
	if err := putJSON(&s.pending, metaBallot, b); err != nil {
		return err
	}
	return s.sync()
}

func (s *metaStore) store(entries []*pb.Entry) error {
	if last, _ := s.LastIndex(); entries[0].GetIndex() <= last {
		s.pending.DeleteRange(metaEntryRow(entries[0].GetIndex()), metaEntryRow(last+1))
	}
	for _, e := range entries {
		data, err := proto.Marshal(e)
		if err != nil {
			return err
		}
		s.pending.Set(metaEntryRow(e.GetIndex()), data)
	}
	return s.Append(entries)
}

func (s *metaStore) sync() error {
	defer func() { s.pending = state.NodeChange{} }()
	return s.db.CommitNode(&s.pending)
}

func (s *metaStore) install(snapshot *pb.Snapshot) error {
	s.pending.DeleteRange(metaLog, metaEntryRow(1<<63))
	if err := putSnapshot(&s.pending, snapshot); err != nil {
		return err
	}
	if err := s.sync(); err != nil {
		return err
	}
	s.applied = positionOf(snapshot)
	defer s.changed()
	return s.restore(snapshot)
}

// apply saves its position before anyone sees the result, so a node never acts
// on metadata that it could forget in a crash.
func (s *metaStore) apply(entries []*pb.Entry, to position) error {
	m, err := s.now.Load().withEntries(entries)
	if err != nil {
		return err
	}
	var c state.NodeChange
	// A new member accepts only a snapshot that names it.
	if to.Index >= s.cut+snapshotEvery || slices.ContainsFunc(entries, isConfChange) {
		err = s.compact(&c, m, to)
	} else {
		err = putJSON(&c, metaApplied, to)
	}
	if err == nil {
		err = s.db.CommitNode(&c)
	}
	if err != nil {
		return err
	}
	s.applied = to
	s.now.Store(m)
	s.changed()
	return nil
}

func (s *metaStore) compact(c *state.NodeChange, m *metadata, to position) error {
	data, err := json.Marshal(m)
	if err != nil {
		return err
	}
	snapshot, err := s.CreateSnapshot(to.Index, to.conf(), data)
	if err != nil {
		return err
	}
	// Memory keeps the entries since the snapshot before, for members just behind.
	if first, _ := s.FirstIndex(); s.cut >= first {
		if err := s.Compact(s.cut); err != nil {
			return err
		}
	}
	s.cut = to.Index
	return putSnapshot(c, snapshot)
}
