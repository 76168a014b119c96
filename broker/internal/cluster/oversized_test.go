package cluster_test

import (
	"testing"

	bt "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

func TestATrimInsideASegmentSurvivesTheLeader(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		topic := r.onA(wire.TopicOptions{})
		r.fill(topic, 0, 6000) // so many that Raft's own entries count for little
		stats := func() wire.TopicStats { return bt.Must(topic.Stats(r.ctx))(t)[0] }
		bt.OK(t, topic.Update(r.ctx, wire.TopicUpdate{MaxBytes: new(stats().Bytes / 2)}))
		r.Nodes["a"].Stop()
		r.fill(topic, 6000, 6010)
		if start := r.wantLog(topic, 6010); start < 3000 || start > 3700 {
			t.Errorf("the log starts at %d: %+v", start, stats())
		}
	})
}
