package cluster

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/reel/reel/broker/internal/catalog"
	storereplica "github.com/reel/reel/internal/store/replica"
	"github.com/reel/reel/internal/store/state"
)

// The rows that a node keeps for each replica, by its group.
const (
	replicaRows = storereplica.ReplicaRows
	ballotRows  = "ballot/"
)

func groupRow(prefix string, group uint64) string { return fmt.Sprintf("%s%016x", prefix, group) }

type replicaRecord = storereplica.ReplicaRecord

// replica is this node's copy of a partition, and its group's machine.
type replica struct {
	raftLog
	node   *Node
	record replicaRecord // Storage is as it was at the start
	ballot ballot        // likewise
	group  *group        // nil if the replica could not be opened
	broken error         // and why

	ctx  context.Context // ends when the replica closes
	stop context.CancelFunc

	partition atomic.Pointer[catalog.Partition] // as the map last had it
	wake      chan struct{}                     // tells lead that it has changed
	journal   atomic.Pointer[journal]           // of the latest term that this node led
	reign     atomic.Pointer[reign]             // while it serves
	staged    atomic.Pointer[stagedSnapshot]
	receiving atomic.Bool
	idle      atomic.Int32 // ticks since the last write
}

func (n *Node) newReplica(record replicaRecord, p catalog.Partition) *replica {
	r := &replica{node: n, record: record, wake: make(chan struct{}, 1)}
	r.host, r.logger = n.host, n.logger.With("topic", p.Topic, "partition", p.Number)
	r.ctx, r.stop = context.WithCancel(n.ctx)
	r.partition.Store(&p)
	return r
}

// openReplica starts a replica. One that cannot be opened is kept, and reported
// by Health, so that the node's other partitions are served.
func (n *Node) openReplica(record replicaRecord, p catalog.Partition, b ballot) *replica {
	r := n.newReplica(record, p)
	r.ballot = b
	var lead leadership
	if r.broken = r.open(record.Storage); r.broken == nil {
		r.group, r.broken = newGroup(record.Group, record.Seat, r, r.current().Applied, false, groupHost{
			logger: r.logger, clock: n.clock, send: r.send,
			changed: func(s status) { lead.follow(n, s, r.lead) },
		})
	}
	if r.broken != nil {
		r.group = nil
		r.logger.Error("cannot open a replica", "error", r.broken)
	}
	return r
}

// err returns why the replica takes no part, if it does not.
func (r *replica) err() error {
	err := r.broken
	if err == nil {
		err = r.group.health()
	}
	if err == nil || errors.Is(err, errStopped) {
		return nil
	}
	p := r.partition.Load()
	return fmt.Errorf("replica of partition %d of topic %q: %w", p.Number, p.Topic, err)
}

func (r *replica) tick() {
	if r.group == nil {
		return
	}
	p := r.partition.Load()
	r.group.tick(p.Seats[p.Replicas[0]] == r.record.Seat)
	if r.idle.Add(1) == electionTicks && r.files.TryRLock() {
		r.log.Rest()
		r.files.RUnlock()
	}
}

func (r *replica) close() {
	r.stop()
	if r.group != nil {
		r.group.stop()
	}
	r.awaitEngine()
	r.files.Lock()
	defer r.files.Unlock()
	if r.log != nil {
		_ = r.log.Close() // nothing was promised that had not been synced
	}
}

// awaitEngine waits until the engine has let go of the partition, which this node
// has ceased to lead.
func (r *replica) awaitEngine() {
	if j := r.journal.Load(); j != nil {
		<-j.gone
	}
}

func (r *replica) send(e envelope) {
	if e.message.GetType() == pb.MsgSnap {
		r.node.spawn(func() { r.sendSnapshot(e.message) })
	} else {
		r.node.send(e)
	}
}

func (r *replica) InitialState() (*pb.HardState, *pb.ConfState, error) {
	return r.ballot.initialState(r.current().Applied)
}

func (r *replica) saveBallot(b ballot) error {
	var c state.NodeChange
	if err := putJSON(&c, groupRow(ballotRows, r.record.Group), b); err != nil {
		return err
	}
	return r.node.db.CommitNode(&c)
}

func (r *replica) store(entries []*pb.Entry) error {
	r.idle.Store(0)
	if _, last := r.bounds(); entries[0].GetIndex() <= last.Index {
		r.awaitEngine()
		if err := r.cut(entries[0].GetIndex()); err != nil {
			return err
		}
	}
	return r.append(r.ctx, entries)
}

func (r *replica) apply(entries []*pb.Entry, to position) error {
	j := r.journal.Load()
	if j != nil && to.Term > j.term {
		<-j.gone
	}
	if err := r.raftLog.apply(entries, to); err != nil || j == nil || to.Term != j.term {
		return err
	}
	bytes := 0
	for _, e := range entries {
		if !isConfChange(e) {
			bytes += len(e.Data)
		}
	}
	j.advance(to.Index, bytes)
	return nil
}
