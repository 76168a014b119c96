package cluster_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/client"
	bt "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

func TestTheLastNodeOfThreeIsRecoveredAndRefillsTheOthers(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		topic := r.onA(wire.TopicOptions{SegmentBytes: 1 << 10})
		other := r.create("other", wire.TopicOptions{}, wire.Layout{})
		r.fill(other, 0, 5)
		r.fill(topic, 0, 100)
		sub := bt.Must(topic.Subscribe(r.ctx, "s", wire.SubscriptionOptions{}))(t)
		bt.OK(t, sub.Skip(r.ctx, wire.Range{First: 10, End: 90}))
		operator := r.Dial("operator", client.Options{}, "c")
		options := wire.RecoverOptions{From: "c", Topic: "t"}
		bt.Is(t, bt.ErrorOf(operator.Recover(r.ctx, options)), wire.ErrConflict, "has a majority")

		// Node c misses some messages and a seek.
		time.Sleep(time.Second)
		r.Nodes["c"].Stop()
		r.fill(topic, 100, 150)
		bt.Must(sub.Seek(r.ctx, wire.AtOffset(120)))(t)
		c := bt.Must(sub.Attach(r.ctx, wire.ConsumerOptions{}))(t)
		stale := bt.Take(t, c, 1)[0]
		r.Nodes["a"].Kill(nil)
		r.Nodes["b"].Kill(nil)
		r.Nodes["c"].Start()
		time.Sleep(5 * time.Second)

		options.DryRun = true
		plan := bt.Must(operator.Recover(r.ctx, options))(t)
		kept := plan.Partitions[0]
		bt.Equal(t, "given up", plan.Nodes, []string{"a", "b"})
		bt.Equal(t, "kept", kept.Kept, wire.Range{End: 100})
		bt.Equal(t, "leaderless after a dry run", bt.Must(operator.Cluster(r.ctx))(t).Leaderless, 2)
		options.DryRun = false
		bt.Equal(t, "the outcome", bt.Must(operator.Recover(r.ctx, options))(t), plan)

		r.wantLog(topic, 100)
		got := bt.Take(t, c, 20)
		bt.Equal(t, "unacked", bt.Offsets(got), append(bt.Count(0, 10), bt.Count(90, 100)...))
		bt.Equal(t, "epoch", got[0].Epoch, kept.Epochs["s"])
		bt.Is(t, c.Ack(stale.Receipt), wire.ErrStaleEpoch)
		bt.Must(sub.SeekWith(r.ctx, wire.SeekOptions{Undo: true}))(t)
		r.fill(topic, 100, 110)

		rest := bt.Must(operator.Recover(r.ctx, wire.RecoverOptions{From: "c"}))(t)
		if len(rest.Nodes) != 0 || len(rest.Partitions) != 1 || rest.Partitions[0].Topic != "other" {
			t.Errorf("it then recovered %+v", rest)
		}
		r.Nodes["a"].Start()
		refused(t, r.Nodes["a"], "has been replaced")
		r.Nodes["a"].Kill(nil)
		r.NewNode("a", "b", "c")
		r.NewNode("b", "a", "c")
		r.awaitWhole()
		r.Nodes["c"].Kill(nil)
		r.wantLog(topic, 110)
		r.wantLog(other, 5)
	})
}

func TestTwoNodesOfFiveAreRecovered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newFixture(t, bt.StartCluster(t, "a", "b", "c", "d", "e"))
		lost := r.create("lost", wire.TopicOptions{}, wire.Layout{On: []string{"a", "b", "d"}})
		sound := r.create("sound", wire.TopicOptions{}, wire.Layout{On: []string{"a", "d", "e"}})
		r.fill(lost, 0, 20)
		r.fill(sound, 0, 20)
		time.Sleep(time.Second)
		for _, name := range []string{"a", "b", "c"} {
			r.Nodes[name].Kill(nil)
		}
		time.Sleep(5 * time.Second)
		r.client = r.Dial("operator", client.Options{}, "e")
		done := bt.Must(r.client.Recover(r.ctx, wire.RecoverOptions{From: "d"}))(t)
		if len(done.Nodes) != 3 || len(done.Partitions) != 1 || done.Partitions[0].Topic != "lost" {
			t.Errorf("it recovered %+v", done)
		}
		for _, name := range done.Nodes {
			bt.OK(t, r.client.RemoveNode(r.ctx, name))
			delete(r.Nodes, name)
		}
		bt.Equal(t, "nodes", len(r.settle().Nodes), 2)
		r.awaitWhole()
		for _, name := range []string{"lost", "sound"} {
			r.wantLogOnEach(bt.Must(r.client.LookupTopic(r.ctx, name))(t), 20)
		}
	})
}

