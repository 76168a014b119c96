package report

import (
	"testing"
	"time"

	"github.com/reel/reel/wire"
)

func TestAStuckSubscriptionIsExplained(t *testing.T) {
	now := time.Unix(1e9, 0)
	topic := wire.TopicStats{
		Name: "orders", Partition: 1, Offsets: wire.Range{First: 100, End: 2100}, Bytes: 3 << 20, Delayed: 5,
		Options: wire.TopicOptions{Format: wire.Decaton}, Forms: wire.FormCounts{Envelope: 7, Header: 1993},
		HeldBy: &wire.RetentionHold{Subscription: "billing", Offset: 104, State: "in flight"},
	}
	stuck := wire.SubscriptionInfo{
		Name: "billing", Partition: 1, Options: wire.SubscriptionOptions{Mode: wire.KeyShared}, Error: "the dead-letter topic is full",
		SubscriptionStats: wire.SubscriptionStats{Epoch: 2, Backlog: 1996, Ready: 1981, InFlight: 10, Delayed: 5, Limit: "look-ahead"},
		Oldest:            &wire.OldestMessage{Offset: 104, Time: now.Add(-90 * time.Minute), State: "in flight", Consumer: "a", Failures: 2},
		Consumers: []wire.ConsumerInfo{
			{Name: "a", Role: "active", InFlight: 10, MaxInFlight: 10, Oldest: 104, Delivered: 16},
			{Name: "b", Role: "active", Form: wire.FormEnvelope, MaxInFlight: wire.Unlimited},
		},
		Lanes: []wire.LaneInfo{
			{State: "served", Consumers: 2, Backlog: 1990, InFlight: 10},
			{Name: "v2", LaneOptions: wire.LaneOptions{Policy: wire.Fallback}, State: "grace", Backlog: 1},
		},
		Blocked: []wire.BlockedKey{{Key: []byte("k\x1b"), Offset: 104, Holder: "a", Waiting: 1980}},
		Totals:  wire.Totals{Delivered: 16, Acked: 4, Failed: 2},
	}
	done := wire.SubscriptionInfo{Name: "audit", Partition: 1, Floor: 2100}
	elsewhere := wire.SubscriptionInfo{Name: "audit", Paused: true}

	const want = `topic "orders", partition 1: 2,000 messages (100-2099), 3.0 MiB, 5 not yet due
  retention is held back by subscription "billing", at offset 104 (in flight)
  forms appended since the engine opened: 7 envelope, 1,993 header, 0 native
  SUBSCRIPTION  MODE        EPOCH  BACKLOG  READY  IN FLIGHT  DELAYED  CONSUMERS
  audit         -           0      0        0      0          0        0
  billing       key-shared  2      1,996    1,981  10         5        2

  subscription "audit"
    everything below offset 2100 is acked

  subscription "billing"
    waiting: it met an error: the dead-letter topic is full
    waiting: it has reached a limit: look-ahead
    waiting: consumer "a" has no room: it holds 10 unacked messages, from offset 104
    waiting: lane "v2" holds 1 message for a grace period, in case its consumers return
    waiting: key "k\x1b" has 1,980 messages behind offset 104, which consumer "a" holds
    oldest unacked: offset 104, in flight at consumer "a", after 2 failed attempts, appended 1h30m ago
    since the engine opened: 16 delivered, 4 acked, 2 failed
    CONSUMER  ROLE    FORM      IN FLIGHT  LIMIT  OLDEST  DELIVERED
    a         active  -         10         10     104     16
    b         active  envelope  0          -      -       0
    LANE    POLICY    STATE   CONSUMERS  BACKLOG  IN FLIGHT  FALLBACKS
    (base)  -         served  2          1,990    10         0
    v2      fallback  grace   0          1        0          0
`
	p := NewPartition(topic, 2, []wire.SubscriptionInfo{elsewhere, done, stuck})
	if got := Text([]Partition{p}, true, now); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}
