package conformance

import (
	"testing"
	"time"

	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

func TestSeekSaysThatATimeIsOutsideTheLog(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		_, sub := w.setup(3, wire.SubscriptionOptions{})
		appended := time.Now()
		time.Sleep(time.Minute)
		for by, want := range map[time.Duration][2]bool{-time.Hour: {true, false}, 0: {}, time.Minute: {}, time.Hour: {false, true}} {
			r := Must(sub.Seek(w.ctx, wire.AtTime(appended.Add(by))))(w)
			Equal(w, "before the oldest, and in the future, at "+by.String(), [2]bool{r.BeforeOldest, r.Future}, want)
		}
	})
}

func TestPromotionThatWouldLeaveNoConsumerIsRefused(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, sub := w.setup(0, wire.SubscriptionOptions{})
		base := w.attach(sub, wire.ConsumerOptions{})
		OK(w, sub.SetLane(w.ctx, "canary", wire.LaneOptions{Policy: wire.Hold}))
		Is(w, sub.PromoteLane(w.ctx, "canary"), wire.ErrConflict, "no consumer")
		w.appendLanes(topic, "")
		Equal(w, "base", Offsets(TakeAll(w, base)), Count(0, 1))
	})
}