func TestADamagedCopyIsRecoveredWithGapsAndGivesNoOffsetOutAgain(t *testing.T) {
	// With small segments the cut is in a sealed one, and otherwise it takes the end of the log.
	for state, segmentBytes := range map[string]int64{"damaged": 1 << 10, "lost": 0} {
		onThree(t, func(t *testing.T, r *fixture) {
			topic := r.create("t", wire.TopicOptions{SegmentBytes: segmentBytes}, wire.Layout{Replicas: 1, On: []string{"a"}})
			r.fill(topic, 0, 300)
			time.Sleep(time.Second)
			r.Nodes["a"].Stop()
			r.flip("a", 125)
			file, at := r.locate("a", 295)
			bt.OK(t, r.Nodes["a"].Disk.CutShort(file, at))
			r.Nodes["a"].Start()
			r.awaitProblem("b", "a", state)

			done := bt.Must(r.client.Recover(r.ctx, wire.RecoverOptions{From: "a", Topic: "t"}))(t)
			bt.Equal(t, "missing", done.Partitions[0].Missing, []wire.Range{{First: 120, End: 130}, {First: 290, End: 300}})
			r.fill(topic, 300, 310)
			r.move(topic, "b", "c")
			var offsets []wire.Offset
			for m, err := range topic.Read(r.ctx, wire.Earliest(), wire.Latest()) {
				bt.OK(t, err)
				offsets = append(offsets, m.Offset)
			}
			bt.Equal(t, "offsets", offsets, append(append(bt.Count(0, 120), bt.Count(130, 290)...), bt.Count(300, 310)...))
		})
	}
}

func TestAPartitionWhoseOnlyCopyIsLostBeginsAgainEmpty(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		topic := r.create("t", wire.TopicOptions{}, wire.Layout{Replicas: 1, On: []string{"a"}})
		r.fill(topic, 0, 10)
		r.Nodes["a"].Kill(nil)
		bt.OK(t, r.Nodes["a"].Disk.Delete("/data/state/CONFIRMED"))
		r.Nodes["a"].Start()
		r.awaitProblem("b", "a", "refilling")
		time.Sleep(time.Second)
		done := bt.Must(r.client.Recover(r.ctx, wire.RecoverOptions{From: "a", Topic: "t"}))(t)
		bt.Equal(t, "kept", done.Partitions[0].Kept, wire.Range{})
		r.awaitWhole()
		r.fill(topic, 0, 5)
		r.wantLog(topic, 5)
		bt.Equal(t, "what was set aside", len(r.files("a", "/data/damaged/replaced/topics", "")), 1)
	})
}

func TestACopyThatARecoveryAbandonsIsKeptUntilItsReplacementIsWhole(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		topic := r.create("t", wire.TopicOptions{}, wire.Layout{Replicas: 2, On: []string{"a", "b"}})
		r.fill(topic, 0, 10)
		r.Nodes["b"].Stop()
		time.Sleep(5 * time.Second)
		bt.Must(r.client.Recover(r.ctx, wire.RecoverOptions{From: "a", Topic: "t"}))(t)
		r.Nodes["a"].Kill(nil)
		r.Nodes["b"].Start()
		time.Sleep(10 * time.Second)
		bt.Must(r.client.Recover(r.ctx, wire.RecoverOptions{From: "b", Topic: "t"}))(t)
		r.wantLog(topic, 10)
	})
}
