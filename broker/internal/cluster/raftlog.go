package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/reel/reel/internal/store/commitlog"
	storereplica "github.com/reel/reel/internal/store/replica"
	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

// Every entry of a partition's log is a batch. These kinds cover no offsets, so
// those who read messages pass over them.
const (
	kindEmpty   wire.Kind = 16 + iota // an entry of Raft's with no data
	kindMembers                       // the body is Raft's change of membership
	kindChange                        // the body is a state.Change
	kindRoll                          // begins a segment, so that the one before can be trimmed
)

// progress is a replica's own row among its partition's. It is written with the
// changes that it accounts for.
type progress struct {
	storereplica.Extent
	Applied position `json:"applied"`
	// Base is the last entry that the log no longer vouches for.
	Base point `json:"base"`
}

func (p progress) addTo(c *state.Change) error {
	data, err := json.Marshal(p)
	c.SetReplica(data)
	return err
}

// raftLog is a partition's commit log and rows, as Raft's storage.
type raftLog struct {
	host   replication
	logger *slog.Logger

	// files is held to use log, and exclusively to replace it. It comes before mu.
	files sync.RWMutex
	id    state.TopicID
	log   *commitlog.Log

	mu       sync.Mutex // guards the rest
	progress progress
	last     point
	// All the entries from sameTerm on are of last's term. That answers nearly every
	// question about terms without the disk.
	sameTerm uint64
	// unapplied has the newest entries, so that applying them need not read them back.
	unapplied []*pb.Entry
}

// open opens the files and rows that have an id. The caller has files to itself.
func (l *raftLog) open(id state.TopicID) error {
	var p progress
	if data, err := l.host.DB().Topic(id).Replica(); err != nil {
		return err
	} else if err := json.Unmarshal(data, &p); err != nil {
		return fmt.Errorf("%w: a replica's progress: %w", wire.ErrCorrupt, err)
	}
	l.id = id
	l.mu.Lock()
	l.progress, l.unapplied = p, nil
	l.mu.Unlock()
	return l.reopen()
}

func (l *raftLog) reopen() error {
	p := l.current()
	log, err := l.host.OpenLog(l.id, p.Mark())
	if err != nil {
		return err
	}
	l.log = log
	// Segments that a trim was about to remove may have holes between them.
	if n, end, _, err := log.Spent(p.Start, p.Base.Index); err != nil {
		return err
	} else if end == p.Start {
		if err := log.Drop(n); err != nil {
			return err
		}
	}
	stamp, err := log.Last()
	if err != nil {
		return err
	}
	last := p.Base
	if stamp.Index > last.Index {
		last = point{stamp.Index, stamp.Term}
	}
	if last.Index < p.Applied.Index {
		return fmt.Errorf("%w: the log ends at entry %d, though %d was applied", wire.ErrCorrupt, last.Index, p.Applied.Index)
	}
	l.mu.Lock()
	l.last, l.sameTerm = last, last.Index
	l.mu.Unlock()
	if p.Applied.Index == 0 {
		return nil // it has no rows until its snapshot comes
	}
	return l.heedRows()
}

// heedRows gives the log the start and the segment size that the leader has committed.
func (l *raftLog) heedRows() error {
	rows := l.host.DB().Topic(l.id)
	mark, err := rows.Mark()
	if err != nil {
		return err
	}
	l.log.Hide(mark.Start)
	record, err := rows.Record()
	l.log.SetSegmentBytes(l.host.SegmentBytes(record.Options))
	return err
}

func (l *raftLog) current() progress {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.progress
}

func (l *raftLog) bounds() (base, last point) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.progress.Base, l.last
}

func (l *raftLog) FirstIndex() (uint64, error) {
	base, _ := l.bounds()
	return base.Index + 1, nil
}

func (l *raftLog) LastIndex() (uint64, error) {
	_, last := l.bounds()
	return last.Index, nil
}

// Snapshot only names one. Its contents are gathered when it is sent.
func (l *raftLog) Snapshot() (*pb.Snapshot, error) { return l.current().Applied.snapshot(nil), nil }

func (l *raftLog) Term(i uint64) (term uint64, err error) {
	l.mu.Lock()
	base, last, sameTerm := l.progress.Base, l.last, l.sameTerm
	l.mu.Unlock()
	switch {
	case i < base.Index:
		return 0, raft.ErrCompacted
	case i == base.Index:
		return base.Term, nil
	case i > last.Index:
		return 0, raft.ErrUnavailable
	case i >= sameTerm:
		return last.Term, nil
	}
	entries, err := l.Entries(i, i+1, 0)
	if err != nil {
		return 0, err
	}
	return entries[0].GetTerm(), nil
}

func (l *raftLog) Entries(lo, hi, maxSize uint64) (entries []*pb.Entry, err error) {
	var size uint64
	add := func(e *pb.Entry) (more bool) {
		// Raft counts an entry's encoding, which is a little more than its data.
		const overhead = 32
		if size += uint64(len(e.Data)) + overhead; len(entries) > 0 && size > maxSize {
			return false
		}
		entries = append(entries, e)
		return e.GetIndex()+1 < hi
	}
	l.mu.Lock()
	base, applied := l.progress.Base, l.progress.Applied
	if kept := l.unapplied; len(kept) > 0 && lo >= kept[0].GetIndex() {
		for i := lo - kept[0].GetIndex(); i < uint64(len(kept)) && add(kept[i]); {
			i++
		}
	}
	l.mu.Unlock()
	if lo <= base.Index {
		return nil, raft.ErrCompacted
	} else if len(entries) > 0 {
		return entries, nil
	}

	l.files.RLock()
	defer l.files.RUnlock()
	err = l.log.Entries(lo, func(b wire.Batch) bool {
		return b.Stamp().Index == lo+uint64(len(entries)) && add(entryOf(b))
	})
	if len(entries) > 0 {
		return entries, nil // any trouble comes again at the next read
	}
	if base, _ := l.bounds(); lo <= base.Index {
		return nil, raft.ErrCompacted
	} else if err == nil {
		err = fmt.Errorf("%w: entry %d is missing", wire.ErrCorrupt, lo)
	}
	return nil, fmt.Errorf("read entry %d, with %d applied: %w", lo, applied.Index, err)
}

