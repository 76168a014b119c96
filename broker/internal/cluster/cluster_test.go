package cluster_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/client"
	bt "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/internal/vfs/memfs"
	"github.com/reel/reel/wire"
)

// fixture is a cluster, and a client that knows all of its nodes.
type fixture struct {
	*bt.Cluster
	t      *testing.T
	ctx    context.Context
	client *client.Client
}

func newFixture(t *testing.T, c *bt.Cluster) *fixture {
	return &fixture{c, t, t.Context(), c.Dial("user", client.Options{})}
}

// onThree runs a test on the nodes a, b and c.
func onThree(t *testing.T, test func(*testing.T, *fixture)) {
	synctest.Test(t, func(t *testing.T) { test(t, newFixture(t, bt.StartCluster(t, "a", "b", "c"))) })
}

func (r *fixture) create(name string, o wire.TopicOptions, l wire.Layout) *client.Topic {
	r.t.Helper()
	return bt.Must(r.client.TopicWith(r.ctx, name, o, l))(r.t)
}

// onA creates a topic that node a leads when it can.
func (r *fixture) onA(o wire.TopicOptions) *client.Topic {
	return r.create("t", o, wire.Layout{On: []string{"a"}})
}

// fill appends the records numbered from first up to end, a few at a time.
func (r *fixture) fill(topic *client.Topic, first, end int) {
	r.t.Helper()
	for part := range slices.Chunk(bt.Numbered(first, end), 10) {
		bt.Must(topic.Append(r.ctx, part...))(r.t)
	}
}

// wantLog checks that a partition ends at end, and that each offset has its own number.
func (r *fixture) wantLog(topic *client.Topic, end int) (start wire.Offset) {
	r.t.Helper()
	start = bt.Must(topic.Resolve(r.ctx, wire.Earliest()))(r.t)
	next := start
	for m, err := range topic.Read(r.ctx, wire.Earliest(), wire.Latest()) {
		bt.OK(r.t, err)
		if m.Offset != next || string(m.Value) != strconv.Itoa(int(next)) {
			r.t.Fatalf("offset %d has %q, where %d should be", m.Offset, m.Value, next)
		}
		next++
	}
	bt.Equal(r.t, "the end of the log", int(next), end)
	return start
}

func (r *fixture) awaitLeader(topic *client.Topic, want string) {
	r.t.Helper()
	bt.Eventually(r.t, func() error {
		m, err := topic.Map(r.ctx)
		if err == nil && m.Partitions[0].Leader.Name != want {
			err = fmt.Errorf("the map is %+v", m)
		}
		return err
	})
}

// settle waits until every partition has a leader, and nothing is moving or leaving.
func (r *fixture) settle() (s wire.ClusterStatus) {
	r.t.Helper()
	bt.Eventually(r.t, func() (err error) {
		s, err = r.client.Cluster(r.ctx)
		leaving := slices.ContainsFunc(s.Nodes, func(n wire.NodeStatus) bool { return n.State == "leaving" })
		if err == nil && (s.Moving+s.Leaderless > 0 || leaving) {
			err = fmt.Errorf("the cluster is %+v", s)
		}
		return err
	})
	return s
}

func (r *fixture) move(topic *client.Topic, to ...string) {
	r.t.Helper()
	bt.Must(topic.Move(r.ctx, to...))(r.t)
	r.settle()
	r.awaitLeader(topic, to[0])
}

// logs counts the logs on a node's disk.
func (r *fixture) logs(node string) int {
	return len(bt.Must(r.Nodes[node].Disk.List("/data/topics"))(r.t))
}

