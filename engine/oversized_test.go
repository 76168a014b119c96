package engine_test

import (
	"testing"

	"github.com/reel/reel/engine"
)

func TestANewSizeLimitKeepsTheNewestMessages(t *testing.T) {
	for _, segmentBytes := range []int64{0, 1 << 30} {
		withHarness(t, engine.Options{}, func(r *harness) {
			options := engine.TopicOptions{SegmentBytes: segmentBytes}
			r.createTopic(options)
			r.fill(30_000, 100, nil)
			options.MaxBytes = r.topic.Stats().Bytes / 3
			r.ok(r.topic.Configure(r.ctx, options))
			before := r.topic.Stats()
			if kept := before.Offsets.Len(); kept < 9000 || kept > 10_000 {
				r.Fatalf("%d messages are left", kept)
			}
			r.crash()
			r.sleep(1 << 30)
			equal(r, r.topic.Stats(), before)
			equal(r, uint64(len(r.readAll(r.topic))), before.Offsets.Len())
			for range 300 {
				r.fill(100, 100, nil)
				if bytes := r.topic.Stats().Bytes; bytes > options.MaxBytes || bytes < options.MaxBytes*3/4 {
					r.Fatalf("the topic has %d bytes, and a limit of %d", bytes, options.MaxBytes)
				}
			}
			if files := logFiles(r.fs, dataDir, ".log"); len(files) > 9 {
				r.Fatalf("the files are %v", files)
			}
		})
	}
}

func TestANewSizeLimitTrimsUpToTheOldestUnackedMessage(t *testing.T) {
	withHarness(t, engine.Options{}, func(r *harness) {
		r.create(engine.TopicOptions{}, engine.SubscriptionOptions{})
		r.fill(3000, 100, nil)
		r.seek(1050)
		r.ok(r.topic.Configure(r.ctx, engine.TopicOptions{MaxBytes: r.topic.Stats().Bytes / 3}))
		equal(r, r.topic.Offsets(), engine.Range{First: 1000, End: 3000})
		_, err := r.topic.Append(r.ctx, engine.Record{})
		r.fails(err, engine.ErrFull, "offset 1050")
		r.seek(2500)
		r.fill(1, 1, nil)
		if first := r.topic.Offsets().First; first < 2000 || first > 2500 {
			r.Fatalf("the log starts at %d", first)
		}
	})
}
