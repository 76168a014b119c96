package client_test

import (
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/client"
	. "github.com/reel/reel/internal/testing/brokertest"
)

// filled returns a subscription to partitions that have ten messages each.
func (s *fixture) filled() *client.Subscription {
	for i := range s.topic.Partitions() {
		Must(s.topic.Partition(i).Append(s.ctx, Numbered(0, 10)...))(s)
	}
	return Must(s.topic.Subscribe(s.ctx, "s", client.SubscriptionOptions{Mode: client.Shared}))(s)
}

func (s *fixture) floors(sub *client.Subscription) (floors []client.Offset) {
	for _, info := range Must(sub.Describe(s.ctx))(s) {
		floors = append(floors, info.Floor)
	}
	return floors
}

func TestUndoUndoesOnlyTheLastCommand(t *testing.T) {
	withFixture(t, 3, func(s *fixture) {
		sub := s.filled()
		undo := func(want ...client.Offset) {
			s.Helper()
			Must(sub.SeekWith(s.ctx, client.SeekOptions{Undo: true}))(s)
			Equal(s, "floors", s.floors(sub), want)
		}
		Is(s, ErrorOf(sub.SeekWith(s.ctx, client.SeekOptions{Undo: true})), client.ErrConflict, "no seek to undo")
		Must(sub.Partition(2).Seek(s.ctx, client.AtOffset(1)))(s)
		undo(0, 0, 0)
		Must(sub.Seek(s.ctx, client.Latest()))(s)
		undo(0, 0, 0)
		undo(10, 10, 10)
		Must(sub.Partition(0).Seek(s.ctx, client.AtOffset(9)))(s)
		undo(10, 10, 10)
		undo(9, 10, 10)
		Must(sub.Partition(1).Seek(s.ctx, client.AtOffset(5)))(s)
		undo(9, 10, 10)

		time.Sleep(time.Second)
		embedded := Must(Must(s.Engine.LookupTopic(s.ctx, "t"))(s).LookupSubscription(s.ctx, "s"))(s)
		Must(embedded.Seek(s.ctx, client.AtOffset(3)))(s)
		undo(9, 10, 10)
	})
}

func TestConditionalSeekChecksEveryPartitionFirst(t *testing.T) {
	withFixture(t, 3, func(s *fixture) {
		sub, toEnd := s.filled(), client.SeekOptions{To: client.Latest()}
		Must(sub.Partition(0).Seek(s.ctx, client.AtOffset(0)))(s)
		Is(s, ErrorOf(sub.SeekWith(s.ctx, client.SeekOptions{To: client.Latest(), IfEpoch: 1})), client.ErrStaleEpoch, "partition 0")
		Is(s, ErrorOf(sub.SeekEachIf(s.ctx, toEnd, []client.Epoch{2, 1, 2})), client.ErrStaleEpoch, "partition 2")
		for _, epochs := range [][]client.Epoch{nil, {2, 1}, {2, 0, 1}} {
			Is(s, ErrorOf(sub.SeekEachIf(s.ctx, toEnd, epochs)), client.ErrInvalid)
		}
		Equal(s, "after the refusals", s.floors(sub), []client.Offset{0, 0, 0})
		Must(sub.SeekEachIf(s.ctx, toEnd, []client.Epoch{2, 1, 1}))(s)
		Equal(s, "after the seek", s.floors(sub), []client.Offset{10, 10, 10})
	})
}

