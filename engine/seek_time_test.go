package engine_test

import (
	"testing"
	"time"

	"github.com/reel/reel/engine"
)

func TestALogThatIsAheadOfTheClockSaysSo(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{}, func(r *harness) {
		r.fill(1, 1, nil)
		equal(r, r.topic.Stats().Ahead, 0)
		r.skew.Store(-int64(time.Hour))
		r.fill(1, 1, nil)
		equal(r, r.topic.Stats().Ahead, time.Hour)
		equal(r, must(r.sub.Seek(r.ctx, engine.AtTime(time.Now().Add(-time.Hour)))).Ahead, time.Hour)
		r.sleep(time.Hour)
		equal(r, r.topic.Stats().Ahead, 0)
	})
}
