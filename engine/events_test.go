package engine_test

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/reel/reel/engine"
	"github.com/reel/reel/internal/vfs/memfs"
)

// recordEvents returns a func for Events, and one that returns the only event that it got.
func recordEvents[E any](t *testing.T) (record func(E), only func() E) {
	events := make(chan E, 100)
	return func(e E) { events <- e }, func() E {
		t.Helper()
		synctest.Wait()
		equal(t, len(events), 1)
		return <-events
	}
}

func TestEventsTellOfEvictionAndOnceOfDamage(t *testing.T) {
	evicted, eviction := recordEvents[engine.EvictionEvent](t)
	damaged, damage := recordEvents[engine.DamageEvent](t)
	o := engine.Options{Events: &engine.Events{Eviction: evicted, Damage: damaged}}
	withHarness(t, o, func(r *harness) {
		r.create(engine.TopicOptions{SegmentBytes: 500}, engine.SubscriptionOptions{})
		r.fill(1000, 10, nil)
		r.ok(r.topic.Configure(r.ctx, engine.TopicOptions{MaxBytes: 2000, Evict: true}))
		equal(r, eviction(), engine.EvictionEvent{Topic: "t", Subscription: "s", Lost: engine.Range{End: r.topic.Offsets().First}})
	})
	withHarness(t, o, func(r *harness) {
		r.create(engine.TopicOptions{}, engine.SubscriptionOptions{})
		r.fill(5, 1, nil)
		at := r.topic.Stats().Bytes
		r.fill(5, 1, nil)
		r.ok(r.e.Close())
		overwrite(r.fs, logFiles(r.fs, dataDir, ".log")[0], at+65, []byte("x"))
		r.open()
		for range 2 {
			r.fails(r.topic.ViewBatches(r.ctx, 5, 1, func([]byte) error { return nil }), engine.ErrCorrupt)
		}
		r.fails(damage().Err, engine.ErrCorrupt, "offsets 5")
	})
}

func TestABlockedEventHoldsUpNothingAndMayCloseTheEngine(t *testing.T) {
	const n = 70_000
	events := new(engine.Events)
	withHarness(t, engine.Options{Events: events}, func(r *harness) {
		proceed, closed := make(chan struct{}), make(chan error)
		var heard, dropped int
		var first engine.DeadLetterEvent
		events.Dropped = func(n int) { dropped += n }
		events.DeadLetter = func(e engine.DeadLetterEvent) {
			heard++
			if heard == 1 {
				first = e
				<-proceed
				closed <- r.e.Close()
			}
		}
		r.restart()
		r.create(engine.TopicOptions{}, engine.SubscriptionOptions{})
		r.fill(n, 1000, nil)
		c := r.attachUnlimited()
		r.eachBatch(c, func(ms []engine.Message) { r.ok(c.Reject("bad", receipts(ms)...)) })
		r.sync()
		equal(r, r.describe().Totals.DeadLettered, n)
		close(proceed)
		r.ok(<-closed)
		synctest.Wait()
		equal(r, first, engine.DeadLetterEvent{Topic: "t", Subscription: "s", Attempts: 1, Reason: "rejected: bad"})
		equal(r, heard+dropped, n)
		equal(r, dropped > 0, true)
	})
}

func TestADiskErrorIsAnEventEndsAProducerAndIsWaitedOutByWork(t *testing.T) {
	for topic, match := range map[string]func(memfs.Op) bool{"t": inLog, "": inState} {
		failed, failure := recordEvents[engine.FailureEvent](t)
		withHarness(t, engine.Options{Events: &engine.Events{Failure: failed}}, func(r *harness) {
			r.create(engine.TopicOptions{}, engine.SubscriptionOptions{})
			r.fill(1, 1, nil) // creates the log
			r.seek(1)
			c, ended := r.attach(engine.ConsumerOptions{}), make(chan error, 1)
			ctx, stop := context.WithCancel(r.ctx)
			defer stop()
			go func() {
				ended <- c.Work(ctx, engine.WorkOptions{}, func(context.Context, engine.Message) error { stop(); return nil })
			}()
			if topic == "" {
				r.failState()
			} else {
				r.breakDisk(match)
				p := must(r.topic.Producer(engine.ProducerOptions{}))
				r.ok(p.Send(r.ctx, engine.Record{}))
				r.fails(p.Close(), engine.ErrFailed)
				equal(r, p.Stats().Unknown+p.Stats().Refused, 1)
			}
			event := failure()
			equal(r, event.Topic, topic)
			r.fails(event.Err, engine.ErrFailed)
			r.mendDisk()
			r.fill(1, 1, nil)
			r.fails(<-ended, context.Canceled)
		})
	}
}