// entryOf returns a copy of a stored batch as an entry.
func entryOf(b wire.Batch) *pb.Entry {
	stamp := b.Stamp()
	e := &pb.Entry{Term: &stamp.Term, Index: &stamp.Index}
	switch b.Kind() {
	case kindEmpty:
	case kindMembers:
		e.Type, e.Data = pb.EntryConfChange.Enum(), slices.Clone(b.Bytes()[wire.HeaderBytes:])
	default:
		e.Data = slices.Clone(b.Bytes())
	}
	return e
}

// batchOf returns an entry as the batch that comes next in log.
func batchOf(e *pb.Entry, log *commitlog.Log) (wire.Batch, error) {
	kind := kindEmpty
	if isConfChange(e) {
		kind = kindMembers
	} else if len(e.Data) > 0 {
		return wire.ParseBatch(e.Data)
	}
	b := wire.NewBatch(kind, 0, e.Data)
	wire.Stamp{First: log.Written(), Time: log.Mark().Time}.Put(b.Bytes(), 0)
	return b, nil
}

// put queues a batch. A full disk holds it up until there is room, since a
// replica can leave out no entry.
func put(ctx context.Context, log *commitlog.Log, b wire.Batch, at point, logger *slog.Logger) error {
	if b.Kind() == kindRoll {
		if err := log.Roll(); err != nil {
			return err
		}
	}
	for warned := false; ; warned = true {
		err := log.Put(b, at.Term, at.Index)
		if !errors.Is(err, wire.ErrFull) {
			return err
		} else if !warned {
			logger.Error("replica is waiting for disk space", "error", err)
		}
		if sleep(ctx, silence) != nil {
			return errStopped
		}
	}
}

// append queues entries that follow the last.
func (l *raftLog) append(ctx context.Context, entries []*pb.Entry) error {
	l.files.RLock()
	defer l.files.RUnlock()
	for _, e := range entries {
		at := point{e.GetIndex(), e.GetTerm()}
		b, err := batchOf(e, l.log)
		if err == nil {
			err = put(ctx, l.log, b, at, l.logger)
		}
		if err != nil {
			return err
		}
		l.mu.Lock()
		if at.Term != l.last.Term {
			l.sameTerm = at.Index
		}
		l.last, l.unapplied = at, append(l.unapplied, e)
		l.mu.Unlock()
	}
	return nil
}

func (l *raftLog) sync() error {
	l.files.RLock()
	defer l.files.RUnlock()
	return l.log.Sync()
}

// cut removes the entries from an index on, which a later leader has overruled.
func (l *raftLog) cut(index uint64) error {
	l.files.Lock()
	defer l.files.Unlock()
	l.logger.Info("dropping entries that were never committed", "from", index)
	if err := l.log.Cut(index); err != nil {
		return err
	}
	l.mu.Lock()
	l.unapplied = slices.DeleteFunc(l.unapplied, func(e *pb.Entry) bool { return e.GetIndex() >= index })
	l.mu.Unlock()
	return l.reopen()
}

// apply puts committed entries into effect: it writes their changes to the rows,
// lets their messages be read, and removes the segments that have been trimmed.
func (l *raftLog) apply(entries []*pb.Entry, to position) error {
	l.files.RLock()
	defer l.files.RUnlock()
	p := l.current()
	p.Applied = to
	var changes state.Change
	reconfigured := false
	for _, e := range entries {
		if isConfChange(e) {
			reconfigured = true
			continue
		}
		for b := range wire.Batches(e.Data) {
			if p.End, p.Time = b.Offsets().End, b.Stamp().Time; b.Kind() == kindChange {
				if err := changes.Append(b.Bytes()[wire.HeaderBytes:]); err != nil {
					return err
				}
			}
		}
	}
	// The log can apply the changes again, so they need no sync. But that takes a
	// quorum of the members as last saved, and one that has left deletes its copy.
	write := l.host.DB().Topic(l.id).Apply
	if reconfigured {
		write = l.host.DB().Topic(l.id).Commit
	}
	if reconfigured || !changes.Empty() {
		if err := errors.Join(p.addTo(&changes), write(&changes)); err != nil {
			return err
		}
	}
	l.log.Expose(p.End)
	l.mu.Lock()
	l.progress = p
	l.unapplied = slices.DeleteFunc(l.unapplied, func(e *pb.Entry) bool { return e.GetIndex() <= to.Index })
	l.mu.Unlock()
	if !changes.Empty() {
		if err := l.heedRows(); err != nil {
			return err
		}
	}
	return l.trim(p)
}

// trim removes the segments below the start. The rows are synced first, since
// the entries in those segments can then never be applied again.
func (l *raftLog) trim(p progress) error {
	n, end, last, err := l.log.Spent(l.log.Start(), p.Applied.Index)
	if n == 0 || err != nil {
		return err
	}
	if p.Start = end; last.Index > p.Base.Index {
		p.Base = point{last.Index, last.Term}
	}
	var c state.Change
	if err := errors.Join(p.addTo(&c), l.host.DB().Topic(l.id).Commit(&c)); err != nil {
		return err
	}
	l.mu.Lock()
	l.progress = p
	l.mu.Unlock()
	return l.log.Drop(n)
}
