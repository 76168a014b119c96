package interop

import (
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/stretchr/testify/require"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
)

// startCluster returns the nodes a, b and c, and their native addresses.
func startCluster(t *testing.T) (map[string]*server, map[string]string) {
	t.Parallel()
	peers, listeners, nodes := map[string]string{}, map[string]net.Listener{}, map[string]*server{}
	for _, name := range []string{"a", "b", "c"} {
		listeners[name] = must(net.Listen("tcp", "127.0.0.1:0"))(t)
		peers[name] = listeners[name].Addr().String()
	}
	for name, l := range listeners {
		nodes[name] = startNode(t, broker.Options{Cluster: broker.ClusterOptions{Node: name, Peers: peers}}, l)
	}
	for _, s := range nodes {
		for s.broker.Health() != nil {
			require.NoError(t, s.ctx.Err())
			time.Sleep(10 * time.Millisecond)
		}
	}
	return nodes, peers
}

// counted counts the connections that it accepts.
type counted struct {
	net.Listener
	n atomic.Int32
}

func (l *counted) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	l.n.Add(1)
	return c, err
}

func TestStockClientsReachEveryNodeThroughAProxy(t *testing.T) {
	nodes, peers := startCluster(t)
	s := nodes["a"]
	native := must(client.Dial(s.ctx, peers["a"], client.Options{}))(t)
	must(native.TopicWith(s.ctx, topic, client.TopicOptions{}, client.Layout{Partitions: 3}))(t)
	for slices.ContainsFunc(must(native.Cluster(s.ctx))(t).Nodes, func(n client.NodeStatus) bool { return n.PulsarAddr == "" }) {
		time.Sleep(10 * time.Millisecond)
	}
	require.NoError(t, native.Close())
	proxy := must(broker.NewProxy(broker.ProxyOptions{Nodes: []string{peers["a"]}}))(t)
	t.Cleanup(func() {
		if err := proxy.Close(); err != nil {
			t.Error(err)
		}
	})
	l := &counted{Listener: must(net.Listen("tcp", "127.0.0.1:0"))(t)}
	go proxy.ServePulsar(l) //nolint:errcheck // a client that cannot connect fails the test

	stock := s.connect(pulsar.ClientOptions{URL: "pulsar://" + l.Addr().String()})
	c := s.consumer(stock, pulsar.ConsumerOptions{})
	s.publish(s.producer(stock, pulsar.ProducerOptions{}), 0, 30)
	partitions := map[string]bool{}
	for range 30 {
		partitions[s.receive(c).Topic()] = true
	}
	require.Len(t, partitions, 3)
	require.GreaterOrEqual(t, int(l.n.Load()), 4, "one connection for lookups, and one for each leader")
}

func TestStockClientsFollowAPartitionToItsNextLeader(t *testing.T) {
	nodes, peers := startCluster(t)

	// The client knows only a node that does not lead the topic.
	s := nodes["a"]
	native := must(client.Dial(s.ctx, peers["a"], client.Options{}))(t)
	must(native.TopicWith(s.ctx, topic, client.TopicOptions{}, client.Layout{Replicas: 3, On: []string{"b"}}))(t)
	require.NoError(t, native.Close())
	admin, _ := s.admin()
	require.NoError(t, admin.Namespaces().SetDeduplicationStatus("public/default", true))

	stock, o := s.stock(), inBatches(5)
	o.SendTimeout = -1
	p, c := s.producer(stock, o), s.consumer(stock, pulsar.ConsumerOptions{AckWithResponse: true})
	s.publish(p, 0, 10)
	require.NoError(t, c.AckCumulative(s.expect(c, 0, 10)[9]))
	nodes["b"].stop()
	s.publish(p, 10, 20)
	s.expect(c, 10, 20)
}
