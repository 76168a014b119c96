package engine_test

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/engine"
	"github.com/reel/reel/internal/store/state"
)

func TestAckHolesSurviveACrashAndCostLittle(t *testing.T) {
	n := scaled(100_000, 2_000_000)
	withSub(t, engine.SubscriptionOptions{}, func(r *harness) {
		r.fill(n, 10_000, nil)
		c := r.attachUnlimited()
		r.eachBatch(c, func(ms []engine.Message) {
			var even []engine.Message
			for _, m := range ms {
				if m.Offset%2 == 0 {
					even = append(even, m)
				}
			}
			r.ack(c, even...)
		})
		r.sync()
		r.crash()

		c = r.attachUnlimited()
		next, middle := engine.Offset(1), engine.Receipt{}
		r.eachBatch(c, func(ms []engine.Message) {
			for _, m := range ms {
				equal(r, m.Offset, next)
				if int(next) == n/2+1 {
					middle = m.Receipt
				}
				next += 2
			}
		})
		equal(r, int(next), n+1)

		before := r.fs.Stats().BytesWritten
		r.ok(c.Ack(middle))
		r.sync()
		if written := r.fs.Stats().BytesWritten - before; written == 0 || written > 1000 {
			r.Fatalf("one more ack wrote %d bytes", written)
		}
	})
}

func TestNoCursorIsAheadOfTheLogAfterAPowerCut(t *testing.T) {
	for name, wait := range map[string]time.Duration{"before the save": time.Second, "after it": 2 * time.Minute} {
		t.Run(name, func(t *testing.T) {
			withHarness(t, engine.Options{SyncInterval: time.Minute}, func(r *harness) {
				r.create(engine.TopicOptions{}, engine.SubscriptionOptions{})
				r.fill(80, 10, nil)
				r.sync()
				r.fill(20, 10, nil)
				r.want(r.consume(r.attachUnlimited()), "0-99")
				r.sleep(wait)
				r.crash()
				r.fill(5, 5, nil)
				r.want(r.drain(r.attachUnlimited()), map[bool]string{true: "0-84", false: "100-104"}[wait < time.Minute])
			})
		})
	}
}

func TestAcksAreSavedWithinATenthOfASecond(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{}, func(r *harness) {
		r.fill(10, 10, nil)
		r.sleep(time.Hour)
		c := r.attachUnlimited()
		r.ack(c, r.take(c, 4)...)
		r.sleep(100 * time.Millisecond)
		r.crash()
		r.want(r.drain(r.attachUnlimited()), "4-9")
	})
}

func TestADamagedCursorIsReportedAndNeverGuessed(t *testing.T) {
	withHarness(t, engine.Options{}, func(r *harness) {
		r.create(engine.TopicOptions{SegmentBytes: 500}, engine.SubscriptionOptions{})
		r.fill(1000, 100, nil)
		r.seek(900)
		r.subscribe("other", engine.SubscriptionOptions{Start: engine.AtOffset(900)})
		r.ok(r.e.Close())

		// Save the cursor again, with one bit flipped on its way to Pebble.
		db, err := state.Open(r.fs, dataDir+"/state", state.Options{})
		r.ok(err)
		progress, err := db.Topic(1).Progress(1, 2)
		r.ok(err)
		var change state.Change
		change.SaveProgress(1, 2, progress)
		encoded := change.Bytes()
		encoded[len(encoded)-30] ^= 1
		var flipped state.Change
		r.ok(flipped.Append(encoded))
		r.ok(db.Topic(1).Commit(&flipped))
		r.ok(db.Close())
		r.open()

		_, err = r.sub.Attach(r.ctx, engine.ConsumerOptions{})
		r.fails(err, engine.ErrCorrupt, `"s"`, "seek")
		r.fill(1, 1, nil)
		other, err := r.subscribe("other", engine.SubscriptionOptions{}).Attach(r.ctx, engine.ConsumerOptions{})
		r.ok(err)
		r.want(r.consume(other), "900-1000")

		r.ok(r.topic.Configure(r.ctx, engine.TopicOptions{MaxAge: time.Second}))
		r.sleep(time.Minute)
		equal(r, r.topic.Offsets().First, 0)
		equal(r, r.topic.Stats().HeldBy.State, "damaged")

		r.seek(995)
		r.restart()
		r.want(r.drain(r.attachUnlimited()), "995-1000")
	})
}

func TestBacklogFiguresAddUp(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{Mode: engine.Shared}, func(r *harness) {
		r.fill(1000, 100, func(i int, rec *engine.Record) {
			if i >= 800 {
				rec.Meta.NotBefore = time.Now().Add(time.Hour)
			}
		})
		c := r.attach(engine.ConsumerOptions{Name: "worker"})
		ms := r.take(c, 300)
		r.ack(c, ms[100:200]...)
		r.ack(c, ms[100:200]...)
		equal(r, r.sub.Stats(), engine.SubscriptionStats{Epoch: 1, Backlog: 900, Ready: 500, InFlight: 200, Delayed: 200})
		oldest := r.describe().Oldest
		equal(r, oldest.State+" at "+oldest.Consumer, "in flight at worker")
		equal(r, oldest.Time.Equal(ms[0].Time), true)
		r.restart()
		equal(r, r.sub.Stats(), engine.SubscriptionStats{Epoch: 1, Backlog: 900, Ready: 700, Delayed: 200})
	})
}

