package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/reel/reel/internal/store/commitlog"
	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

// A snapshot has a connection of its own:
//
//	-> a snapshotHeader
//	<- a fault, or null to go on
//	-> frames of rows, each a state.Change, and an empty frame
//	-> frames of one batch each, up to the applied entry, and an empty frame
//	<- a fault, or null once Raft has dealt with it
//
// The receiver writes it under an id of its own, which is marked for removal, and
// installs it by one write that points the replica there.
type snapshotHeader struct {
	Group    uint64   `json:"group"`
	From     uint64   `json:"from"`
	To       uint64   `json:"to"`
	Term     uint64   `json:"term"`
	Progress progress `json:"progress"`
}

// maxSnapshots is how many a node sends at once.
const maxSnapshots = 4

// stagedSnapshot is a snapshot that is whole and durable.
type stagedSnapshot struct {
	id       state.TopicID
	progress progress
}

func (r *replica) sendSnapshot(m *pb.Message) {
	outcome := raft.SnapshotFinish
	if err := r.stream(m); err != nil {
		outcome = raft.SnapshotFailure
		if r.ctx.Err() == nil {
			r.logger.Warn("cannot send a snapshot", "to", nodeOf(m.GetTo()), "error", err)
		}
		_ = sleep(r.ctx, silence)
	}
	r.group.do(func() { r.group.raft.ReportSnapshot(m.GetTo(), outcome) })
}

func (r *replica) stream(m *pb.Message) error {
	n := r.node
	select {
	case n.streaming <- struct{}{}:
		defer func() { <-n.streaming }()
	case <-r.ctx.Done():
		return r.ctx.Err()
	}
	if s, _ := r.group.current(); s.term != m.GetTerm() {
		return nil
	}
	c, err := n.dial(r.ctx, n.peer(nodeOf(m.GetTo())), forSnapshot)
	if err != nil {
		return err
	}
	defer func() { _ = c.Close() }()
	defer c.closeWith(r.ctx)()
	write := func(frame []byte) error {
		c.allow(ioTimeout)
		return c.write(frame)
	}

	// Applying waits only until the export has begun, since it shows the rows as they were then.
	r.group.applying.Lock()
	resume := sync.OnceFunc(r.group.applying.Unlock)
	defer resume()
	r.files.RLock()
	id, log := r.id, r.log
	r.files.RUnlock()
	h := snapshotHeader{r.record.Group, m.GetFrom(), m.GetTo(), m.GetTerm(), r.current()}
	begin := sync.OnceValue(func() error {
		resume()
		c.allow(ioTimeout)
		return cmp.Or(sendJSON(c, h), readFault(c))
	})
	err = n.db.Topic(id).Export(func(rows *state.Change) error { return cmp.Or(begin(), write(rows.Bytes())) })
	if err = cmp.Or(err, begin(), write(nil)); err != nil {
		return err
	}
	// If a trim overtakes this, it fails, and the next one starts further on.
	readErr := log.Entries(0, func(b wire.Batch) bool {
		if b.Stamp().Index <= h.Progress.Applied.Index {
			err = write(b.Bytes())
		}
		return err == nil && b.Stamp().Index < h.Progress.Applied.Index
	})
	if err = cmp.Or(err, readErr); err != nil {
		return err
	}
	return cmp.Or(c.send(nil), readFault(c))
}

func readFault(c *conn) error {
	fault, err := readJSON[*wire.Fault](c, maxHelloBytes)
	if fault != nil {
		return fault
	}
	return err
}

func (n *Node) receiveSnapshot(c *conn) error {
	c.allow(ioTimeout)
	h, err := readJSON[snapshotHeader](c, maxHelloBytes)
	if err != nil {
		return err
	}
	r := n.replica(h.Group)
	if r == nil || r.group == nil || r.record.Seat != h.To {
		err = fmt.Errorf("replica on node %q: %w", n.self.Name, wire.ErrNotFound)
	} else if !r.receiving.CompareAndSwap(false, true) {
		err = fmt.Errorf("node %q is %w with another snapshot of the partition", n.self.Name, wire.ErrBusy)
	} else {
		stop := c.closeWith(r.ctx)
		err = r.receive(c, &h)
		stop()
		r.receiving.Store(false)
	}
	c.allow(ioTimeout)
	return errors.Join(err, sendJSON(c, wire.NewFault(err)))
}

func (r *replica) receive(c *conn, h *snapshotHeader) error {
	n := r.node
	id, err := n.host.Reserve(1)
	if err != nil {
		return err
	}
	var mark state.NodeChange
	mark.Discard(id)
	if err := n.db.CommitNode(&mark); err != nil {
		return err
	}
	staged := &stagedSnapshot{id, h.Progress}
	if err = sendJSON[*wire.Fault](c, nil); err == nil {
		err = r.stage(c, staged)
	}
	if err != nil {
		n.removeFiles(id)
		return err
	}

	r.staged.Store(staged)
	g, at := r.group, h.Progress.Applied
	g.receive(envelope{message: &pb.Message{Type: pb.MsgSnap.Enum(), From: &h.From, To: &h.To, Term: &h.Term, Snapshot: at.snapshot(nil)}})
	// Raft may find that it has no need of it. If it has, the wait ends with the
	// install or with the group.
	err = g.await(context.Background(), func() bool { return g.applied.Index >= g.restored })
	if r.staged.CompareAndSwap(staged, nil) {
		n.removeFiles(id)
	}
	return err
}

// stage writes what c carries under the staged id, and checks that it is whole.
func (r *replica) stage(c *conn, s *stagedSnapshot) (err error) {
	each := func(f func([]byte) error) error {
		for {
			c.allow(ioTimeout)
			frame, err := c.read(maxFrameBytes)
			if err == nil && len(frame) > 0 {
				err = f(frame)
			}
			if err != nil || len(frame) == 0 {
				return err
			}
		}
	}
	rows := r.node.db.Topic(s.id)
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
			if log, err = r.host.OpenLog(s.id, commitlog.Mark{Start: p.Start, Synced: p.Start}); err != nil {
				return err
			}
			log.SetSegmentBytes(r.host.SegmentBytes(record.Options))
		}
		if stamp.Index > last+1 {
			return fmt.Errorf("%w snapshot: it lacks entry %d", wire.ErrInvalid, last+1)
		}
		last, end = max(last, stamp.Index), b.Offsets().End
		return put(r.ctx, log, b, point{stamp.Index, stamp.Term}, r.logger)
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

func (r *replica) install(snapshot *pb.Snapshot) error {
	s := r.staged.Swap(nil)
	if s == nil || s.progress.Applied.point != positionOf(snapshot).point {
		return errStopped // its receiver gives up only when the group has
	}
	r.awaitEngine()
	r.files.Lock()
	defer r.files.Unlock()
	old, record := r.id, r.record
	record.Storage = s.id
	var c state.NodeChange
	c.Keep(s.id)
	c.Discard(old)
	if err := cmp.Or(addReplica(&c, record, new(state.Change), s.progress), r.node.db.CommitNode(&c)); err != nil {
		return err
	}
	_ = r.log.Close() // its files are about to go
	r.node.removeFiles(old)
	r.logger.Info("installed a snapshot", "offsets", wire.Range{First: s.progress.Start, End: s.progress.End})
	return r.open(s.id)
}
