package cluster

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/reel/reel/broker/internal/catalog"
	storereplica "github.com/reel/reel/internal/store/replica"
	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

// keepReplicas gives this node the replicas that the map gives it, and no others.
func (n *Node) keepReplicas() {
	var done *metadata
	for {
		edited := n.edited.Changed()
		var retry <-chan time.Time
		if m := n.metadata(); m != done {
			n.keepPeers(&m.Roster)
			if err := n.reconcile(m); err == nil {
				done = m
			} else {
				n.logger.Error("cannot follow the partition map", "error", err)
				retry = time.After(silence)
			}
		}
		select {
		case <-edited:
		case <-retry:
		case <-n.ctx.Done():
			return
		}
	}
}

func (n *Node) reconcile(m *metadata) error {
	mine := map[uint64]catalog.Partition{}
	for p := range m.partitions {
		if nodeOf(p.Seats[n.self.Name]) == n.self.ID {
			mine[p.Group] = p
		}
	}
	replicas := maps.Clone(*n.replicas.Load())
	var left []*replica
	for group, r := range replicas {
		if p, ok := mine[group]; !ok || p.Seats[n.self.Name] != r.record.Seat {
			left = append(left, r)
			delete(replicas, group)
		} else if old := r.partition.Swap(&p); !slices.Equal(old.Replicas, p.Replicas) || !slices.Equal(old.MovingTo, p.MovingTo) {
			poke(r.wake)
		}
	}
	n.replicas.Store(&replicas)
	for _, r := range left {
		r.close()
	}
	if len(left) == 0 && len(replicas) == len(mine) && n.swept {
		return nil
	}
	n.swept = false
	records, err := n.sweep(mine)
	if err != nil {
		return err
	}
	if err := n.create(m, mine, records); err != nil {
		return err
	}
	n.swept = true
	return n.openAll(mine, records)
}

// sweep deletes the stored replicas that are no longer this node's, and returns the rest.
func (n *Node) sweep(mine map[uint64]catalog.Partition) (map[uint64]replicaRecord, error) {
	rows, err := n.db.NodeRows(replicaRows)
	if err != nil {
		return nil, err
	}
	kept := map[uint64]replicaRecord{}
	var c state.NodeChange
	var discarded []state.TopicID
	for row := range rows {
		var record replicaRecord
		if err := getJSON(rows, row, &record); err != nil {
			return nil, err
		}
		if mine[record.Group].Seats[n.self.Name] == record.Seat {
			kept[record.Group] = record
			continue
		}
		c.Delete(row)
		c.Delete(groupRow(ballotRows, record.Group))
		c.Discard(record.Storage)
		discarded = append(discarded, record.Storage)
	}
	if err := n.db.CommitNode(&c); err != nil {
		return nil, err
	}
	for _, id := range discarded {
		n.removeFiles(id)
	}
	return kept, nil
}

// removeFiles removes what has been discarded. If it cannot, the next start does.
func (n *Node) removeFiles(id state.TopicID) {
	if err := n.host.RemoveFiles(id); err != nil {
		n.logger.Warn("cannot remove a replica's files", "error", err)
	}
}

// create stores a replica for each partition that has none, and adds it to records.
func (n *Node) create(m *metadata, mine map[uint64]catalog.Partition, records map[uint64]replicaRecord) error {
	if len(records) == len(mine) {
		return nil
	}
	id, err := n.host.Reserve(len(mine) - len(records))
	if err != nil {
		return err
	}
	var c state.NodeChange
	for group, p := range mine {
		if _, ok := records[group]; ok || n.replica(group) != nil {
			continue
		}
		record := replicaRecord{Group: group, Seat: p.Seats[n.self.Name], Storage: id}
		id++
		founder := slices.Contains(p.Founders, record.Seat)
		if founder && p.Adopted {
			if records[group], err = n.takeOver(p, record); err == nil {
				continue
			} else if !errors.Is(err, wire.ErrNotFound) {
				n.keepBroken(record, p, err)
				continue
			}
		}
		var rows state.Change
		var start progress
		if founder {
			start.Applied = founding(p.Founders)
			start.Base = start.Applied.point
			// Each founder must write the same, so the incarnation cannot be random.
			rows.SetTopic(state.TopicRecord{Name: catalog.PartitionName(p.Topic, p.Number), Options: m.Topics[p.Topic].Options, Incarnation: group})
		}
		if err := addReplica(&c, record, &rows, start); err != nil {
			return err
		}
		records[group] = record
	}
	return n.db.CommitNode(&c)
}

