package conformance

import (
	"testing"

	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

func TestNamingADefaultIsNoConflict(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		w.setup(0, wire.SubscriptionOptions{})
		Must(w.topic("t", wire.TopicOptions{SegmentBytes: 1 << 30, LanePolicy: wire.Fallback}))(w)
		Is(w, ErrorOf(w.topic("t", wire.TopicOptions{LanePolicy: wire.Hold})), wire.ErrConflict, "LanePolicy fallback, not hold")
	})
}
