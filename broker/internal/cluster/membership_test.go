package cluster_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	bt "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

// refused waits until a node's health gives a reason that has all the words.
func refused(t *testing.T, n *bt.Node, words ...string) {
	t.Helper()
	bt.Eventually(t, func() error {
		err := n.Broker.Health()
		if err == nil || slices.ContainsFunc(words, func(w string) bool { return !strings.Contains(err.Error(), w) }) {
			return fmt.Errorf("its health is: %w", errors.Join(err, errors.New("(want "+strings.Join(words, ", ")+")")))
		}
		return nil
	})
}

func TestAMoveUnderLoadKeepsOffsetsAndCursors(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		const n = 600
		topic := r.create("t", wire.TopicOptions{}, wire.Layout{Replicas: 1, On: []string{"a"}})
		sub := bt.Must(topic.Subscribe(r.ctx, "s", wire.SubscriptionOptions{}))(t)
		r.fill(topic, 0, 10)
		bt.OK(t, sub.Skip(r.ctx, wire.Range{First: 2, End: 7}))
		var load sync.WaitGroup
		load.Go(func() {
			for _, record := range bt.Numbered(10, n) {
				if _, err := topic.Append(r.ctx, record); err != nil {
					t.Error(err)
				}
				time.Sleep(10 * time.Millisecond)
			}
		})
		r.move(topic, "b")
		r.move(topic, "c", "a")
		r.move(topic, "a")
		load.Wait()
		r.wantLog(topic, n)
		bt.Equal(t, "backlog", bt.Must(sub.Stats(r.ctx))(t).Backlog, n-5)
		bt.Equal(t, "logs", []int{r.logs("a"), r.logs("b"), r.logs("c")}, []int{1, 0, 0})
	})
}

func TestAMoveGoesOnAfterACrash(t *testing.T) {
	for delay := time.Duration(0); delay < 600*time.Millisecond; delay += 90 * time.Millisecond {
		onThree(t, func(t *testing.T, r *fixture) {
			topic := r.create("t", wire.TopicOptions{}, wire.Layout{Replicas: 1, On: []string{"a"}})
			r.fill(topic, 0, 50)
			bt.Must(topic.Move(r.ctx, "b"))(t)
			time.Sleep(delay)
			r.Nodes["a"].Kill(nil)
			r.Nodes["b"].Kill(nil)
			r.StartAll()
			r.settle()
			bt.Equal(t, "replicas", bt.Must(topic.Map(r.ctx))(t).Partitions[0].Replicas, []string{"b"})
			r.wantLog(topic, 50)
		})
	}
}

func TestANodeThatLostItsDiskIsRefusedUntilItIsReplaced(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		topic := r.onA(wire.TopicOptions{})
		r.fill(topic, 0, 50)
		r.Nodes["a"].Kill(nil)
		a := r.NewNode("a", "b", "c")
		a.Start()
		refused(t, a, `node "a" does not have the directory`)

		bt.OK(t, r.Dial("operator", client.Options{}, "b").RemoveNode(r.ctx, "a"))
		bt.Equal(t, "nodes", len(r.settle().Nodes), 2)
		bt.OK(t, r.client.AddNode(r.ctx, "a", bt.Addr("a")))
		bt.Eventually(t, a.Broker.Health)
		bt.Equal(t, "replicas on a", r.settle().Nodes[2].Replicas, 1)
		r.Nodes["b"].Kill(nil)
		r.fill(topic, 50, 60)
		r.wantLog(topic, 60)
	})
}

func TestEveryFounderCanBeReplacedWhileItRuns(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		topic := r.onA(wire.TopicOptions{})
		for i, name := range []string{"d", "e", "f"} {
			r.fill(topic, 10*i, 10*i+10)
			joiner := r.NewNode(name, r.Names()...)
			joiner.Start()
			refused(t, joiner, "not a member")
			bt.OK(t, r.client.AddNode(r.ctx, name, bt.Addr(name)))
			bt.Eventually(t, joiner.Broker.Health)

			old := r.Names()[0]
			r.client = r.Dial("user", client.Options{}, name)
			topic = bt.Must(r.client.LookupTopic(r.ctx, "t"))(t)
			bt.OK(t, r.client.RemoveNode(r.ctx, old))
			bt.Equal(t, "nodes", len(r.settle().Nodes), 3)
			refused(t, r.Nodes[old], "has been removed")
			r.Nodes[old].Stop()
			delete(r.Nodes, old)
		}
		r.wantLog(topic, 30)
	})
}

