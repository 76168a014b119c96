package cluster

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/reel/reel/broker/internal/catalog"
	"github.com/reel/reel/engine"
	"github.com/reel/reel/wire"
)

// The exported methods in this file implement catalog.Directory, which has their contracts.
var _ catalog.Directory = (*Node)(nil)

// Lookup returns a topic's entry.
func (n *Node) Lookup(topic string) *catalog.Entry { return n.metadata().Topics[topic] }

// Topics returns the names of the topics.
func (n *Node) Topics() []string { return slices.Sorted(maps.Keys(n.metadata().Topics)) }

// Epoch returns the epoch of the map.
func (n *Node) Epoch() uint64 { return n.metadata().Epoch }

// Usable reports whether a feature is finalized, or needs no finalizing.
func (n *Node) Usable(feature string) bool {
	return !touchesData(wire.Feature(feature)) || n.metadata().Roster.Finalized.Has(wire.Feature(feature))
}

// Self returns this node.
func (n *Node) Self() wire.Node {
	return wire.Node{Name: n.options.Name, Addr: n.options.Peers[n.options.Name], PulsarAddr: *n.pulsarAddr.Load()}
}

// Nodes returns the members.
func (n *Node) Nodes() (nodes []wire.Node) {
	for _, m := range n.metadata().Roster.Members {
		nodes = append(nodes, m.Node)
	}
	return nodes
}

// Place chooses homes for new partitions.
func (n *Node) Place(others []catalog.Home, count int, l wire.Layout) ([]catalog.Home, error) {
	m := n.metadata()
	return newPlanner(m, &m.Roster, n.up).place(others, count, l)
}