func TestUpdateKeepsTheOtherOptionsOnEveryPartition(t *testing.T) {
	withFixture(t, 2, func(s *fixture) {
		sub := s.filled()
		OK(s, s.topic.Configure(s.ctx, client.TopicOptions{MaxBytes: 1 << 20, Evict: true}))
		OK(s, s.topic.Update(s.ctx, client.TopicUpdate{MaxAge: new(time.Hour), Evict: new(false)}))
		for _, stats := range Must(s.topic.Stats(s.ctx))(s) {
			Equal(s, "topic", stats.Options, client.TopicOptions{MaxBytes: 1 << 20, MaxAge: time.Hour})
		}
		OK(s, sub.Update(s.ctx, client.SubscriptionUpdate{MaxAttempts: new(3), DeadLetter: new("")}))
		Is(s, sub.Update(s.ctx, client.SubscriptionUpdate{StrictOrder: new(true)}), client.ErrInvalid, "key-shared")
		Equal(s, "subscription", Must(sub.Partition(1).Options(s.ctx))(s),
			client.SubscriptionOptions{Mode: client.Shared, MaxAttempts: 3, DeadLetter: "t/s/dead"})
	})
}

func TestPromotionChecksEveryPartitionFirst(t *testing.T) {
	withFixture(t, 2, func(s *fixture) {
		sub := s.filled()
		OK(s, sub.SetLane(s.ctx, "canary", client.LaneOptions{Policy: client.Hold}))
		base := Must(sub.Attach(s.ctx, client.ConsumerOptions{}))(s)
		Must(sub.Partition(0).Attach(s.ctx, client.ConsumerOptions{Lane: "canary"}))(s)
		Is(s, sub.PromoteLane(s.ctx, "canary"), client.ErrConflict, "partition 1", "no consumer")
		Equal(s, "partition 0", Must(sub.Describe(s.ctx))(s)[0].Lanes[1].State, "served")
		Equal(s, "messages", len(TakeAll(s, base)), 20)
		OK(s, sub.ForcePromoteLane(s.ctx, "canary"))
		Equal(s, "partition 1", Must(sub.Describe(s.ctx))(s)[1].Lanes[1].State, "promoted")
	})
}

func TestPromotionHoldsOnANewPartition(t *testing.T) {
	withFixture(t, 1, func(s *fixture) {
		sub := Must(s.topic.Subscribe(s.ctx, "s", client.SubscriptionOptions{Mode: client.Shared}))(s)
		old := Must(sub.Attach(s.ctx, client.ConsumerOptions{}))(s)
		promoted := Must(sub.Attach(s.ctx, client.ConsumerOptions{Lane: "canary"}))(s)
		OK(s, sub.PromoteLane(s.ctx, "canary"))
		OK(s, sub.SetLane(s.ctx, "canary", client.LaneOptions{Policy: client.Hold}))
		Must(s.topic.Grow(s.ctx, 1))(s)
		synctest.Wait()
		Must(s.topic.Partition(1).Append(s.ctx, Numbered(0, 10)...))(s)
		Equal(s, "the old version's", len(TakeAll(s, old)), 0)
		Equal(s, "the promoted one's", len(TakeAll(s, promoted)), 10)
	})
}

func TestRestartedConsumerIsWarnedOfTheNewCanary(t *testing.T) {
	withFixture(t, 1, func(s *fixture) {
		var log strings.Builder
		peer := s.Dial(client.Options{Logger: slog.New(slog.NewTextHandler(&log, nil))})
		sub := Must(Must(peer.LookupTopic(s.ctx, "t"))(s).Subscribe(s.ctx, "s", client.SubscriptionOptions{}))(s)
		promoted := Must(sub.Attach(s.ctx, client.ConsumerOptions{Lane: "canary"}))(s)
		OK(s, sub.PromoteLane(s.ctx, "canary"))
		OK(s, sub.SetLane(s.ctx, "canary", client.LaneOptions{}))
		OK(s, promoted.Close())
		Equal(s, "logged before the restart", log.String(), "")
		Must(sub.Attach(s.ctx, client.ConsumerOptions{Lane: "canary"}))(s)
		warning := func() string { return Must(sub.Describe(s.ctx))(s)[0].Consumers[0].Warning }
		if !strings.Contains(log.String(), "base lane has no consumer") || warning() == "" {
			s.Errorf("the log has %q, and the warning is %q", &log, warning())
		}
		Must(sub.Attach(s.ctx, client.ConsumerOptions{}))(s)
		Equal(s, "once the base lane is served", warning(), "")
	})
}
