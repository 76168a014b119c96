package client

import (
	"context"

	"github.com/reel/reel/wire"
)

// ClusterStatus is a cluster as one node sees it: ID, From, Leader, MapEpoch,
// Nodes, Features, and the counts Partitions, Leaderless and Moving.
//
// See [wire.ClusterStatus] for details.
type ClusterStatus = wire.ClusterStatus

// NodeStatus describes a member of a cluster: its [Node], and State, Replicas,
// Leads and Features.
//
// See [wire.NodeStatus] for details.
type NodeStatus = wire.NodeStatus

// FeatureStatus describes a feature that touches stored data: its Name, whether it
// is Finalized, and the nodes Lacking it.
//
// See [wire.FeatureStatus] for details.
type FeatureStatus = wire.FeatureStatus

// Cluster describes the cluster, as one of its nodes sees it. This and the other
// calls on a cluster give [ErrUnsupported] on a broker that stands alone.
func (c *Client) Cluster(ctx context.Context) (ClusterStatus, error) {
	reply, err := c.call(ctx, &wire.Request{Op: wire.OpClusterStatus})
	if err != nil {
		return ClusterStatus{}, err
	} else if reply.Cluster == nil {
		return ClusterStatus{}, protocolError("no status of the cluster")
	}
	return *reply.Cluster, nil
}

// AddNode makes room in the cluster for a node, which is then started on an empty
// directory. Partitions that are short of replicas get one there.
func (c *Client) AddNode(ctx context.Context, name, addr string) error {
	if err := wire.CheckName("node", name); err != nil {
		return err
	}
	_, err := c.call(ctx, &wire.Request{Op: wire.OpAddNode, Node: wire.Node{Name: name, Addr: addr}})
	return err
}

// RemoveNode begins to take a node, up or down, out of the cluster. Once its
// replicas have moved to the others, [Client.Cluster] no longer lists it.
func (c *Client) RemoveNode(ctx context.Context, name string) error {
	_, err := c.callOnce(ctx, &wire.Request{Op: wire.OpRemoveNode, Node: wire.Node{Name: name}})
	return err
}

// Finalize has the cluster use features from now on. It cannot be undone, and
// gives [ErrUnsupported] while any node, even one that is down, lacks one of them.
func (c *Client) Finalize(ctx context.Context, features ...Feature) error {
	_, err := c.call(ctx, &wire.Request{Op: wire.OpFinalize, Features: features})
	return err
}

// Move begins to move the handle's partitions to the named nodes, of which the
// first will lead them. Offsets and cursors are kept, and producers and consumers
// follow. The cluster carries the move through, across restarts; it has ended
// when the map's MovingTo is empty.
func (t *Topic) Move(ctx context.Context, to ...string) (TopicMap, error) {
	req := t.scope.request(wire.OpMove)
	req.Layout.On = to
	_, m, err := t.client().callForMap(ctx, req)
	return m, err
}
