package cluster

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/reel/reel/broker/internal/catalog"
	"github.com/reel/reel/broker/internal/cluster/raftgroup"
	"github.com/reel/reel/broker/internal/cluster/raftstore"
	"github.com/reel/reel/broker/internal/cluster/tasks"
	"github.com/reel/reel/broker/internal/cluster/transport"
)

// idleTicks is how long a replica goes without a write before it gives back its buffers.
const idleTicks = int32(raftgroup.ElectionTimeout / tick)

// replica is this node's copy of a partition: a Raft group over a log.
type replica struct {
	member *member
	id     uint64 // within the group
	logger *slog.Logger
	ctx    context.Context // ends when the replica closes
	cancel context.CancelFunc

	// Either storage and group are set, or else openErr is.
	storage *replicaStorage
	group   *raftgroup.Group
	openErr error

	placement atomic.Pointer[catalog.Partition] // as the map last had it
	wake      chan struct{}                     // tells the leader that its placement has changed
	serving   atomic.Pointer[servedPartition]   // nil unless this node serves the partition
}

func newReplica(m *member, id uint64, p catalog.Partition) *replica {
	r := &replica{member: m, id: id, logger: m.logger.With("topic", p.Topic, "partition", p.Number), wake: make(chan struct{}, 1)}
	r.ctx, r.cancel = context.WithCancel(m.tasks.Context())
	r.placement.Store(&p)
	return r
}

// open starts the replica. One that cannot be opened keeps its error for Health to
// report, so that the node's other partitions are served.
func (r *replica) open(record raftstore.Record) {
	log, err := raftstore.Open(r.ctx, r.member.node.dir, record, r.logger)
	if err != nil {
		r.failed(err)
		return
	}
	r.storage = &replicaStorage{Log: log}
	leading := &leaderTask{tasks: r.member.tasks, lead: func(ctx context.Context, s raftgroup.Status) { leader{r, s}.run(ctx) }}
	r.group, err = raftgroup.New(raftgroup.Config{
		Group: record.Group, Replica: r.id, Storage: r.storage, Applied: log.Progress().Applied,
		Logger: r.logger, Send: r.send, OnStatus: leading.onStatus,
	})
	if err != nil {
		log.Close()
		r.failed(err)
	}
}

// failed notes why the replica could not be opened, and returns it.
func (r *replica) failed(err error) *replica {
	r.openErr = err
	r.logger.Error("cannot open a replica", "error", err)
	return r
}

func (r *replica) close() {
	r.cancel()
	if r.group != nil {
		r.group.Stop()
		r.storage.awaitEngine()
		r.storage.Close()
	}
}

func (r *replica) partition() catalog.Partition { return *r.placement.Load() }

func (r *replica) setPartition(p catalog.Partition) {
	old := r.placement.Swap(&p)
	if !slices.Equal(old.Replicas, p.Replicas) || !slices.Equal(old.MovingTo, p.MovingTo) {
		tasks.Wake(r.wake)
	}
}

// health returns why the replica takes no part, if it does not.
func (r *replica) health() error {
	err := r.openErr
	if err == nil {
		err = r.group.Health()
	}
	if err == nil || errors.Is(err, raftgroup.ErrStopped) {
		return nil
	}
	p := r.partition()
	return fmt.Errorf("replica of partition %d of topic %q: %w", p.Number, p.Topic, err)
}

func (r *replica) tick() {
	if r.group == nil {
		return
	}
	p := r.partition()
	r.group.Tick(p.ReplicaIDs[p.Replicas[0]] == r.id)
	idle := r.storage.idle.Add(1)
	if idle == idleTicks {
		r.storage.Rest()
	}
}

func (r *replica) send(m raftgroup.Message) {
	if m.Raft.GetType() != pb.MsgSnap {
		r.member.send(m)
		return
	}
	r.member.tasks.Go(func() {
		err := r.sendSnapshot(m.Raft)
		if err != nil && r.ctx.Err() == nil {
			r.logger.Warn("cannot send a snapshot", "to", nodeOf(m.Raft.GetTo()), "error", err)
			_ = tasks.Sleep(r.ctx, retryInterval) // Raft would try again at once
		}
		r.group.ReportSnapshot(m.Raft.GetTo(), err == nil)
	})
}

func (r *replica) sendSnapshot(m *pb.Message) error {
	sending := r.member.replicas.sending
	select {
	case sending <- struct{}{}:
		defer func() { <-sending }()
	case <-r.ctx.Done():
		return r.ctx.Err()
	}
	if s, _ := r.group.Status(); s.Term != m.GetTerm() {
		return nil
	}
	c, err := r.member.transport.Connect(r.ctx, nodeOf(m.GetTo()), transport.ForSnapshot)
	if err != nil {
		return err
	}
	defer func() { _ = c.Close() }()
	defer c.CloseWith(r.ctx)()
	return r.storage.SendSnapshot(c, m)
}

func (r *replica) receiveSnapshot(c *transport.Conn, h raftstore.SnapshotHeader) error {
	defer c.CloseWith(r.ctx)()
	return r.storage.ReceiveSnapshot(c, h, func() error { return r.group.OfferSnapshot(h.From, h.Term, h.Progress.Applied) })
}

// replicaStorage is a replica's log as its Raft group sees it. The engine reads the
// same files while this node leads, so this type keeps a later leader's writes away
// from them until the engine has let go, and tells the journal what has been applied.
type replicaStorage struct {
	*raftstore.Log
	journal atomic.Pointer[journal] // of the latest term in which this node led
	idle    atomic.Int32            // ticks since the last write
}

// awaitEngine waits until the engine has let go of the partition, which this node has
// ceased to lead.
func (s *replicaStorage) awaitEngine() {
	if j := s.journal.Load(); j != nil {
		<-j.released
	}
}

func (s *replicaStorage) Append(entries []*pb.Entry) error {
	s.idle.Store(0)
	if last, _ := s.LastIndex(); entries[0].GetIndex() <= last {
		s.awaitEngine() // cutting the log closes it
	}
	return s.Log.Append(entries)
}

func (s *replicaStorage) Install(snapshot *pb.Snapshot) error {
	s.awaitEngine()
	return s.Log.Install(snapshot)
}

func (s *replicaStorage) Apply(entries []*pb.Entry, to raftgroup.Position) error {
	j := s.journal.Load()
	if j != nil && to.Term > j.term {
		<-j.released
	}
	if err := s.Log.Apply(entries, to); err != nil || j == nil || to.Term != j.term {
		return err
	}
	bytes := 0
	for _, e := range entries {
		if !raftgroup.IsConfChange(e) {
			bytes += len(e.Data)
		}
	}
	j.advance(to.Index, bytes)
	return nil
}