func TestFailoverNeverHasTwoConsumersAtWork(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{Mode: engine.Failover}, func(r *harness) {
		r.fill(20, 4, nil)
		b := r.attach(engine.ConsumerOptions{Name: "B", Priority: 1})
		held := r.want(r.take(b, 10), "0-9")
		a := r.attachFeed(engine.FeedOptions{Name: "A", Window: 100})
		r.want(a.got(), "")
		equal(r, a.notified(), "active false")
		r.ack(b, held[:5]...)
		r.ok(b.Close())
		equal(r, a.notified(), "active true")
		equal(r, r.want(a.got(), "5-19")[0].Attempt, 1)

		r.fails(b.Ack(held[5].Receipt), engine.ErrClosed)
		_, err := r.tryReceive(b)
		r.fails(err, engine.ErrClosed)
		equal(r, r.sub.Stats().Backlog, 15)
	})
}

func TestExclusiveAdmitsOneConsumer(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{}, func(r *harness) {
		first := r.attach(engine.ConsumerOptions{Name: "first"})
		_, err := r.sub.Attach(r.ctx, engine.ConsumerOptions{})
		r.fails(err, engine.ErrBusy, `"first"`)
		r.fails(r.sub.Configure(r.ctx, engine.SubscriptionOptions{Mode: engine.Shared}), engine.ErrBusy)
		r.ok(first.Close())
		r.attach(engine.ConsumerOptions{})
	})
}

func TestAckThroughGoesByOrderOfHandOver(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{Mode: engine.Shared}, func(r *harness) {
		r.fill(10, 10, nil)
		c, other := r.attachUnlimited(), r.attachUnlimited()
		ms := r.want(r.take(c, 4), "0-3")
		r.want(r.take(other, 1), "4")
		later := r.want(r.take(c, 2), "5-6")
		r.ok(c.Nack(0, ms[1].Receipt))
		again := r.want(r.take(c, 2), "1 7")

		r.ok(c.Nack(0, ms[1].Receipt)) // late, so ignored
		r.ok(c.AckThrough(later[0].Receipt))
		equal(r, r.sub.Stats().InFlight, 4) // 1, 4, 6 and 7
		r.ok(c.AckThrough(again[0].Receipt))
		r.fails(other.Ack(again[1].Receipt), engine.ErrInvalid)
		r.restart()
		r.want(r.drain(r.attachUnlimited()), "4 7-9")
	})
}

func TestInFlightCapsHoldAndAcksReopenThem(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{}, func(r *harness) {
		r.fill(10, 10, nil)
		c := r.attach(engine.ConsumerOptions{MaxInFlight: 3})
		ms := r.want(r.drain(c), "0-2")
		next := make(chan engine.Message)
		go func() { next <- must(c.Receive(r.ctx)) }()
		synctest.Wait()
		r.ack(c, ms[1])
		equal(r, (<-next).Offset, 3)
		r.ok(c.Close())

		c = r.attach(engine.ConsumerOptions{MaxInFlightBytes: 1})
		batch, err := c.ReceiveBatch(r.ctx, new(engine.Buffer))
		r.ok(err)
		r.want(batch, "0 2-9")
		r.fill(1, 1, nil)
		r.want(r.drain(c), "")
		r.ack(c, batch...)
		r.want(r.drain(c), "10")
	})
}

func TestWaitingWorkersEachGetAMessageOnce(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{Mode: engine.Shared}, func(r *harness) {
		var mu sync.Mutex
		var got []engine.Message
		var workers sync.WaitGroup
		for range 5 {
			c := r.attachUnlimited()
			for range 4 {
				workers.Go(func() {
					m := must(c.Receive(r.ctx))
					mu.Lock()
					defer mu.Unlock()
					got = append(got, m)
				})
			}
			// One that gives up must not take a wake-up with it.
			ctx, cancel := context.WithTimeout(r.ctx, time.Second)
			defer cancel()
			workers.Go(func() { _, _ = c.Receive(ctx) })
		}
		r.sleep(2 * time.Second)
		r.fill(10, 1, nil)
		r.fill(10, 10, nil)
		workers.Wait()
		r.want(sorted(got), "0-19")
	})
}

func TestBetterPriorityIsServedFirst(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{Mode: engine.Shared}, func(r *harness) {
		low, high := r.attachFeed(engine.FeedOptions{Window: 100, Priority: 1}), r.attachFeed(engine.FeedOptions{Window: 5})
		synctest.Wait()
		r.fill(8, 1, nil)
		r.want(high.got(), "0-4")
		r.want(low.got(), "5-7")
	})
}

func TestFeedWithAnUnlimitedWindowNeverRunsOutOfPermits(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{}, func(r *harness) {
		a := r.attachFeed(engine.FeedOptions{Window: engine.Unlimited})
		a.Grant(1, -engine.Unlimited) // as two billion deliveries would
		r.fill(8, 1, nil)
		r.want(a.got(), "0-7")
	})
}