func TestAllThatIsDurableSurvivesTheLeader(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		ctx, topic := r.ctx, r.onA(wire.TopicOptions{})
		sub := bt.Must(topic.Subscribe(ctx, "s", wire.SubscriptionOptions{Mode: wire.Shared}))(t)
		bt.OK(t, sub.SetLane(ctx, "canary", wire.LaneOptions{Policy: wire.Hold}))
		r.fill(topic, 0, 50)
		once := wire.AppendOptions{Producer: "p", Sequence: 7}
		bt.Must(topic.AppendWith(ctx, once, bt.Numbered(50, 51)...))(t)
		bt.Must(sub.Seek(ctx, wire.AtOffset(10)))(t)
		c := bt.Must(sub.Attach(ctx, wire.ConsumerOptions{}))(t)
		bt.OK(t, c.Ack(bt.Receipts(bt.Take(t, c, 20)[5:])...))
		bt.OK(t, c.Sync(ctx))
		bt.OK(t, c.Close())

		died := time.Now()
		r.Nodes["a"].Kill(nil)
		bt.Equal(t, "the repeat", bt.Must(topic.AppendWith(ctx, once, bt.Numbered(50, 51)...))(t), wire.Appended{First: 50, Duplicate: true})
		if took := time.Since(died); took > 3*time.Second {
			t.Errorf("writes resumed after %v", took)
		}
		r.wantLog(topic, 51)
		info := bt.Must(sub.Describe(ctx))(t)[0]
		if info.Epoch != 2 || !slices.ContainsFunc(info.Lanes, func(l wire.LaneInfo) bool { return l.Name == "canary" && l.Policy == wire.Hold }) {
			t.Errorf("the subscription is %+v", info)
		}
		c = bt.Must(sub.Attach(ctx, wire.ConsumerOptions{}))(t)
		bt.Equal(t, "unacked", bt.Offsets(bt.TakeAll(t, c)), append(bt.Count(10, 15), bt.Count(30, 51)...))

		r.Nodes["a"].Start()
		r.awaitLeader(topic, "a")
		r.wantLog(topic, 51)
	})
}

func TestAPowerCutOfAllNodesLosesNothingConfirmed(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		topic, rng := r.onA(wire.TopicOptions{SegmentBytes: 1 << 10}), rand.New(rand.NewPCG(1, 2))
		for round := range 4 {
			r.fill(topic, 100*round, 100*round+100)
			for _, n := range r.Nodes {
				n.Kill(rng)
			}
			r.StartAll()
			r.wantLog(topic, 100*round+100)
		}
	})
}

func TestLeadersSpreadOverTheNodes(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		r.create("t", wire.TopicOptions{}, wire.Layout{Partitions: 12, Replicas: 2})
		for _, n := range r.settle().Nodes {
			if n.Replicas != 8 || n.Leads != 4 {
				t.Errorf("node %s holds %d and leads %d", n.Name, n.Replicas, n.Leads)
			}
		}
		for _, l := range []wire.Layout{{Replicas: 4}, {On: []string{"z"}}, {On: []string{"a", "a"}}, {Replicas: 1, On: []string{"a", "b"}}} {
			bt.Is(t, bt.ErrorOf(r.client.TopicWith(r.ctx, "u", wire.TopicOptions{}, l)), wire.ErrInvalid)
		}
	})
}

func TestACleanStopHandsOverWithoutAnElection(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		topic := r.onA(wire.TopicOptions{})
		r.fill(topic, 0, 10)
		time.Sleep(time.Second)
		began := time.Now()
		r.Nodes["a"].Stop()
		r.fill(topic, 10, 20)
		r.create("u", wire.TopicOptions{}, wire.Layout{})
		if took := time.Since(began); took >= time.Second {
			t.Errorf("it took %v", took)
		}
	})
}

func TestWithoutAQuorumWritesAndSeeksFailAndSaySo(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		bt.Must(r.onA(wire.TopicOptions{}).Subscribe(r.ctx, "s", wire.SubscriptionOptions{}))(t)
		hasty := r.Dial("hasty", client.Options{RetryFor: -1}, "a")
		topic := bt.Must(hasty.LookupTopic(r.ctx, "t"))(t)
		sub := bt.Must(topic.LookupSubscription(r.ctx, "s"))(t)
		r.Nodes["b"].Kill(nil)
		r.Nodes["c"].Kill(nil)
		time.Sleep(10 * time.Second)

		began := time.Now()
		bt.Is(t, bt.ErrorOf(topic.Append(r.ctx, wire.Record{})), wire.ErrUnavailable, "no quorum", `["b" "c"]`)
		bt.Is(t, bt.ErrorOf(sub.Seek(r.ctx, wire.Latest())), wire.ErrUnavailable, "no quorum")
		bt.Is(t, bt.ErrorOf(hasty.Topic(r.ctx, "u", wire.TopicOptions{})), wire.ErrUnavailable, "quorum")
		bt.Is(t, r.Nodes["a"].Broker.Health(), wire.ErrUnavailable, "quorum")
		s := bt.Must(hasty.Cluster(r.ctx))(t)
		if s.Leader != "" || s.Leaderless != 1 || s.Nodes[1].State != "down" || time.Since(began) > time.Second {
			t.Errorf("after %v the cluster is %+v", time.Since(began), s)
		}
	})
}

