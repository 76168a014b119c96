package client_test

import (
	"context"
	"errors"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/client"
	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

// fakeCluster is nodes "a" and "b", and a topic of one partition that one of them leads.
type fakeCluster struct {
	t *testing.T

	mu      sync.Mutex // guards the rest
	leader  string
	down    map[string]bool
	hints   bool // a refusal names the leader
	confirm bool // batches are answered
	lease   time.Duration
	streams []*fakeStream
	links   map[string][]*Link
}

type fakeStream struct {
	node      string
	conn      net.Conn
	id        uint32
	request   wire.Request
	sequences []uint64
}

func newFakeCluster(t *testing.T) *fakeCluster {
	return &fakeCluster{t: t, leader: "a", down: map[string]bool{}, confirm: true, lease: 3 * time.Second, links: map[string][]*Link{}}
}

// with runs f under the lock, once the cluster and its clients are at rest, and waits for what follows.
func (c *fakeCluster) with(f func()) {
	synctest.Wait()
	func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		f()
	}()
	synctest.Wait()
}

func (c *fakeCluster) topic(seeds string) *client.Topic {
	cl := Must(client.Dial(c.t.Context(), seeds, client.Options{Dial: c.dial}))(c.t)
	c.t.Cleanup(func() {
		_ = cl.Close() // the fake may have gone
		c.with(func() { c.stop("a", "b") })
	})
	return Must(cl.LookupTopic(c.t.Context(), "t"))(c.t)
}

func (c *fakeCluster) stop(nodes ...string) {
	for _, node := range nodes {
		c.down[node] = true
		for _, link := range c.links[node] {
			link.Cut()
		}
	}
}

func (c *fakeCluster) dial(_ context.Context, node string) (net.Conn, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.down[node] {
		return nil, errors.New("connection refused")
	}
	link, near, far := NewLink()
	c.links[node] = append(c.links[node], link)
	go func() {
		for f, err := ReadFrame(far); err == nil; f, err = ReadFrame(far) {
			c.mu.Lock()
			c.handle(node, far, f)
			c.mu.Unlock()
		}
	}()
	return near, nil
}

func writeFrame[T *wire.Hello | *wire.Reply | *wire.Fault](conn net.Conn, kind wire.FrameKind, id uint32, v T) {
	body, _ := wire.EncodeBody(kind, v)
	_, _ = conn.Write(wire.AppendFrame(nil, kind, id, body))
}

func (c *fakeCluster) refuse(conn net.Conn, id uint32) {
	refusal := &wire.NotLeaderError{Topic: "t"}
	if c.hints {
		refusal.Leader = wire.Node{Name: c.leader, Addr: c.leader}
	}
	writeFrame(conn, wire.FrameEnd, id, wire.NewFault(refusal))
}

func (c *fakeCluster) handle(node string, conn net.Conn, f Frame) {
	switch f.Kind {
	case wire.FrameHello:
		writeFrame(conn, wire.FrameHello, 0, &wire.Hello{Protocol: wire.Protocol, Features: wire.Features(), Lease: 3 * time.Second})
	case wire.FramePing:
		_, _ = conn.Write(wire.AppendPong(nil, c.lease))
	case wire.FrameCancel:
		_, _ = conn.Write(wire.AppendFrame(nil, wire.FrameEnd, f.ID, nil))
	case wire.FramePublish:
		s := c.last()
		x, _ := Must(wire.ParseBatch(f.Body))(c.t).Extensions()
		s.sequences = append(s.sequences, x.Sequence)
		if c.confirm {
			_, _ = conn.Write(wire.AppendStored(nil, f.ID, wire.Appended{}))
		}
	case wire.FrameRequest:
		var req wire.Request
		OK(c.t, wire.DecodeBody(f.Body, &req))
		if req.Op == wire.OpPublish || req.Op == wire.OpAttach {
			if node != c.leader {
				c.refuse(conn, f.ID)
				return
			}
			c.streams = append(c.streams, &fakeStream{node: node, conn: conn, id: f.ID, request: req})
		}
		writeFrame(conn, wire.FrameReply, f.ID, &wire.Reply{
			Map:      &wire.TopicMap{Name: "t", Epoch: 5, Partitions: []wire.Placement{{Leader: wire.Node{Addr: c.leader}}}},
			Attached: wire.Attached{Notify: true, Place: wire.Place{Incarnation: 9, Epoch: 4, Standing: 2}},
		})
	}
}

