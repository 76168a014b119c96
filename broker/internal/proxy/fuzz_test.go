package proxy_test

import (
	"bytes"
	"context"
	"io"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/broker/internal/pulsar/protocol"
	bt "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

func frame(kind wire.FrameKind, id uint32, body string) []byte {
	return wire.AppendFrame(nil, kind, id, []byte(body))
}

// runScript has a client say something to a proxy, whose nodes are all played by a
// script: a hello, and a moment later the rest. It returns what the client heard,
// and the addresses that were dialled. The proxy must leave nothing running.
func runScript(t *testing.T, serve func(*broker.Proxy, net.Listener) error, client, node []byte) (heard []byte, dialled []string) {
	const hello = `{"protocol":"reel","features":["lanes","partition-map"],"lease_ns":3000000000,"nodes":[{"name":"a","addr":"a:7650","pulsar_addr":"a:6650"}]}`
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		var ends sync.WaitGroup
		defer ends.Wait()
		p := bt.Must(broker.NewProxy(broker.ProxyOptions{Nodes: []string{"a:7650"}, Dial: func(_ context.Context, addr string) (net.Conn, error) {
			mu.Lock()
			defer mu.Unlock()
			dialled = append(dialled, addr)
			near, far := net.Pipe()
			ends.Go(func() { _, _ = io.Copy(io.Discard, far) })
			ends.Go(func() {
				_, _ = far.Write(frame(wire.FrameHello, 0, hello))
				time.Sleep(time.Second)
				_, _ = far.Write(node) // the proxy may hang up
			})
			return near, nil
		}}))(t)
		network := bt.NewNetwork()
		defer network.Close()
		defer func() { bt.OK(t, p.Close()) }()
		l := network.Listen("proxy:1")
		ends.Go(func() { _ = serve(p, l) })

		conn := bt.Must(network.Dialer("user")(t.Context(), "proxy:1"))(t)
		ends.Go(func() { _, _ = conn.Write(client) })
		bt.OK(t, conn.SetReadDeadline(time.Now().Add(time.Minute)))
		heard, _ = io.ReadAll(conn) // it ends with the connection, or at the deadline
	})
	return heard, dialled
}

// Whatever either side sends, the client gets whole frames, and no more pongs than it asked for.
func FuzzNative(f *testing.F) {
	request := func(id uint32, body string) []byte { return frame(wire.FrameRequest, id, body) }
	join := func(frames ...[]byte) []byte { return bytes.Join(frames, nil) }
	hello, ping := frame(wire.FrameHello, 0, `{"protocol":"reel","features":["lanes"]}`), frame(wire.FramePing, 0, "")
	const topicMap = `{"map":{"name":"t","epoch":2,"partitions":[{"leader":{"name":"b","addr":"b:7650"}}]}}`
	moved := bt.Must(wire.EncodeBody(wire.FrameEnd, wire.NewFault(&wire.NotLeaderError{Topic: "t", Leader: wire.Node{Name: "b", Addr: "b:7650"}})))(f)
	f.Add(join(hello, request(1, `{"op":"attach","topic":"t","subscription":"s"}`), ping, frame(wire.FrameSettle, 1, "x")),
		join(wire.AppendPong(nil, time.Second), frame(wire.FrameReply, 1, "{}"), wire.AppendPong(nil, time.Second), frame(wire.FrameNotice, 0, `{"draining":true}`)))
	f.Add(join(hello, request(1, `{"op":"publish","topic":"t","partition":-1}`), request(2, `{"op":"sync"}`), frame(wire.FrameCancel, 2, "")),
		join(frame(wire.FrameEnd, 1, string(moved)), frame(wire.FrameEnd, 2, "")))
	f.Add(join(hello, request(1, `{"op":"topic.map","topic":"t"}`), request(2, "{"), request(1, "{}")), frame(wire.FrameReply, 1, topicMap))
	f.Add(join(hello, ping), join(frame(wire.FrameNotice, 0, topicMap), frame(wire.FrameNotice, 0, `{"features":[]}`), frame(wire.FrameEnd, 0, "")))
	f.Fuzz(func(t *testing.T, client, node []byte) {
		heard, _ := runScript(t, (*broker.Proxy).Serve, client, node)
		answers, whole := count(heard)
		if asked, _ := count(client); !whole || answers[wire.FramePong] > asked[wire.FramePing] {
			t.Errorf("the client heard %q", heard)
		}
	})
}

// count counts the frames of each kind, and reports whether they make up all of p.
func count(p []byte) (frames map[wire.FrameKind]int, whole bool) {
	frames = map[wire.FrameKind]int{}
	for len(p) >= wire.FrameHeaderBytes {
		h, err := wire.ParseFrameHeader(p)
		if err != nil || len(p) < wire.FrameHeaderBytes+h.Length {
			break
		}
		frames[h.Kind]++
		p = p[wire.FrameHeaderBytes+h.Length:]
	}
	return frames, len(p) == 0
}

// Whatever broker a Pulsar client names, the proxy dials only members.
func FuzzPulsar(f *testing.F) {
	for _, to := range []string{"", "a:6650", "b:6650"} {
		f.Add(new(protocol.Coder).AppendCommand(nil, &protocol.Connect{ProxyTo: to}))
	}
	f.Fuzz(func(t *testing.T, client []byte) {
		_, dialled := runScript(t, (*broker.Proxy).ServePulsar, client, nil)
		for _, addr := range dialled {
			if addr != "a:7650" && addr != "a:6650" {
				t.Errorf("it dialled %q", addr)
			}
		}
	})
}