// keepBroken stands in for a topic that could not be adopted, so that Health reports
// it and the node's other partitions are served. The next start tries again.
func (n *Node) keepBroken(record replicaRecord, p catalog.Partition, err error) {
	r := n.newReplica(record, p)
	r.broken = err
	r.logger.Error("cannot open a replica", "error", err)
	replicas := maps.Clone(*n.replicas.Load())
	replicas[record.Group] = r
	n.replicas.Store(&replicas)
}

func addReplica(c *state.NodeChange, record replicaRecord, rows *state.Change, p progress) error {
	return errors.Join(p.addTo(rows), c.Include(record.Storage, rows), putJSON(c, groupRow(replicaRows, record.Group), record))
}

func (n *Node) openAll(mine map[uint64]catalog.Partition, records map[uint64]replicaRecord) error {
	rows, err := n.db.NodeRows(ballotRows)
	if err != nil {
		return err
	}
	replicas := maps.Clone(*n.replicas.Load())
	groups := slices.DeleteFunc(slices.Sorted(maps.Keys(mine)), func(group uint64) bool { return replicas[group] != nil })
	opened := make([]*replica, len(groups))
	var g errgroup.Group
	g.SetLimit(16)
	for i, group := range groups {
		g.Go(func() error {
			var b ballot
			err := getJSON(rows, groupRow(ballotRows, group), &b)
			if err == nil {
				opened[i] = n.openReplica(records[group], mine[group], b)
			}
			return err
		})
	}
	err = g.Wait()
	for _, r := range opened {
		if r != nil {
			replicas[r.record.Group] = r
		}
	}
	n.replicas.Store(&replicas)
	return err
}

// adoptTopics enters in the map the topics that this directory had before it was a
// node's. Each partition begins as a group of one, and then moves to as many nodes
// as a new one would have.
func (n *Node) adoptTopics(ctx context.Context) error {
	local, err := catalog.Alone(ctx, n.engine)
	if err != nil {
		return err
	}
	properties, err := local.Properties(ctx, "")
	if err != nil || len(local.Topics())+len(properties) == 0 {
		return err
	}
	_, err = n.edit(ctx, func(m *metadata, e *edit) error {
		plan := newPlanner(m, &m.Roster, n.up)
		e.Properties = maps.Clone(properties)
		maps.DeleteFunc(e.Properties, func(key string, _ []byte) bool { return m.Properties[key] != nil })
		for _, topic := range local.Topics() {
			entry := local.Lookup(topic)
			if other := m.Topics[topic]; other != nil || entry == nil {
				if other != nil && (!other.Homes[0].Adopted || other.Homes[0].Founders[0] != n.self.ID) {
					n.logger.Error("a topic of this directory stays out of the cluster, which has another of its name", "topic", topic)
				}
				continue
			}
			entry = entry.Clone()
			for i := range entry.Homes {
				self := []string{n.self.Name}
				h := catalog.Home{
					Adopted: true, Copies: defaultCopies, Replicas: self,
					Seats: map[string]uint64{n.self.Name: n.self.ID}, Founders: []uint64{n.self.ID},
				}
				if to := plan.fill(self, h.Copies); len(to) > 1 {
					h = plan.move(h, to)
				}
				entry.Homes[i] = h
			}
			e.Topics[topic] = entry
			e.numberGroups(m, topic)
		}
		return nil
	})
	for key := range properties {
		if err == nil {
			err = local.UpdateProperty(ctx, key, func([]byte) ([]byte, error) { return nil, nil })
		}
	}
	return err
}

// takeOver turns one of the engine's own topics into a replica. All that it holds
// stands for the group's first entries.
func (n *Node) takeOver(p catalog.Partition, record replicaRecord) (replicaRecord, error) {
	name := catalog.PartitionName(p.Topic, p.Number)
	err := n.host.ConvertToReplica(n.ctx, name, func(c *state.NodeChange, id state.TopicID, mark state.Mark) error {
		start := progress{Applied: founding(p.Founders), Extent: storereplica.Extent{Start: mark.Start, End: mark.Synced, Time: mark.Time}}
		start.Applied.Index++ // it has been served before, so clients may hold leases
		start.Base, record.Storage = start.Applied.point, id
		return addReplica(c, record, new(state.Change), start)
	})
	if err != nil {
		return record, fmt.Errorf("adopt topic %q: %w", name, err)
	}
	return record, nil
}
