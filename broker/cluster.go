package broker

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/reel/reel/broker/internal/catalog"
	"github.com/reel/reel/broker/internal/cluster"
	"github.com/reel/reel/engine"
	"github.com/reel/reel/internal/frameio"
	"github.com/reel/reel/wire"
)

// ClusterOptions make a broker a node of a cluster: see docs/cluster.md. The
// cluster takes over the engine's topics, which from then on can be reached only
// through a broker. Replicas always sync, whatever the engine's SyncInterval.
type ClusterOptions struct {
	// Node is this node's name. Without one the broker stands alone.
	Node string
	// Peers gives the address at which each node, this one included, calls Serve.
	// Clients are sent there too. A cluster's founders must all have the same list.
	Peers map[string]string
	// Secret is what nodes prove to each other that they know. A broker with
	// tokens needs one, of at least 16 bytes.
	Secret string
	// TLS is for connecting to other nodes, if the broker has TLS. By default their
	// certificates are checked against the system's roots.
	TLS *tls.Config
	// Dial makes those connections, over TCP by default.
	Dial func(ctx context.Context, addr string) (net.Conn, error)
}

// startNode returns nil for a broker that stands alone.
func startNode(e *engine.Engine, o *Options, features wire.FeatureSet) (*cluster.Node, error) {
	const minSecretBytes = 16
	c := &o.Cluster
	switch member, err := cluster.IsMember(e); {
	case err != nil:
		return nil, err
	case c.Node == "" && member != "":
		return nil, fmt.Errorf("%w: the directory is that of node %q of a cluster, and can only be served as that node", wire.ErrConflict, member)
	case c.Node == "" && len(c.Peers) > 0:
		return nil, fmt.Errorf("%w cluster options: there are peers, but this node has no name", wire.ErrInvalid)
	case c.Node == "":
		return nil, nil
	case (o.TokenFile != "" || c.Secret != "") && len(c.Secret) < minSecretBytes:
		return nil, fmt.Errorf("%w cluster secret: it must have at least %d bytes, and with tokens there must be one, since a node has every right", wire.ErrInvalid, minSecretBytes)
	}
	var config *tls.Config
	if o.TLS != nil {
		config = cmp.Or(c.TLS, new(tls.Config))
	}
	return cluster.Start(e, cluster.Options{
		Name: c.Node, Peers: c.Peers, Secret: c.Secret, Dial: dialer(c.Dial, config),
		Features: features, Lease: o.Lease, Logger: o.Logger,
	})
}

type dialFunc = func(ctx context.Context, addr string) (net.Conn, error)

// dialer returns dial, or else TCP, under TLS if there is a config.
func dialer(dial dialFunc, config *tls.Config) dialFunc {
	if dial == nil {
		dial = func(ctx context.Context, addr string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", addr)
		}
	}
	if config == nil {
		return dial
	}
	return func(ctx context.Context, addr string) (net.Conn, error) {
		socket, err := dial(ctx, addr)
		if err != nil {
			return nil, err
		}
		config := config.Clone()
		if config.ServerName == "" {
			config.ServerName, _, _ = net.SplitHostPort(addr) // with none, the handshake says so
		}
		stream := tls.Client(socket, config)
		if err := stream.HandshakeContext(ctx); err != nil {
			_ = socket.Close() // err says more
			return nil, err
		}
		return stream, nil
	}
}

// openCatalog returns a broker's catalog, and its node if it is in a cluster.
func openCatalog(e *engine.Engine, o *Options, features wire.FeatureSet) (*catalog.Catalog, *cluster.Node, error) {
	tokens, err := loadTokens(o.TokenFile)
	if err != nil {
		return nil, nil, err
	}
	node, err := startNode(e, o, features)
	if err != nil {
		return nil, nil, err
	}
	options := catalog.Options{Logger: o.Logger, Tokens: tokens, Lease: o.Lease}
	if node != nil {
		options.Cluster = node
	}
	cat, err := catalog.Open(context.Background(), e, options)
	if err != nil && node != nil {
		node.Close()
	}
	return cat, node, err
}

// Health returns nil while the broker can serve: its engine works and, in a
// cluster, it has joined and is in touch with a quorum.
func (b *Broker) Health() error { return b.catalog.Health() }

// divert gives the cluster a connection that is from another node, and reports
// whether nothing is left to do with it.
func (c *conn) divert() bool {
	if c.broker.node == nil || c.inProcess {
		return false
	}
	first := make([]byte, len(cluster.Magic)) // shorter than any frame
	_ = c.stream.SetDeadline(time.Now().Add(c.timeout()))
	_, err := io.ReadFull(c.stream, first)
	_ = c.stream.SetDeadline(time.Time{})
	switch {
	case err != nil:
		c.cut(err)
	case string(first) == cluster.Magic:
		c.broker.node.Accept(c.stream)
		c.end(nil)
	default:
		c.in = frameio.NewReader(rewound{c.stream, io.MultiReader(bytes.NewReader(first), c.stream)}, c.timeout())
		return false
	}
	return true
}

// rewound is a connection with its first bytes put back.
type rewound struct {
	net.Conn
	all io.Reader
}

func (r rewound) Read(p []byte) (int, error) { return r.all.Read(p) }

// onCluster makes a handler of f, which a broker that stands alone cannot serve.
func onCluster(f func(*call, context.Context, *cluster.Node) error) func(*call, context.Context) error {
	return func(c *call, ctx context.Context) error {
		if c.conn.broker.node == nil {
			return fmt.Errorf("%w request %q: this broker is not in a cluster", wire.ErrUnsupported, c.Op)
		}
		return f(c, ctx, c.conn.broker.node)
	}
}

func (c *call) clusterStatus(ctx context.Context, n *cluster.Node) error {
	status, err := n.Status(ctx)
	c.reply.Cluster = &status
	return err
}

func (c *call) addNode(ctx context.Context, n *cluster.Node) error { return n.Add(ctx, c.Node) }

func (c *call) removeNode(ctx context.Context, n *cluster.Node) error {
	return n.Remove(ctx, c.Node.Name)
}

func (c *call) finalize(ctx context.Context, n *cluster.Node) error {
	return n.Finalize(ctx, c.Features)
}

func (c *call) move(ctx context.Context, n *cluster.Node) error {
	if err := n.Move(ctx, c.Topic, c.target.Partitions, c.Layout.On); err != nil {
		return err
	}
	return c.withMap(c.catalog.Map(ctx, c.Topic))
}
