package raftstore

// The methods in this file implement raft.Storage, through which Raft reads the log.

import (
	"fmt"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/reel/reel/broker/internal/cluster/raftgroup"
	"github.com/reel/reel/wire"
)

// InitialState implements [raft.Storage].
func (l *Log) InitialState() (*pb.HardState, *pb.ConfState, error) {
	return l.hardState.InitialState(l.Progress().Applied)
}

func (l *Log) bounds() (base, last raftgroup.EntryID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.progress.Base, l.last
}

// FirstIndex implements [raft.Storage].
func (l *Log) FirstIndex() (uint64, error) {
	base, _ := l.bounds()
	return base.Index + 1, nil
}

// LastIndex implements [raft.Storage].
func (l *Log) LastIndex() (uint64, error) {
	_, last := l.bounds()
	return last.Index, nil
}

// Snapshot implements [raft.Storage]. It only names a position, since the contents are
// gathered when they are sent.
func (l *Log) Snapshot() (*pb.Snapshot, error) { return l.Progress().Applied.Snapshot(nil), nil }

// Term implements [raft.Storage].
func (l *Log) Term(i uint64) (term uint64, err error) {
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

// Entries implements [raft.Storage].
func (l *Log) Entries(lo, hi, maxSize uint64) (entries []*pb.Entry, err error) {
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