func TestAnIsolatedLeadersWritesAreCutOff(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		topic := r.onA(wire.TopicOptions{SegmentBytes: 1 << 10})
		r.fill(topic, 0, 10)
		stuck := bt.Must(r.Dial("stuck", client.Options{RetryFor: -1}, "a").LookupTopic(r.ctx, "t"))(t)
		r.Isolate("a")
		p := bt.Must(stuck.Producer(client.ProducerOptions{BatchBytes: 600}))(t)
		for range 10 {
			bt.OK(t, p.Send(r.ctx, wire.Record{Value: make([]byte, 500)}))
		}
		bt.Is(t, p.Flush(r.ctx), wire.ErrUnknownOutcome)
		r.Net.Reset("a")
		r.fill(topic, 10, 30)
		r.Net.Heal()
		r.move(topic, "a")
		r.wantLog(topic, 30)
	})
}

func TestADeposedLeadersConsumerHandsOutNothingAfterASeek(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		nodes := bt.NewCluster(t, "a", "b", "c")
		nodes.Nodes["a"].Options.Lease = 20 * time.Second // which outlasts the election, and is not the others' own
		nodes.StartAll()
		r := newFixture(t, nodes)
		topic := r.onA(wire.TopicOptions{})
		r.fill(topic, 0, 100)
		sub := bt.Must(topic.Subscribe(r.ctx, "s", wire.SubscriptionOptions{}))(t)
		theirs := bt.Must(r.Dial("stuck", client.Options{}, "a").LookupTopic(r.ctx, "t"))(t)
		c := bt.Must(bt.Must(theirs.LookupSubscription(r.ctx, "s"))(t).Attach(r.ctx, wire.ConsumerOptions{}))(t)
		bt.Take(t, c, 1)
		time.Sleep(5 * time.Second)

		// The consumer is left with its prefetched messages and the lease that it has.
		r.Isolate("a")
		r.Net.Block("stuck", "")
		r.Net.Block("", "stuck")
		r.awaitLeaderOtherThan(topic, "a")
		result := bt.Must(sub.Seek(r.ctx, wire.AtOffset(90)))(t)
		brief, cancel := context.WithTimeout(r.ctx, time.Second)
		defer cancel()
		if m, err := c.Receive(brief); err == nil {
			t.Fatalf("got offset %d of epoch %d after %+v", m.Offset, m.Epoch, result)
		}
		r.Net.Heal()
		bt.Equal(t, "offsets", bt.Offsets(bt.Take(t, c, 10)), bt.Count(90, 100))
	})
}

func TestAnIsolatedLeaderStopsAnsweringBeforeAnotherCanBeElected(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		r.fill(r.onA(wire.TopicOptions{}), 0, 10)
		stuck := bt.Must(r.Dial("stuck", client.Options{RetryFor: -1}, "a").LookupTopic(r.ctx, "t"))(t)
		r.Isolate("a")
		time.Sleep(800 * time.Millisecond)
		if end, err := stuck.Resolve(r.ctx, wire.Latest()); err == nil {
			t.Errorf("it says that the log ends at %d", end)
		}
	})
}

func (r *fixture) awaitLeaderOtherThan(topic *client.Topic, old string) {
	r.t.Helper()
	bt.Eventually(r.t, func() error {
		if _, err := topic.Resolve(r.ctx, wire.Latest()); err != nil {
			return err
		}
		m, err := topic.Map(r.ctx)
		if leader := m.Partitions[0].Leader.Name; err == nil && (leader == old || leader == "") {
			err = errors.New("it has no new leader")
		}
		return err
	})
}