func TestALoneDirectoryBecomesTheFirstMember(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := bt.NewCluster(t, "a")
		a := c.Nodes["a"]
		asNode := a.Options.Cluster
		a.Options.Cluster = broker.ClusterOptions{}
		a.Start()
		r := newFixture(t, c)
		topic := r.create("t", wire.TopicOptions{MaxBytes: 16 << 10}, wire.Layout{Partitions: 2})
		empty := r.create("empty", wire.TopicOptions{}, wire.Layout{})
		r.fill(topic.Partition(1), 0, 3000)
		sub := bt.Must(topic.Subscribe(r.ctx, "s", wire.SubscriptionOptions{}))(t)
		bt.Must(sub.Partition(1).Seek(r.ctx, wire.AtOffset(2990)))(t)
		bt.Is(t, bt.ErrorOf(r.client.Cluster(r.ctx)), wire.ErrUnsupported, "not in a cluster")
		a.Kill(nil)

		a.Options.Cluster = asNode
		c.StartAll()
		r.fill(topic.Partition(1), 3000, 3010)
		for _, name := range []string{"b", "c"} {
			bt.OK(t, r.client.AddNode(r.ctx, name, bt.Addr(name)))
			c.NewNode(name, "a")
			c.StartAll()
		}
		r.settle()
		bt.Is(t, a.Engine.Backup(r.ctx, "/backup"), wire.ErrUnsupported, "cluster")
		a.Stop()

		r = newFixture(t, c)
		topic, empty = bt.Must(r.client.LookupTopic(r.ctx, "t"))(t), bt.Must(r.client.LookupTopic(r.ctx, empty.Name()))(t)
		r.wantLog(topic.Partition(1), 3010)
		r.wantLog(empty, 0)
		stats := bt.Must(bt.Must(topic.LookupSubscription(r.ctx, "s"))(t).Stats(r.ctx))(t)
		bt.Equal(t, "stats", stats, wire.SubscriptionStats{Epoch: 2, Backlog: 20, Ready: 20})

		a.Options.Cluster = broker.ClusterOptions{}
		bt.Is(t, a.TryStart(), wire.ErrConflict, `node "a" of a cluster`)
	})
}

func TestAFeatureWaitsForEveryRegisteredNode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := bt.NewCluster(t, "a", "b", "c")
		old := []wire.Feature{wire.FeatureLanes}
		for _, n := range c.Nodes {
			n.Options.Disable = old
		}
		c.StartAll()
		upgrade := func(name string) {
			if c.Nodes[name].Broker != nil {
				c.Nodes[name].Stop()
			}
			c.Nodes[name].Options.Disable = nil
			c.Nodes[name].Start()
			bt.Eventually(t, c.Nodes[name].Broker.Health)
		}
		upgrade("a")
		upgrade("b")
		c.Nodes["c"].Kill(nil)

		connections := 0
		dial := c.Net.Dialer("user")
		user := bt.Must(client.Dial(t.Context(), bt.Addr("a"), client.Options{Dial: countDials(dial, &connections)}))(t)
		defer func() { _ = user.Close() }()
		topic := bt.Must(user.TopicWith(t.Context(), "t", wire.TopicOptions{}, wire.Layout{On: []string{"a"}}))(t)
		canary := wire.Record{Meta: wire.Metadata{Lane: "canary"}}
		bt.Is(t, bt.ErrorOf(topic.Append(t.Context(), canary)), wire.ErrUnsupported, "lanes")
		bt.Is(t, user.Finalize(t.Context(), wire.FeatureLanes), wire.ErrUnsupported, `["c"]`)

		upgrade("c")
		bt.Is(t, bt.ErrorOf(topic.Append(t.Context(), canary)), wire.ErrUnsupported, "lanes")
		bt.OK(t, user.Finalize(t.Context(), wire.FeatureLanes))
		time.Sleep(time.Second)
		bt.Must(topic.Append(t.Context(), canary))(t)
		bt.Equal(t, "connections", connections, 1)

		c.Nodes["c"].Stop()
		c.Nodes["c"].Options.Disable = old
		bt.Is(t, c.Nodes["c"].TryStart(), wire.ErrUnsupported, `node "c" lacks`, "lanes")
		bt.OK(t, user.AddNode(t.Context(), "d", bt.Addr("d")))
		d := c.NewNode("d", "a")
		d.Options.Disable = old
		d.Start()
		refused(t, d, `node "d" lacks`, "lanes")
	})
}

func TestStrangersAreRefusedByName(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		// Another cluster, with the same names and addresses.
		other := bt.StartCluster(t, "a", "b", "c")
		other.Nodes["c"].Kill(nil)
		c := r.Nodes["c"]
		c.Kill(nil)
		own := c.Disk
		c.Disk = other.Nodes["c"].Disk
		c.Start()
		refused(t, c, `node "c" belongs to cluster`, r.settle().ID)
		r.fill(r.onA(wire.TopicOptions{}), 0, 10)

		c.Kill(nil)
		c.Disk, c.Options.Cluster.Secret = own, "not what the others have"
		c.Start()
		refused(t, c, "different cluster secrets")

		c.Kill(nil)
		c.Options.Cluster.Node = "b"
		bt.Is(t, c.TryStart(), wire.ErrConflict, `belongs to node "c", not "b"`)
	})
}

func TestFoundersMustAgree(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := bt.NewCluster(t, "a", "b")
		c.NewNode("b", "a", "z").Start()
		c.Nodes["a"].Start()
		refused(t, c.Nodes["a"], "founded by", "z=z:7650")
	})
}

type dialFunc = func(context.Context, string) (net.Conn, error)

func countDials(dial dialFunc, count *int) dialFunc {
	return func(ctx context.Context, addr string) (net.Conn, error) {
		*count++
		return dial(ctx, addr)
	}
}
