package raftstore

// A replica that is new, or so far behind that the entries it needs have been trimmed,
// gets a snapshot: the partition's saved state and its whole retained log. That is too
// large for a message of Raft's, so it has a connection of its own:
//
//	-> a SnapshotHeader
//	<- a fault, or null to go on
//	-> frames of rows, each a state.Change, and an empty frame
//	-> frames of one batch each, up to the applied entry, and an empty frame
//	<- a fault, or null once Raft has dealt with it
//
// The receiver stages it under a new id, beside its present copy, and installs it by
// one write that points the replica's Record there.

import (
	"cmp"
	"fmt"
	"sync"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/reel/reel/broker/internal/cluster/raftgroup"
	"github.com/reel/reel/broker/internal/cluster/transport"
	"github.com/reel/reel/internal/store/commitlog"
	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

// SnapshotHeader says whom a snapshot is for, and what it holds.
type SnapshotHeader struct {
	Group    uint64   `json:"group"`
	From     uint64   `json:"from"`
	To       uint64   `json:"to"`
	Term     uint64   `json:"term"`
	Progress Progress `json:"progress"`
}

// stagedSnapshot is a snapshot that is whole and durable, but not installed.
type stagedSnapshot struct {
	id       state.TopicID
	progress Progress
}

// SendSnapshot sends the replica as it is now, for a MsgSnap of Raft's. It returns once
// the receiver has dealt with it.
func (l *Log) SendSnapshot(c *transport.Conn, m *pb.Message) error {
	write := func(frame []byte) error {
		c.SetTimeout(transport.FrameTimeout)
		return c.WriteFrame(frame)
	}

	// Applying waits only until the export has begun, since that shows the rows as they were then.
	l.applying.Lock()
	resume := sync.OnceFunc(l.applying.Unlock)
	defer resume()
	id, log := l.Files()
	h := SnapshotHeader{l.record.Group, m.GetFrom(), m.GetTo(), m.GetTerm(), l.Progress()}
	begin := sync.OnceValue(func() error {
		resume()
		c.SetTimeout(transport.FrameTimeout)
		return cmp.Or(transport.SendJSON(c, h), readFault(c))
	})
	err := l.dir.DB().Topic(id).Export(func(rows *state.Change) error { return cmp.Or(begin(), write(rows.Bytes())) })
	if err := cmp.Or(err, begin(), write(nil)); err != nil {
		return err
	}
	// If a trim overtakes this, it fails, and the next one starts further on.
	readErr := log.Entries(0, func(b wire.Batch) bool {
		if b.Stamp().Index <= h.Progress.Applied.Index {
			err = write(b.Bytes())
		}
		return err == nil && b.Stamp().Index < h.Progress.Applied.Index
	})
	if err := cmp.Or(err, readErr); err != nil {
		return err
	}
	return cmp.Or(c.SendFrame(nil), readFault(c))
}

func readFault(c *transport.Conn) error {
	fault, err := transport.ReadJSON[*wire.Fault](c, transport.MaxHelloBytes)
	if fault != nil {
		return fault
	}
	return err
}

// ServeSnapshot reads the header of a snapshot from c, calls receive with it, and tells
// the sender the outcome.
func ServeSnapshot(c *transport.Conn, receive func(SnapshotHeader) error) error {
	c.SetTimeout(transport.FrameTimeout)
	h, err := transport.ReadJSON[SnapshotHeader](c, transport.MaxHelloBytes)
	if err != nil {
		return err
	}
	err = receive(h)
	c.SetTimeout(transport.FrameTimeout)
	return cmp.Or(err, transport.SendJSON(c, wire.NewFault(err)))
}

// ReceiveSnapshot stages the snapshot that follows a header. It then calls offer, which
// gives Raft the chance to have it installed.
func (l *Log) ReceiveSnapshot(c *transport.Conn, h SnapshotHeader, offer func() error) error {
	if alone := l.receiving.CompareAndSwap(false, true); !alone {
		return fmt.Errorf("the replica is %w with another snapshot", wire.ErrBusy)
	}
	defer l.receiving.Store(false)
	inventory := Inventory{l.dir, l.logger}
	id, err := inventory.reserveDiscarded()
	if err != nil {
		return err
	}
	staged := &stagedSnapshot{id, h.Progress}
	err = transport.SendJSON[*wire.Fault](c, nil)
	if err == nil {
		err = l.stage(c, staged)
	}
	if err != nil {
		inventory.removeFiles(id)
		return err
	}

	l.staged.Store(staged)
	err = offer()
	if unused := l.staged.CompareAndSwap(staged, nil); unused {
		inventory.removeFiles(id)
	}
	return err
}

// stage writes what c carries under the staged id, and checks that it is whole.
func (l *Log) stage(c *transport.Conn, s *stagedSnapshot) (err error) {
	each := func(f func([]byte) error) error {
		for {
			c.SetTimeout(transport.FrameTimeout)
			frame, err := c.ReadFrame(transport.MaxFrameBytes)
			if err == nil && len(frame) > 0 {
				err = f(frame)
			}
			if err != nil || len(frame) == 0 {
				return err
			}
		}
	}
	rows := l.dir.DB().Topic(s.id)
	if err := each(func(frame []byte) error {
		var c state.Change
		return cmp.Or(c.Append(frame), rows.Apply(&c))
	}); err != nil {
		return err
	}
	record, err := rows.Record()
	if err != nil {
		return err
	}

	p := &s.progress
	var log *commitlog.Log
	defer func() {
		if log != nil {
			err = cmp.Or(err, log.Close()) // which syncs it
		}
	}()
	last, end := p.Base.Index, p.End
	p.Start = p.End
	err = each(func(frame []byte) error {
		b, err := wire.ParseBatch(frame)
		if err != nil {
			return err
		}
		stamp := b.Stamp()
		if log == nil {
			p.Start = stamp.First
			if log, err = l.dir.OpenLog(s.id, commitlog.Mark{Start: p.Start, Synced: p.Start}); err != nil {
				return err
			}
			log.SetSegmentBytes(l.dir.SegmentBytes(record.Options))
		}
		if stamp.Index > last+1 {
			return fmt.Errorf("%w snapshot: it lacks entry %d", wire.ErrInvalid, last+1)
		}
		last, end = max(last, stamp.Index), b.Offsets().End
		return put(l.ctx, log, b, idOfStamp(stamp), l.logger)
	})
	if err != nil {
		return err
	}
	mark, err := rows.Mark()
	if err == nil && (last != p.Applied.Index || end != p.End || p.Start > mark.Start) {
		err = fmt.Errorf("%w snapshot: it has entries up to %d and offsets %d to %d, for %d and %d to %d",
			wire.ErrInvalid, last, p.Start, end, p.Applied.Index, mark.Start, p.End)
	}
	return err
}

// Install implements [raftgroup.Storage], with the snapshot that has been staged.
func (l *Log) Install(snapshot *pb.Snapshot) error {
	s := l.staged.Swap(nil)
	if s == nil || s.progress.Applied.EntryID != raftgroup.PositionOf(snapshot).EntryID {
		return raftgroup.ErrStopped // ReceiveSnapshot gives up on an offer only once the group has stopped
	}
	l.applying.Lock()
	defer l.applying.Unlock()
	l.files.Lock()
	defer l.files.Unlock()
	old, record := l.record.Storage, l.record
	record.Storage = s.id
	var c state.NodeChange
	c.Keep(s.id)
	c.Discard(old)
	if err := cmp.Or(putReplica(&c, record, new(state.Change), s.progress), l.dir.DB().CommitNode(&c)); err != nil {
		return err
	}
	_ = l.log.Close() // its files are about to go
	Inventory{l.dir, l.logger}.removeFiles(old)
	l.logger.Info("installed a snapshot", "offsets", wire.Range{First: s.progress.Start, End: s.progress.End})
	l.record.Storage = s.id
	return l.open()
}
