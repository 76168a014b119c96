package interop

import (
	"net"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/stretchr/testify/require"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
)

func TestStockClientsFollowAPartitionToItsNextLeader(t *testing.T) {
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
