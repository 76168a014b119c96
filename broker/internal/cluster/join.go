package cluster

// A node with an empty directory cannot tell whether it is to found a cluster, has been
// added to one, or is a member that has lost its disk. The last must not come back under
// its old id, since it has forgotten its votes. So it first probes its peers, and takes an
// identity only if the roster has a place for it that no directory has taken yet.

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/reel/reel/broker/internal/cluster/raftstore"
	"github.com/reel/reel/broker/internal/cluster/tasks"
	"github.com/reel/reel/broker/internal/cluster/transport"
	"github.com/reel/reel/engine"
	storereplica "github.com/reel/reel/internal/store/replica"
	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

// identityRow is the node's row that holds its [transport.Identity].
const identityRow = "identity"

func readIdentity(db *state.DB) (transport.Identity, error) {
	return raftstore.GetRow[transport.Identity](db, identityRow)
}

// founders returns the list with which this node would found a cluster.
func (o *Options) founders() (nodes []wire.Node) {
	for _, name := range slices.Sorted(maps.Keys(o.Peers)) {
		nodes = append(nodes, wire.Node{Name: name, Addr: o.Peers[name]})
	}
	return nodes
}

// checkHello decides whether to talk to a node that knows the secret. m is nil if this node
// has yet to join.
func checkHello(o *Options, m *member, h *transport.Hello) error {
	self := o.hello(transport.Identity{})
	if m != nil {
		self = m.hello()
	}
	switch {
	case h.To != self.Name:
		return fmt.Errorf("%w: this is node %q, not %q", wire.ErrConflict, self.Name, h.To)
	case h.Purpose == transport.ForProbe:
		return nil
	case m == nil:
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
	r := &m.meta.current().Roster
	if r.removed(h.ID) {
		return errRemoved(h.Name)
	} else if node := r.byID(h.ID); node != nil && node.Store != "" && node.Store != h.Store {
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

func newProbeReply(o *Options, m *member) probeReply {
	if m != nil {
		return probeReply{true, m.meta.current().Roster}
	}
	return probeReply{Roster: roster{Founders: o.founders()}}
}

// joiner gives a node its identity.
type joiner struct {
	options *Options
	dir     storereplica.Replication[*engine.Topic]
}

// join joins the cluster that the node's peers are in, or founds it with them. It tries
// until it can, and reports why each try failed.
func (j joiner) join(ctx context.Context, report func(error)) (transport.Identity, error) {
	for {
		r, err := j.findCluster(ctx)
		if err == nil {
			return j.enrol(r)
		}
		report(err)
		if err := tasks.Sleep(ctx, tick); err != nil {
			return transport.Identity{}, err
		}
	}
}

// findCluster returns a roster in which this node has a place that is still free.
func (j joiner) findCluster(ctx context.Context) (*roster, error) {
	name, founders := j.options.Name, j.options.founders()
	replies, errs := make([]probeReply, len(founders)), make([]error, len(founders))
	var wg sync.WaitGroup
	for i, node := range founders {
		replies[i] = newProbeReply(j.options, nil)
		if node.Name != name {
			wg.Go(func() { replies[i], errs[i] = j.probe(ctx, node) })
		}
	}
	wg.Wait()

	var obstacle error
	willing, exists := 0, false
	for i, reply := range replies {
		r := &reply.Roster
		m := r.byName(name)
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
			return r, r.checkFeatures(name, j.options.Features)
		}
	}
	// Alone, a node that has lost its directory could not tell that it had.
	if !exists && willing > len(founders)/2 {
		return &foundingMetadata(founders).Roster, nil
	}
	return nil, fmt.Errorf("node %q is waiting to join a cluster: %w", name, obstacle)
}

func (j joiner) probe(ctx context.Context, node wire.Node) (probeReply, error) {
	h := j.options.hello(transport.Identity{})
	h.Purpose, h.To = transport.ForProbe, node.Name
	c, err := j.options.network().Connect(ctx, node.Addr, h)
	if err != nil {
		return probeReply{}, err
	}
	defer func() { _ = c.Close() }()
	defer c.CloseWith(ctx)()
	c.SetTimeout(transport.HandshakeTimeout)
	return transport.ReadJSON[probeReply](c, transport.MaxFrameBytes)
}

// enrol stores this node's identity and, if it is a founder, the first metadata.
func (j joiner) enrol(r *roster) (transport.Identity, error) {
	self := transport.Identity{Name: j.options.Name, ID: r.byName(j.options.Name).ID, Store: rand.Text(), Cluster: r.Cluster, Founders: r.Founders}
	var c state.NodeChange
	err := raftstore.PutRow(&c, identityRow, self)
	if err == nil && self.ID <= uint64(len(r.Founders)) {
		first := foundingMetadata(r.Founders)
		err = raftstore.BootstrapMetaLog(&c, first.voters(), first)
	}
	if err == nil {
		err = j.dir.MarkReplicated()
	}
	if err == nil {
		err = j.dir.DB().CommitNode(&c)
	}
	return self, err
}
