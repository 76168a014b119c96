package conformance

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	"github.com/reel/reel/engine"
	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

// Partitions are a broker's, so these tests have no embedded form.

// fourPartitions returns a subscription to four partitions of 100 messages, and
// the time of each one's fifty-first.
func fourPartitions(t *testing.T, s *Server) (*client.Subscription, wire.Position) {
	ctx := t.Context()
	topic := Must(s.Dial(client.Options{}).TopicWith(ctx, "t", wire.TopicOptions{}, wire.Layout{Partitions: 4}))(t)
	var middle time.Time
	for half := range 2 {
		time.Sleep(time.Second)
		middle = time.Now()
		for i := range 4 {
			Must(topic.Partition(i).Append(ctx, Numbered(50*half, 50*half+50)...))(t)
		}
	}
	return Must(topic.Subscribe(ctx, "s", wire.SubscriptionOptions{Mode: wire.Shared}))(t), wire.AtTime(middle)
}

func onPartition(t *testing.T, s *Server, name string) *engine.Subscription {
	return Must(Must(s.Engine.LookupTopic(t.Context(), name))(t).LookupSubscription(t.Context(), "s"))(t)
}

func TestSeekAcrossPartitionsNeitherLosesNorRepeats(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, server := t.Context(), Start(t, broker.Options{})
		sub, middle := fourPartitions(t, server)
		var told resets
		c := Must(sub.Attach(ctx, wire.ConsumerOptions{OnReset: told.add}))(t)
		Take(t, c, 130)
		Is(t, ErrorOf(sub.Seek(ctx, wire.AtOffset(50))), wire.ErrInvalid, "partition")

		// One partition is slow to answer, as it waits for a consumer that takes nothing.
		sink := engine.Sink{Deliver: func(*wire.Delivery) bool { return false }, Reset: func(wire.Reset) {}}
		Must(onPartition(t, server, "t-partition-2").Feed(ctx, engine.FeedOptions{Name: "slow"}, sink))(t).Start()
		results := Must(sub.SeekEach(ctx, wire.SeekOptions{To: middle}))(t)
		Equal(t, "slow partition", results[2], wire.SeekResult{Partition: 2, Epoch: 2, Offset: 50, Skipped: 50, Unconfirmed: []string{"slow"}})

		got := make([][]wire.Offset, 4)
		for _, m := range TakeAll(t, c) {
			got[m.Partition] = append(got[m.Partition], m.Offset)
		}
		half := Count(50, 100)
		Equal(t, "by partition", got, [][]wire.Offset{half, half, half, half})
		Equal(t, "resets", len(told), 4)
	})
}

func TestPartialSeekNamesThePartitionsThatMoved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx := t.Context()
		s := Start(t, broker.Options{})
		first, middle := fourPartitions(t, s)
		OK(t, Must(first.Attach(ctx, wire.ConsumerOptions{}))(t).Close()) // so that a lease has been granted
		// After a crash a seek waits for the old leases, which leaves time for another seek
		// to come between its check and its move.
		s.Kill()
		s.Start()
		sub := Must(Must(s.Dial(client.Options{}).LookupTopic(ctx, "t"))(t).LookupSubscription(ctx, "s"))(t)
		time.AfterFunc(time.Second, func() { Must(onPartition(t, s, "t-partition-1").Seek(ctx, wire.AtOffset(7)))(t) })
		results, err := sub.SeekEach(ctx, wire.SeekOptions{To: middle, IfEpoch: 1})
		Is(t, err, wire.ErrStaleEpoch, "partition 1")
		partial, _ := errors.AsType[*client.PartialError](err)
		Equal(t, "moved", partial.Done, []int{0, 2, 3})
		Equal(t, "results", len(results), 3)
		Equal(t, "backlog", Must(sub.Stats(ctx))(t).Backlog, 3*50+93)
	})
}