func (c *fakeCluster) last() *fakeStream { return c.streams[len(c.streams)-1] }

// deliver sends one message to the latest consumer.
func (c *fakeCluster) deliver() {
	var b wire.Builder
	OK(c.t, b.Add(new(wire.Record)))
	d := &wire.Delivery{Epoch: 4, Pass: 1, Spans: []wire.Span{{Range: wire.Range{End: 1}, Attempt: 1}}, Batches: b.Batch().Bytes()}
	Must(c.last().conn.Write(wire.AppendDelivery(nil, c.last().id, d)))(c.t)
}

func (c *fakeCluster) consumer(seeds string) *client.Consumer {
	sub := Must(c.topic(seeds).LookupSubscription(c.t.Context(), "s"))(c.t)
	return Must(sub.Attach(c.t.Context(), client.ConsumerOptions{}))(c.t)
}

// leaderChanges are the ways in which "b" can take over from "a".
var leaderChanges = map[string]func(*fakeCluster){
	"refused":             func(c *fakeCluster) { c.refuse(c.last().conn, c.last().id) },
	"refused with a hint": func(c *fakeCluster) { c.hints = true; c.refuse(c.last().conn, c.last().id) },
	"dead":                func(c *fakeCluster) { c.stop("a") },
	"frozen":              func(c *fakeCluster) { c.links["a"][0].Hold() },
}

func eachLeaderChange(t *testing.T, test func(t *testing.T, c *fakeCluster, changeLeader func())) {
	for name, handover := range leaderChanges {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c := newFakeCluster(t)
				test(t, c, func() {
					c.with(func() {
						c.leader, c.confirm = "b", true
						handover(c)
					})
					time.Sleep(2500 * time.Millisecond)
					c.with(func() { Equal(t, "node", c.last().node, "b") })
				})
			})
		})
	}
}

func TestProducerResendsToTheNewLeaderUnderTheSameSequences(t *testing.T) {
	eachLeaderChange(t, func(t *testing.T, c *fakeCluster, changeLeader func()) {
		p := Must(c.topic("a,b").Producer(client.ProducerOptions{BatchBytes: 1}))(t)
		Must(p.Append(t.Context(), client.Record{}))(t)
		c.with(func() { c.confirm = false })
		for range 3 {
			OK(t, p.Send(t.Context(), client.Record{}))
		}
		changeLeader()
		OK(t, p.Flush(t.Context()))
		c.with(func() {
			was, now := c.streams[0], c.last()
			Equal(t, "sent to a", was.sequences, []uint64{1, 2, 3, 4})
			Equal(t, "sent to b", now.sequences, []uint64{2, 3, 4})
			Equal(t, "session", now.request.Session.ID, was.request.Session.ID)
			Equal(t, "map epoch", now.request.MapEpoch, 5)
		})
	})
}

func TestConsumerAttachesToTheNewLeaderFromWhereItWas(t *testing.T) {
	eachLeaderChange(t, func(t *testing.T, c *fakeCluster, changeLeader func()) {
		consumer := c.consumer("a,b")
		c.with(c.deliver)
		changeLeader()
		Equal(t, "left from the old leader", TakeAll(t, consumer), nil)
		c.with(func() {
			Equal(t, "presented", c.last().request.Attach.Last, wire.Place{Incarnation: 9, Epoch: 4, Standing: 2})
			c.deliver()
		})
		Take(t, consumer, 1)
	})
}

func TestClientOutlivesItsSeeds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newFakeCluster(t)
		c.leader, c.down["gone"] = "b", true
		topic := c.topic("gone,a")
		c.with(func() { c.stop("a") })
		Equal(t, "leader", Must(topic.Map(t.Context()))(t).Partitions[0].Leader.Addr, "b")

		began := time.Now()
		Is(t, ErrorOf(client.Dial(t.Context(), "gone,a", client.Options{Dial: c.dial})), client.ErrUnavailable, `"gone"`, `"a"`)
		Equal(t, "Dial waited", time.Since(began), 0)
	})
}

func TestAnswerThatGrantsNoLeaseDoesNotRenewIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newFakeCluster(t)
		consumer := c.consumer("a")
		c.with(func() {
			c.lease = 0
			c.deliver()
		})
		time.Sleep(3 * time.Second)
		Equal(t, "with no lease", TakeAll(t, consumer), nil)
		c.with(func() { c.lease = time.Second })
		Take(t, consumer, 1)
	})
}
