package broker_test

import (
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	"github.com/reel/reel/engine"
	"github.com/reel/reel/internal/env"
	bt "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/internal/vfs/memfs"
	"github.com/reel/reel/wire"
)

func TestNodesAndAProxySpeakTLS(t *testing.T) {
	issuer := httptest.NewTLSServer(nil) // for its certificate, and a client that trusts it
	defer issuer.Close()
	transport, _ := issuer.Client().Transport.(*http.Transport)
	trust := transport.TLSClientConfig
	listeners, peers := map[string]net.Listener{}, map[string]string{}
	for _, name := range []string{"a", "b"} {
		listeners[name] = loopback(t)
		peers[name] = listeners[name].Addr().String()
	}
	var b *broker.Broker
	for name, l := range listeners {
		var o engine.Options
		env.Set(&o, env.Env{FS: memfs.New()})
		e := bt.Must(engine.Open("/data", o))(t)
		node := bt.Must(broker.New(e, broker.Options{TLS: issuer.TLS, Cluster: broker.ClusterOptions{Node: name, Peers: peers, TLS: trust}}))(t)
		t.Cleanup(func() { _, _ = node.Close(), e.Close() })
		go node.Serve(l) //nolint:errcheck // then the node would never be healthy
		b = node
	}
	bt.Eventually(t, b.Health)
	proxy := bt.Must(broker.NewProxy(broker.ProxyOptions{Nodes: []string{peers["a"]}, NodeTLS: trust, TLS: issuer.TLS}))(t)
	defer func() { bt.OK(t, proxy.Close()) }()
	front, web := loopback(t), loopback(t)
	go proxy.Serve(front) //nolint:errcheck // then the client could not connect
	go b.ServeAdmin(web)  //nolint:errcheck // likewise

	c := bt.Must(client.Dial(t.Context(), front.Addr().String(), client.Options{TLS: trust}))(t)
	defer c.Close() //nolint:errcheck // it has no consumers
	topic := bt.Must(c.TopicWith(t.Context(), "t", wire.TopicOptions{}, wire.Layout{Replicas: 2}))(t)
	bt.Must(topic.Append(t.Context(), wire.Record{}))(t)

	r := bt.Must(http.NewRequestWithContext(t.Context(), http.MethodGet, "https://"+web.Addr().String()+"/metrics", nil))(t)
	reply, err := issuer.Client().Do(r)
	bt.OK(t, err)
	defer reply.Body.Close() //nolint:errcheck // it has been read
	if body := string(bt.Must(io.ReadAll(reply.Body))(t)); !strings.Contains(body, `reel_cluster_partitions{state="served"}`) {
		t.Errorf("the metrics are: %s", body)
	}
}

// publicListener is a listener whose connections claim to have come to a public address.
type publicListener struct{ net.Listener }

type publicConn struct{ net.Conn }

func (publicConn) LocalAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(192, 0, 2, 1), Port: 7650} }

func (l publicListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	return publicConn{c}, err
}

func TestAProxyDoesNotExposeNodesThatHaveNoTokens(t *testing.T) {
	s := bt.Start(t, broker.Options{})
	for _, insecure := range []bool{false, true} {
		proxy := bt.Must(broker.NewProxy(broker.ProxyOptions{Nodes: []string{"node:7650"}, Dial: s.Broker.Dial, Insecure: insecure}))(t)
		l := loopback(t)
		go proxy.Serve(publicListener{l}) //nolint:errcheck // then the client could not connect
		if c, err := client.Dial(t.Context(), l.Addr().String(), client.Options{}); insecure {
			bt.OK(t, err)
			bt.OK(t, c.Close())
		} else {
			bt.Is(t, err, wire.ErrDenied, "insecure")
		}
		bt.OK(t, proxy.Close())
	}
}
