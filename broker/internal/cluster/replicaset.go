package cluster

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/reel/reel/broker/internal/catalog"
	"github.com/reel/reel/broker/internal/cluster/raftgroup"
	"github.com/reel/reel/broker/internal/cluster/raftstore"
	"github.com/reel/reel/broker/internal/cluster/transport"
	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

// maxSnapshots is how many snapshots a node sends at once.
const maxSnapshots = 4

// replicaSet gives a node the replicas that the map gives it, and no others.
type replicaSet struct {
	member    *member
	inventory raftstore.Inventory
	sending   chan struct{} // holds a token for each snapshot that is being sent

	// open is replaced, never written to, and only by run.
	open atomic.Pointer[map[uint64]*replica]
	// inSync says that the replicas on the disk are those that are open. Only run uses it.
	inSync bool
}

func newReplicaSet(m *member) *replicaSet {
	s := &replicaSet{member: m, inventory: raftstore.Inventory{Dir: m.node.dir, Logger: m.logger}, sending: make(chan struct{}, maxSnapshots)}
	s.open.Store(&map[uint64]*replica{})
	return s
}

// all returns the replicas by their groups, in a map that must not be changed.
func (s *replicaSet) all() map[uint64]*replica { return *s.open.Load() }

// group returns this node's replica of a Raft group, or nil.
func (s *replicaSet) group(id uint64) *raftgroup.Group {
	if r := s.all()[id]; r != nil {
		return r.group
	}
	return nil
}

func (s *replicaSet) add(replicas ...*replica) {
	open := maps.Clone(s.all())
	for _, r := range replicas {
		open[r.partition().Group] = r
	}
	s.open.Store(&open)
}

// run follows the metadata until the member stops.
func (s *replicaSet) run() {
	m := s.member
	var done *metadata
	for {
		changed := m.meta.changes.Changed()
		var retry <-chan time.Time
		if latest := m.meta.current(); latest != done {
			s.linkPeers(&latest.Roster)
			if err := s.reconcile(latest); err == nil {
				done = latest
			} else {
				m.logger.Error("cannot follow the partition map", "error", err)
				retry = time.After(retryInterval)
			}
		}
		select {
		case <-changed:
		case <-retry:
		case <-m.tasks.Context().Done():
			return
		}
	}
}

// linkPeers links this node to every member, and to no node that has been removed.
func (s *replicaSet) linkPeers(r *roster) {
	for _, node := range r.Members {
		if node.ID != s.member.self.ID {
			s.member.transport.AddPeer(node.ID)
		}
	}
	s.member.transport.RemovePeers(r.removed)
}

// replicaID returns the id that the map gives this node's replica of a partition.
func (s *replicaSet) replicaID(p catalog.Partition) uint64 { return p.ReplicaIDs[s.member.self.Name] }

func (s *replicaSet) reconcile(m *metadata) error {
	mine := map[uint64]catalog.Partition{}
	for p := range m.partitions {
		if nodeOf(s.replicaID(p)) == s.member.self.ID {
			mine[p.Group] = p
		}
	}
	open := maps.Clone(s.all())
	var left []*replica
	for group, r := range open {
		if p := mine[group]; s.replicaID(p) == r.id {
			r.setPartition(p)
		} else {
			left = append(left, r)
			delete(open, group)
		}
	}
	s.open.Store(&open)
	for _, r := range left {
		r.close()
	}
	if len(left) == 0 && len(open) == len(mine) && s.inSync {
		return nil
	}
	s.inSync = false
	records, err := s.removeUnwanted(mine)
	if err != nil {
		return err
	}
	if err := s.createMissing(m, mine, records); err != nil {
		return err
	}
	s.inSync = true
	s.openAll(mine, records)
	return nil
}

// removeUnwanted deletes the stored replicas that are no longer this node's, and returns the rest.
func (s *replicaSet) removeUnwanted(mine map[uint64]catalog.Partition) (map[uint64]raftstore.Record, error) {
	records, err := s.inventory.List()
	if err != nil {
		return nil, err
	}
	var unwanted []raftstore.Record
	for group, r := range records {
		if s.replicaID(mine[group]) != r.ID {
			unwanted = append(unwanted, r)
			delete(records, group)
		}
	}
	return records, s.inventory.Remove(unwanted)
}

// createMissing stores a replica for each partition that has none, and adds it to records.
func (s *replicaSet) createMissing(m *metadata, mine map[uint64]catalog.Partition, records map[uint64]raftstore.Record) error {
	var missing []raftstore.NewReplica
	for group, p := range mine {
		if _, stored := records[group]; stored || s.all()[group] != nil {
			continue
		}
		r := raftstore.NewReplica{Group: group, ID: s.replicaID(p)}
		founder := slices.Contains(p.Founders, r.ID)
		if founder && p.Adopted {
			record, err := s.adopt(p)
			if err == nil {
				records[group] = record
				continue
			} else if !errors.Is(err, wire.ErrNotFound) {
				// Health reports it, the other partitions are served, and the next start tries again.
				s.add(newReplica(s.member, r.ID, p).failed(err))
				continue
			}
		}
		if founder {
			// Each founder must write the same, so the incarnation cannot be random.
			r.Founders = p.Founders
			r.Topic = state.TopicRecord{Name: catalog.PartitionName(p.Topic, p.Number), Options: m.Topics[p.Topic].Options, Incarnation: group}
		}
		missing = append(missing, r)
	}
	created, err := s.inventory.Create(missing)
	for _, r := range created {
		records[r.Group] = r
	}
	return err
}

// adopt turns one of the engine's own topics into a replica.
func (s *replicaSet) adopt(p catalog.Partition) (raftstore.Record, error) {
	name := catalog.PartitionName(p.Topic, p.Number)
	record := raftstore.Record{Group: p.Group, ID: s.replicaID(p)}
	err := s.member.node.dir.ConvertToReplica(s.member.tasks.Context(), name, func(c *state.NodeChange, id state.TopicID, mark state.Mark) error {
		record.Storage = id
		return raftstore.Adopt(c, record, mark)
	})
	if err != nil {
		return record, fmt.Errorf("adopt topic %q: %w", name, err)
	}
	return record, nil
}

// openAll opens the replicas that are not open, several at a time.
func (s *replicaSet) openAll(mine map[uint64]catalog.Partition, records map[uint64]raftstore.Record) {
	var opened []*replica
	var opening errgroup.Group
	opening.SetLimit(16)
	for _, group := range slices.Sorted(maps.Keys(mine)) {
		if s.all()[group] == nil {
			r := newReplica(s.member, records[group].ID, mine[group])
			opened = append(opened, r)
			opening.Go(func() error {
				r.open(records[group])
				return nil
			})
		}
	}
	_ = opening.Wait() // each replica keeps its own error
	s.add(opened...)
}

// receiveSnapshot hands a connection that carries a snapshot to its replica.
func (s *replicaSet) receiveSnapshot(c *transport.Conn) error {
	return raftstore.ServeSnapshot(c, func(h raftstore.SnapshotHeader) error {
		r := s.all()[h.Group]
		if r == nil || r.group == nil || r.id != h.To {
			return fmt.Errorf("replica on node %q: %w", s.member.self.Name, wire.ErrNotFound)
		}
		return r.receiveSnapshot(c, h)
	})
}
