package cluster

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

// identity is who a node is. It is stored when the node first joins.
type identity struct {
	Name string `json:"name"`
	ID   uint64 `json:"id"`
	// Store is random. It tells a node that has lost its directory, and so the
	// promises that it made, from one that has not.
	Store string `json:"store"`
	// Cluster is empty while the cluster has no id yet. Founders stands in for it then.
	Cluster  string      `json:"cluster"`
	Founders []wire.Node `json:"founders"`
}

// founders returns the list with which this node would found a cluster.
func (o *Options) founders() (nodes []wire.Node) {
	for _, name := range slices.Sorted(maps.Keys(o.Peers)) {
		nodes = append(nodes, wire.Node{Name: name, Addr: o.Peers[name]})
	}
	return nodes
}

func (n *Node) hello(why purpose) hello {
	h := hello{Purpose: why, Addr: n.options.Peers[n.options.Name], Features: n.options.Features}
	if h.Name = n.options.Name; n.joined() {
		h.identity = n.self
		if id := n.metadata().Roster.Cluster; id != "" {
			h.Cluster = id
		}
	}
	return h
}

// checkHello decides whether to talk to a node that knows the secret.
func (n *Node) checkHello(h *hello) error {
	self := n.hello("")
	switch {
	case h.To != self.Name:
		return fmt.Errorf("%w: this is node %q, not %q", wire.ErrConflict, self.Name, h.To)
	case h.Purpose == forProbe:
		return nil
	case !n.joined():
		return fmt.Errorf("%w: node %q has yet to join a cluster", wire.ErrUnavailable, self.Name)
	case h.Cluster != "" && self.Cluster != "" && h.Cluster != self.Cluster:
		return fmt.Errorf("%w: node %q belongs to cluster %s, and node %q to cluster %s", wire.ErrConflict, h.Name, h.Cluster, self.Name, self.Cluster)
	case !slices.Equal(h.Founders, self.Founders):
		return errFounders(h.Name, h.Founders, self.Name, self.Founders)
	case h.ToStore != "" && h.ToStore != self.Store:
		return errLostStore(self.Name)
	case h.ID == 0 || h.ID == self.ID || h.ID != nodeOf(h.ID):
		return fmt.Errorf("%w: node %q has the id %d", wire.ErrConflict, h.Name, h.ID)
	}
	r := &n.metadata().Roster
	// An id above the last is that of a member of which this node has yet to hear.
	if m := r.numbered(h.ID); m == nil && h.ID <= r.LastNode {
		return errRemoved(h.Name)
	} else if m != nil && m.Store != "" && m.Store != h.Store {
		return errLostStore(h.Name)
	}
	return r.checkFeatures(h.Name, h.Features)
}

func errFounders(a string, ofA []wire.Node, b string, ofB []wire.Node) error {
	list := func(nodes []wire.Node) (peers []string) {
		for _, node := range nodes {
			peers = append(peers, node.Name+"="+node.Addr)
		}
		return peers
	}
	return fmt.Errorf("%w: node %q is of a cluster founded by %q, and node %q of one founded by %q", wire.ErrConflict, a, list(ofA), b, list(ofB))
}

func errLostStore(name string) error {
	return fmt.Errorf("%w: node %q does not have the directory with which it joined: remove it from the cluster, add it again, and start it on an empty one", wire.ErrConflict, name)
}

func errRemoved(name string) error {
	return fmt.Errorf("%w: node %q has been removed from the cluster: to bring it back, add it, and start it on an empty directory", wire.ErrConflict, name)
}

// probeReply is what a node tells one that has yet to join.
type probeReply struct {
	Joined bool   `json:"joined"`
	Roster roster `json:"roster"`
}

func (n *Node) probeReply() probeReply {
	if n.joined() {
		return probeReply{true, n.metadata().Roster}
	}
	return probeReply{Roster: roster{Founders: n.options.founders()}}
}

// join gives a node with no identity one, by joining the cluster that its peers
// are in or by founding it with them. It tries until it can.
func (n *Node) join(ctx context.Context) (identity, error) {
	for {
		r, err := n.findCluster(ctx)
		if err == nil {
			return n.enrol(r)
		}
		n.setTrouble(err)
		if err := sleep(ctx, tick); err != nil {
			return identity{}, err
		}
	}
}

