package engine_test

import (
	"strconv"
	"testing"
	"time"

	"github.com/reel/reel/engine"
)

func TestTheLastSequenceSurvivesAPowerCut(t *testing.T) {
	withHarness(t, engine.Options{SyncInterval: time.Hour}, func(r *harness) {
		r.createTopic(engine.TopicOptions{})
		must(r.topic.AppendWith(r.ctx, engine.AppendOptions{Producer: "p", Sequence: 7}, engine.Record{}))
		before, _ := r.topic.LastSequence("p")
		r.crash()
		after, _ := r.topic.LastSequence("p")
		equal(r, [2]uint64{before, after}, [2]uint64{7, 7})
	})
}

func TestATopicForgetsItsIdlestProducersPastALimit(t *testing.T) {
	const limit = 1 << 16
	withHarness(t, engine.Options{SyncInterval: time.Hour}, func(r *harness) {
		r.createTopic(engine.TopicOptions{})
		for i := range limit + 1 {
			must(r.topic.AppendWith(r.ctx, engine.AppendOptions{Producer: strconv.Itoa(i), Sequence: 1}, engine.Record{}))
		}
		must(r.topic.AppendWith(r.ctx, engine.AppendOptions{Producer: "0", Sequence: 2}, engine.Record{}))
		r.restart()
		for name, want := range map[int]bool{0: true, 1: false, limit / 8: false, limit / 4: true, limit: true} {
			_, known := r.topic.LastSequence(strconv.Itoa(name))
			equal(r, known, want)
		}
	})
}