// Update changes a topic's entry, and gives new partitions a moment to elect leaders.
func (n *Node) Update(ctx context.Context, topic string, f func(*catalog.Entry) (*catalog.Entry, error)) (next *catalog.Entry, err error) {
	var fresh []catalog.Partition
	_, err = n.edit(ctx, func(m *metadata, e *edit) (err error) {
		fresh = nil
		if next, err = f(m.Topics[topic]); err != nil || next == m.Topics[topic] {
			return err
		}
		if e.Topics[topic] = next; next != nil {
			fresh = e.numberGroups(m, topic)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for _, p := range fresh {
		_, _ = n.awaitLeader(ctx, p) // the topic exists either way
	}
	return next, nil
}

// numberGroups gives an id to each partition of a topic that has none, and returns those.
func (e *edit) numberGroups(m *metadata, topic string) (fresh []catalog.Partition) {
	entry := e.Topics[topic]
	for i := range entry.Homes {
		if entry.Homes[i].Group == 0 {
			if e.Roster == nil {
				e.Roster = m.Roster.clone()
			}
			e.Roster.LastGroup = max(e.Roster.LastGroup, metaGroup) + 1
			entry.Homes[i].Group = e.Roster.LastGroup
			fresh = append(fresh, entry.Partition(topic, i))
		}
	}
	return fresh
}

// Leader returns the node that serves a partition, if one says that it does.
func (n *Node) Leader(p catalog.Partition) wire.Node {
	if m := n.leader(p); m != nil {
		return m.Node
	}
	return wire.Node{}
}

func (n *Node) leader(p catalog.Partition) *member {
	latest := (*n.claims.Load())[p.Group]
	var id uint64
	if latest != 0 {
		id = n.self.ID
	}
	for _, other := range *n.peers.Load() {
		if term := other.claim(p.Group); term > latest {
			latest, id = term, other.id
		}
	}
	return n.metadata().Roster.numbered(id)
}

// checkQuorum gives [wire.ErrUnavailable] if too few of a partition's replicas are
// up for it to have a leader.
func (n *Node) checkQuorum(p catalog.Partition) error {
	roster := &n.metadata().Roster
	down := slices.DeleteFunc(slices.Clone(p.Replicas), func(node string) bool {
		m := roster.named(node)
		return m != nil && n.up(*m)
	})
	// During a move the voters may be others, and at the start none has been heard yet.
	if 2*len(down) < len(p.Replicas) || len(down) == 0 || len(p.MovingTo) > 0 || n.clock() < linkTimeout {
		return nil
	}
	return fmt.Errorf("%w: partition %d of topic %q has no quorum: of its replicas %q, node %q cannot reach %q",
		wire.ErrUnavailable, p.Number, p.Topic, p.Replicas, n.options.Name, down)
}

// awaitLeader waits for a partition to be served, unless there is no hope of that.
func (n *Node) awaitLeader(ctx context.Context, p catalog.Partition) (*member, error) {
	for timeout := time.After(patience); ; {
		changed := n.Changed()
		if m := n.leader(p); m != nil {
			return m, nil
		}
		p, exists := n.metadata().latest(p)
		if !exists {
			return nil, fmt.Errorf("topic %q: %w", p.Topic, wire.ErrNotFound)
		} else if err := n.checkQuorum(p); err != nil {
			return nil, err
		}
		select {
		case <-changed:
		case <-timeout:
			return nil, fmt.Errorf("%w: partition %d of topic %q has no leader", wire.ErrUnavailable, p.Number, p.Topic)
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// Serve returns a partition's topic while no other node can be its leader, so
// what is read from it is never stale.
func (n *Node) Serve(ctx context.Context, p catalog.Partition) (*engine.Topic, error) {
	reign, err := n.reignOver(ctx, p)
	if err != nil {
		return nil, err
	}
	return reign.topic, nil
}

func (n *Node) reignOver(ctx context.Context, p catalog.Partition) (*reign, error) {
	if r := n.replica(p.Group); r != nil {
		// On a busy machine the answer to a heartbeat may be just late.
		for waited := time.Duration(0); waited < readLease; waited += tick / 4 {
			reign := r.reign.Load()
			if reign == nil {
				break
			} else if r.group.confirmed(reign.term, readLease) {
				return reign, nil
			} else if err := sleep(ctx, tick/4); err != nil {
				return nil, err
			}
		}
	}
	return nil, n.errNotLeader(p)
}

func (n *Node) errNotLeader(p catalog.Partition) error {
	refusal := &wire.NotLeaderError{Topic: p.Topic, Partition: p.Number}
	if leader := n.Leader(p); leader.Name != "" && leader.Name != n.options.Name {
		refusal.Leader = leader
	} else if err := n.checkQuorum(p); err != nil {
		return err
	}
	return refusal
}

// MayRenew reports whether a quorum has lately confirmed this node as the leader.
func (n *Node) MayRenew(p catalog.Partition) bool {
	if r := n.replica(p.Group); r != nil {
		reign := r.reign.Load()
		return reign != nil && r.group.confirmed(reign.term, renewWindow)
	}
	return false
}

// Health returns nil while this node is in touch with a quorum, and none of its
// replicas has failed.
func (n *Node) Health() error {
	if err := n.engine.Err(); err != nil {
		return err
	}
	if !n.joined() || n.leaderless.Load() >= 0 {
		return n.errNoQuorum()
	}
	if err := n.trouble.Load(); err != nil && *err != nil {
		return *err
	}
	if self := n.metadata().Roster.numbered(n.self.ID); self == nil || !self.equal(n.registration(*self)) {
		return fmt.Errorf("%w: node %q has yet to register", wire.ErrUnavailable, n.self.Name)
	}
	var failures []error
	for _, r := range *n.replicas.Load() {
		failures = append(failures, r.err())
	}
	return errors.Join(failures...)
}

// Property returns a shared value.
func (n *Node) Property(ctx context.Context, key string) ([]byte, error) {
	if err := n.Refresh(ctx); err != nil {
		return nil, err
	}
	if value := n.metadata().Properties[key]; value != nil {
		return slices.Clone(value), nil
	}
	return nil, fmt.Errorf("property %q: %w", key, wire.ErrNotFound)
}

// Properties returns the shared values whose keys start with prefix.
func (n *Node) Properties(ctx context.Context, prefix string) (map[string][]byte, error) {
	if err := n.Refresh(ctx); err != nil {
		return nil, err
	}
	values := map[string][]byte{}
	for key, value := range n.metadata().Properties {
		if strings.HasPrefix(key, prefix) {
			values[key] = slices.Clone(value)
		}
	}
	return values, nil
}

// UpdateProperty changes a shared value.
func (n *Node) UpdateProperty(ctx context.Context, key string, f func([]byte) ([]byte, error)) error {
	_, err := n.edit(ctx, func(m *metadata, e *edit) error {
		old := m.Properties[key]
		value, err := f(old)
		if (value == nil) != (old == nil) || !slices.Equal(value, old) {
			e.Properties = map[string][]byte{key: value}
		}
		return err
	})
	return err
}