// findCluster returns a roster in which this node has a place that is still free.
func (n *Node) findCluster(ctx context.Context) (*roster, error) {
	name, founders := n.options.Name, n.options.founders()
	replies, errs := make([]probeReply, len(founders)), make([]error, len(founders))
	var wg sync.WaitGroup
	for i, node := range founders {
		if replies[i] = n.probeReply(); node.Name != name {
			wg.Go(func() { replies[i], errs[i] = n.probe(ctx, node) })
		}
	}
	wg.Wait()

	var obstacle error
	willing, exists := 0, false
	for i, reply := range replies {
		r := &reply.Roster
		m := r.named(name)
		exists = exists || reply.Joined
		switch {
		case errs[i] != nil:
			if obstacle == nil {
				obstacle = errs[i]
			}
		case r.Cluster == "" && len(r.Founders) > 0 && !slices.Equal(r.Founders, founders):
			obstacle = errFounders(name, founders, founders[i].Name, r.Founders)
		case !reply.Joined:
			willing++
		case m == nil || m.Leaving:
			obstacle = fmt.Errorf("%w: node %q is not a member of the cluster of node %q: add it there", wire.ErrNotFound, name, founders[i].Name)
		case m.Store != "":
			return nil, errLostStore(name)
		default:
			return r, r.checkFeatures(name, n.options.Features)
		}
	}
	// Alone, a node that has lost its directory could not tell that it had.
	if !exists && willing > len(founders)/2 {
		return &foundingMetadata(founders).Roster, nil
	}
	return nil, fmt.Errorf("node %q is waiting to join a cluster: %w", name, obstacle)
}

func (n *Node) probe(ctx context.Context, node wire.Node) (probeReply, error) {
	c, err := n.dialMember(ctx, member{Node: node}, forProbe)
	if err != nil {
		return probeReply{}, err
	}
	defer func() { _ = c.Close() }()
	defer c.closeWith(ctx)()
	c.allow(handshakeTimeout)
	return readJSON[probeReply](c, maxFrameBytes)
}

// enrol stores this node's identity and, if it is a founder, the first metadata.
func (n *Node) enrol(r *roster) (identity, error) {
	self := identity{Name: n.options.Name, ID: r.named(n.options.Name).ID, Store: rand.Text(), Cluster: r.Cluster, Founders: r.Founders}
	var c state.NodeChange
	err := putJSON(&c, identityRow, self)
	if err == nil && self.ID <= uint64(len(r.Founders)) {
		err = foundMetadata(&c, r.Founders)
	}
	if err == nil {
		err = n.host.MarkReplicated()
	}
	if err == nil {
		err = n.db.CommitNode(&c)
	}
	return self, err
}

// registration returns this node's entry in the roster as it should be.
func (n *Node) registration(old member) member {
	old.Addr, old.PulsarAddr = n.options.Peers[n.self.Name], *n.pulsarAddr.Load()
	old.Store, old.Features, old.Lease = n.self.Store, n.options.Features, n.options.Lease
	return old
}

// register brings this node's entry in the roster up to date. The last founder
// to do so finalizes the features that all of them have.
func (n *Node) register(m *metadata, e *edit) error {
	r := m.Roster.clone()
	self := r.numbered(n.self.ID)
	if self == nil {
		return errRemoved(n.self.Name)
	} else if self.Store != "" && self.Store != n.self.Store {
		return errLostStore(n.self.Name)
	} else if err := r.checkFeatures(n.self.Name, n.options.Features); err != nil {
		return err
	}
	if want := n.registration(*self); !want.equal(*self) {
		*self, e.Roster = want, r
	}
	if r.Cluster == "" {
		r.Cluster, e.Roster = rand.Text(), r
	}
	if r.Finalized == nil && r.find(func(m member) bool { return m.Store == "" }) == nil {
		r.Finalized, e.Roster = self.Features.Where(func(f wire.Feature) bool { return touchesData(f) && r.lacking(f) == nil }), r
	}
	return nil
}

func (m member) equal(o member) bool {
	return m.Node == o.Node && m.Store == o.Store && m.Lease == o.Lease && slices.Equal(m.Features, o.Features)
}

// touchesData reports whether a feature leaves something in a partition that
// each of its replicas must understand. One that is unknown is taken to.
func touchesData(f wire.Feature) bool {
	return f != wire.FeatureResetNotify && f != wire.FeatureRangeAcks && f != wire.FeaturePartitionMap
}
