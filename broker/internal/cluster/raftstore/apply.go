package raftstore

import (
	"errors"
	"slices"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/reel/reel/broker/internal/cluster/raftgroup"
	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

// Apply puts committed entries into effect: it writes their changes to the rows,
// lets their messages be read, and removes the segments that have been trimmed.
func (l *Log) Apply(entries []*pb.Entry, to raftgroup.Position) error {
	l.applying.Lock()
	defer l.applying.Unlock()
	l.files.RLock()
	defer l.files.RUnlock()
	p := l.Progress()
	p.Applied = to
	var changes state.Change
	reconfigured := false
	for _, e := range entries {
		if raftgroup.IsConfChange(e) {
			reconfigured = true
			continue
		}
		for b := range wire.Batches(e.Data) {
			p.End, p.Time = b.Offsets().End, b.Stamp().Time
			if b.Kind() == KindChange {
				if err := changes.Append(b.Bytes()[wire.HeaderBytes:]); err != nil {
					return err
				}
			}
		}
	}
	// After a crash the log can apply the changes again, so they need no sync. A change of
	// replicas does: to learn again what is committed takes a quorum of the replicas as
	// last saved, and one that has left since has deleted its copy.
	write := l.dir.DB().Topic(l.record.Storage).Apply
	if reconfigured {
		write = l.dir.DB().Topic(l.record.Storage).Commit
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
		if err := l.loadSettings(); err != nil {
			return err
		}
	}
	return l.trim(p)
}

// trim removes the segments below the start. The rows are synced first, since
// the entries in those segments can then never be applied again.
func (l *Log) trim(p Progress) error {
	n, end, last, err := l.log.Spent(l.log.Start(), p.Applied.Index)
	if n == 0 || err != nil {
		return err
	}
	p.Start = end
	if last.Index > p.Base.Index {
		p.Base = idOfStamp(last)
	}
	var c state.Change
	if err := errors.Join(p.addTo(&c), l.dir.DB().Topic(l.record.Storage).Commit(&c)); err != nil {
		return err
	}
	l.mu.Lock()
	l.progress = p
	l.mu.Unlock()
	return l.log.Drop(n)
}