func TestANodeThatIsBehindCatchesUpBySnapshot(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		topic := r.onA(wire.TopicOptions{MaxBytes: 16 << 10})
		r.fill(topic, 0, 100)
		r.Nodes["c"].Kill(nil)
		r.fill(topic, 100, 3000)
		sub := bt.Must(topic.Subscribe(r.ctx, "s", wire.SubscriptionOptions{Start: wire.AtOffset(2990)}))(t)
		for i := range 300 { // so that the metadata needs a snapshot too
			bt.Is(t, bt.ErrorOf(r.client.LookupTopic(r.ctx, "none")), wire.ErrNotFound)
			bt.Must(topic.Move(r.ctx, "a", "bc"[i%2:i%2+1], "cb"[i%2:i%2+1]))(t)
		}
		r.Nodes["c"].Start()
		r.move(topic, "c")
		if start := r.wantLog(topic, 3000); start <= 100 {
			t.Errorf("the log starts at %d, so no snapshot was needed", start)
		}
		bt.Equal(t, "backlog", bt.Must(sub.Stats(r.ctx))(t).Backlog, 10)
		bt.Equal(t, "logs on c", r.logs("c"), 1)
	})
}

func TestRetentionRemovesFilesOnEveryReplica(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		topic := r.onA(wire.TopicOptions{MaxAge: time.Minute})
		bt.Must(topic.Append(r.ctx, wire.Record{Value: make([]byte, 1<<20)}))(t)
		used := func(disk *memfs.FS) (bytes int64) {
			dir := "/data/topics/" + bt.Must(disk.List("/data/topics"))(t)[0]
			for _, name := range bt.Must(disk.List(dir))(t) {
				bytes += bt.Must(disk.Stat(dir + "/" + name))(t).Size()
			}
			return bytes
		}
		time.Sleep(2 * time.Minute)
		for name, n := range r.Nodes {
			if bytes := used(n.Disk); bytes >= 1<<20 {
				t.Errorf("node %s still has %d bytes", name, bytes)
			}
			n.Kill(nil)
		}
		r.StartAll()
		r.fill(topic, 1, 5)
		bt.Equal(t, "start", r.wantLog(topic, 5), 1)
	})
}

func TestDeadLettersCrossNodes(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		topic := r.create("t", wire.TopicOptions{}, wire.Layout{Partitions: 3})
		sub := bt.Must(topic.Subscribe(r.ctx, "s", wire.SubscriptionOptions{Mode: wire.Shared}))(t)
		for i := range 3 {
			r.fill(topic.Partition(i), 0, 2)
		}
		c := bt.Must(sub.Attach(r.ctx, wire.ConsumerOptions{}))(t)
		bt.OK(t, c.Reject("no", bt.Receipts(bt.Take(t, c, 6))...))
		bt.OK(t, c.Sync(r.ctx))
		dead := bt.Must(r.client.LookupTopic(r.ctx, "t/s/dead"))(t)
		bt.Equal(t, "dead letters", bt.Must(dead.Resolve(r.ctx, wire.Latest()))(t), 6)
		bt.Equal(t, "redriven", bt.Must(sub.Redrive(r.ctx))(t), 6)
		bt.Equal(t, "redriven again", bt.Must(sub.Redrive(r.ctx))(t), 0)
		bt.Equal(t, "delivered again", len(bt.TakeAll(t, c)), 6)
	})
}

func TestADeletedTopicLeavesNothingForItsNamesake(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		r.fill(r.onA(wire.TopicOptions{}), 0, 10)
		r.Nodes["c"].Kill(nil)
		bt.OK(t, r.client.DeleteTopic(r.ctx, "t"))
		topic := r.onA(wire.TopicOptions{})
		r.fill(topic, 0, 3)
		r.Nodes["c"].Start()
		r.move(topic, "c")
		r.wantLog(topic, 3)
		time.Sleep(time.Second)
		bt.Equal(t, "logs", []int{r.logs("a"), r.logs("b"), r.logs("c")}, []int{0, 0, 1})
	})
}

func TestALeaderWithABadDiskGivesWay(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		topic := r.onA(wire.TopicOptions{})
		r.fill(topic, 0, 10)
		r.Nodes["a"].Disk.SetHook(func(op memfs.Op) error {
			if op.Kind == memfs.OpSync {
				return errors.New("input/output error")
			}
			return nil
		})
		r.fill(topic, 10, 30)
		r.wantLog(topic, 30)
		bt.Is(t, r.Nodes["a"].Broker.Health(), wire.ErrFailed, "input/output error")
	})
}

