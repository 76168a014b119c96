package raftstore

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/reel/reel/broker/internal/cluster/raftgroup"
	"github.com/reel/reel/broker/internal/cluster/tasks"
	"github.com/reel/reel/internal/store/commitlog"
	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

// spaceRetry is how often a replica whose disk is full looks for room again.
const spaceRetry = raftgroup.ElectionTimeout

// Log is one replica of a partition, as a [raftgroup.Storage]: its commit log and its
// saved state.
type Log struct {
	ctx       context.Context // ends a wait for disk space
	dir       Dir
	logger    *slog.Logger
	hardState raftgroup.HardState // as it was when the Log was opened
	staged    atomic.Pointer[stagedSnapshot]
	receiving atomic.Bool // a snapshot is coming in

	// applying is held to change the saved state, and to take a consistent view of it.
	applying sync.Mutex

	// files is held to use these, and exclusively to replace them.
	files  sync.RWMutex
	record Record
	log    *commitlog.Log

	mu       sync.Mutex // guards the rest
	progress Progress
	last     raftgroup.EntryID
	// All the entries from sameTerm on are of last's term. That answers nearly every
	// question about terms without the disk.
	sameTerm uint64
	// unapplied has the newest entries, so that applying them need not read them back.
	unapplied []*pb.Entry
}

// Open opens a stored replica. Its writes wait for disk space until ctx ends.
func Open(ctx context.Context, dir Dir, r Record, logger *slog.Logger) (*Log, error) {
	hard, err := GetRow[raftgroup.HardState](dir.DB(), groupRow(hardStateRows, r.Group))
	if err != nil {
		return nil, err
	}
	l := &Log{ctx: ctx, dir: dir, logger: logger, hardState: hard, record: r}
	if err := l.open(); err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

// Close closes the replica's files. It reports no error, since nothing was promised
// that had not been synced.
func (l *Log) Close() {
	l.files.Lock()
	defer l.files.Unlock()
	if l.log != nil {
		_ = l.log.Close()
	}
}

// Files returns the id of the replica's rows, and its commit log, for the engine to
// serve. Both stay valid until an entry is overruled or a snapshot is installed.
func (l *Log) Files() (state.TopicID, *commitlog.Log) {
	l.files.RLock()
	defer l.files.RUnlock()
	return l.record.Storage, l.log
}

// Rest gives back the memory that only a busy log needs. It never waits.
func (l *Log) Rest() {
	if l.files.TryRLock() {
		l.log.Rest()
		l.files.RUnlock()
	}
}

// open reads the rows that l.record names, and opens the log. The caller has files to itself.
func (l *Log) open() error {
	data, err := l.dir.DB().Topic(l.record.Storage).Replica()
	if err != nil {
		return err
	}
	var p Progress
	if err := json.Unmarshal(data, &p); err != nil {
		return fmt.Errorf("%w: a replica's progress: %w", wire.ErrCorrupt, err)
	}
	l.mu.Lock()
	l.progress, l.unapplied = p, nil
	l.mu.Unlock()
	return l.reopen()
}

// reopen opens the commit log, and finds its last entry.
func (l *Log) reopen() error {
	p := l.Progress()
	log, err := l.dir.OpenLog(l.record.Storage, p.Mark())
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
		last = idOfStamp(stamp)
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
	return l.loadSettings()
}

// loadSettings gives the log the start and the segment size that the leader has committed.
func (l *Log) loadSettings() error {
	rows := l.dir.DB().Topic(l.record.Storage)
	mark, err := rows.Mark()
	if err != nil {
		return err
	}
	l.log.Hide(mark.Start)
	record, err := rows.Record()
	l.log.SetSegmentBytes(l.dir.SegmentBytes(record.Options))
	return err
}

// Progress returns how far the replica has applied its log.
func (l *Log) Progress() Progress {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.progress
}

// SaveHardState implements [raftgroup.Storage].
func (l *Log) SaveHardState(h raftgroup.HardState) error {
	var c state.NodeChange
	if err := PutRow(&c, groupRow(hardStateRows, l.record.Group), h); err != nil {
		return err
	}
	return l.dir.DB().CommitNode(&c)
}

// put queues a batch. A full disk holds it up until there is room, since a
// replica can leave out no entry.
func put(ctx context.Context, log *commitlog.Log, b wire.Batch, at raftgroup.EntryID, logger *slog.Logger) error {
	if b.Kind() == KindRoll {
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
		if tasks.Sleep(ctx, spaceRetry) != nil {
			return raftgroup.ErrStopped
		}
	}
}

// Append implements [raftgroup.Storage].
func (l *Log) Append(entries []*pb.Entry) error {
	if _, last := l.bounds(); entries[0].GetIndex() <= last.Index {
		if err := l.cut(entries[0].GetIndex()); err != nil {
			return err
		}
	}
	l.files.RLock()
	defer l.files.RUnlock()
	for _, e := range entries {
		at := raftgroup.IDOf(e)
		b, err := batchOf(e, l.log)
		if err == nil {
			err = put(l.ctx, l.log, b, at, l.logger)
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

// Sync implements [raftgroup.Storage].
func (l *Log) Sync() error {
	l.files.RLock()
	defer l.files.RUnlock()
	return l.log.Sync()
}

// cut removes the entries from an index on, which a later leader has overruled.
func (l *Log) cut(index uint64) error {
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
