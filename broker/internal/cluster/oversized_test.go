package cluster_test

import (
	"testing"

	bt "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

func TestATrimInsideASegmentSurvivesTheLeader(t *testing.T) {
	onThree(t, func(t *testing.T, r *fixture) {
		topic := r.onA(wire.TopicOptions{})
		r.fill(topic, 0, 600)
		stats := func() wire.TopicStats { return bt.Must(topic.Stats(r.ctx))(t)[0] }
		bt.OK(t, topic.Update(r.ctx, wire.TopicUpdate{MaxBytes: new(stats().Bytes / 2)}))
		r.Nodes["a"].Stop()
		r.fill(topic, 600, 610)
		if start := r.wantLog(topic, 610); start < 300 || start > 450 {
			t.Errorf("the log starts at %d: %+v", start, stats())
		}
	})
}