func TestALeaderWhoseDiskHangsGivesWay(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		topic := r.onA(wire.TopicOptions{})
		r.fill(topic, 0, 10)
		repaired := make(chan struct{})
		r.Nodes["a"].Disk.SetHook(func(op memfs.Op) error {
			if op.Kind == memfs.OpSync && strings.Contains(op.Path, "topics") {
				<-repaired
			}
			return nil
		})
		r.fill(topic, 10, 30)
		close(repaired)
		r.awaitLeader(topic, "a")
		r.wantLog(topic, 30)
	})
}

func TestAFullDiskRefusesAppendsOrFallsBehindAndRecovers(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		topic, large := r.onA(wire.TopicOptions{}), wire.Record{Value: make([]byte, 1<<20)}
		r.Nodes["c"].Disk.SetCapacity(8 << 20)
		for range 10 {
			bt.Must(topic.Append(r.ctx, large))(t)
		}
		r.Nodes["a"].Disk.SetCapacity(14 << 20)
		bt.Is(t, bt.ErrorOf(topic.Append(r.ctx, large)), wire.ErrFull, "reserved")
		bt.Must(topic.Subscribe(r.ctx, "s", wire.SubscriptionOptions{}))(t)

		r.Nodes["c"].Disk.SetCapacity(1 << 30)
		r.move(topic, "c", "b")
		bt.Equal(t, "the next offset", bt.Must(topic.Append(r.ctx, large))(t), 10)
	})
}

func TestWritesFailWhenMostReplicasCannotStoreThem(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		topic := r.onA(wire.TopicOptions{})
		r.fill(topic, 0, 10)
		repaired := make(chan struct{})
		for _, name := range []string{"b", "c"} {
			r.Nodes[name].Disk.SetHook(func(op memfs.Op) error {
				if op.Kind == memfs.OpSync && strings.Contains(op.Path, "topics") {
					<-repaired
				}
				return nil
			})
		}
		hasty := bt.Must(r.Dial("hasty", client.Options{RetryFor: -1}, "a").LookupTopic(r.ctx, "t"))(t)
		limited, cancel := context.WithTimeout(r.ctx, 15*time.Second)
		defer cancel()
		_, err := hasty.Append(limited, bt.Numbered(10, 11)...)
		late, health := limited.Err(), r.Nodes["b"].Broker.Health()
		close(repaired)
		bt.OK(t, late)
		bt.Is(t, err, wire.ErrUnknownOutcome)
		bt.Is(t, health, wire.ErrUnavailable, "stalled")

		r.fill(topic, 11, 20)
		r.wantLog(topic, 20)
		bt.Eventually(t, r.Nodes["b"].Broker.Health) // once it has caught up
	})
}

// A firewall that loses its state drops what the old connections carry, and lets new ones through.
func TestConnectionsThatTheNetworkForgetsAreReplaced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := bt.NewCluster(t, "a", "b")
		var host atomic.Pointer[string]
		host.Store(new("forgotten"))
		c.Nodes["a"].Options.Cluster.Dial = func(ctx context.Context, addr string) (net.Conn, error) {
			return c.Net.Dialer(*host.Load())(ctx, addr)
		}
		c.StartAll()
		r := newFixture(t, c)
		topic := r.create("t", wire.TopicOptions{}, wire.Layout{On: []string{"b"}})
		bt.Must(topic.Subscribe(r.ctx, "s", wire.SubscriptionOptions{}))(t)
		viaA := bt.Must(r.Dial("other", client.Options{Disable: []wire.Feature{wire.FeaturePartitionMap}}, "a").LookupTopic(r.ctx, "t"))(t)
		sub := bt.Must(viaA.LookupSubscription(r.ctx, "s"))(t)

		host.Store(new("a"))
		c.Net.Block("forgotten", "")
		c.Net.Block("", "forgotten")
		limited, cancel := context.WithTimeout(r.ctx, 15*time.Second)
		defer cancel()
		bt.Must(sub.Stats(limited))(t)
		bt.Must(topic.Append(limited, wire.Record{}))(t)
	})
}
