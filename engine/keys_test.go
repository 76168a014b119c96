package engine_test

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/engine"
)

func TestAKeyMovesOnlyOnceItsHolderIsDone(t *testing.T) {
	const keys = 40
	for _, leaves := range []bool{false, true} {
		t.Run(fmt.Sprint("holder leaves=", leaves), func(t *testing.T) {
			withSub(t, engine.SubscriptionOptions{Mode: engine.KeyShared}, func(r *harness) {
				r.fill(2*keys, 25, byKeys(keys))
				a := r.attach(engine.ConsumerOptions{Name: "A"})
				held := r.want(r.drain(a), "0-79")
				b := r.attach(engine.ConsumerOptions{Name: "B"})
				r.fill(keys, 25, byKeys(keys))

				r.want(r.drain(b), "")
				kept := r.drain(a)
				if len(kept) == 0 || len(kept) == keys {
					r.Fatalf("A kept %d of %d keys", len(kept), keys)
				}
				blocked := r.describe().Blocked[0]
				equal(r, fmt.Sprint(blocked.Holder, " ", blocked.Waiting), "A 1")
				equal(r, string(blocked.Key), string(held[blocked.Offset].Key))

				if leaves {
					r.ok(a.Close())
					r.want(r.drain(b), "0-119")
					return
				}
				r.ack(a, held[:keys]...)
				r.want(r.drain(b), "")
				r.ack(a, held[keys:]...)
				r.want(sorted(kept, r.drain(b)), "80-119")
			})
		})
	}
}

func heapInUse() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // the second empties the pools
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestASlowConsumerCostsLittleAndHoldsUpNobody(t *testing.T) {
	n := scaled(100_000, 1_000_000)
	withSub(t, engine.SubscriptionOptions{Mode: engine.KeyShared}, func(r *harness) {
		r.fill(n, 1000, byKeys(1000))
		slow, quick := r.attachFeed(engine.FeedOptions{MaxInFlight: engine.Unlimited}), r.attachUnlimited()
		before, got := heapInUse(), 0
		r.eachBatch(quick, func(ms []engine.Message) {
			got += len(ms)
			r.ack(quick, ms...)
		})
		// Fake time moves only once every goroutine is asleep, so nothing spins.
		r.sleep(time.Minute)
		if grown := heapInUse() - before; grown > 16<<20 {
			r.Fatalf("the heap grew by %d bytes", grown)
		}
		slow.Grant(1, n)
		if rest := len(slow.got()); got < n/3 || rest < n/3 || got+rest != n {
			r.Fatalf("the quick consumer got %d, and then the slow one %d", got, rest)
		}
	})
}

// withOwnKey makes a record of under 100 bytes, so that 10,000 fit a window of 1 MiB.
func withOwnKey(i int, rec *engine.Record) {
	rec.Key, rec.Value = fmt.Append(nil, i), make([]byte, 80)
}

func TestManyConsumersGetTheirKeysInWorthwhileShares(t *testing.T) {
	const consumerCount, n = 256, 10_000
	withSub(t, engine.SubscriptionOptions{Mode: engine.KeyShared}, func(r *harness) {
		consumers := make([]*engine.Consumer, consumerCount)
		for i := range consumers {
			consumers[i] = r.attachUnlimited()
		}
		r.fill(n, 100, withOwnKey)
		var buf engine.Buffer
		got := 0
		for _, c := range consumers {
			got += len(must(c.ReceiveBatch(r.ctx, &buf)))
		}
		equal(r, got, n)
	})
}

func TestWholeBatchesAreNotSentForAllOfAWideWindow(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{Mode: engine.KeyShared}, func(r *harness) {
		for range 255 {
			r.attachUnlimited()
		}
		r.fill(10_000, 100, withOwnKey)
		var sizes []int
		f := must(r.sub.Feed(r.ctx, engine.FeedOptions{Window: 1000, WholeBatches: true}, engine.Sink{Deliver: func(d *engine.Delivery) bool {
			sizes = append(sizes, len(d.Batches))
			return true
		}}))
		f.Start()
		synctest.Wait()
		if len(sizes) == 0 || slices.Max(sizes) > 300<<10 {
			r.Fatalf("the deliveries had %v bytes", sizes)
		}
	})
}

func TestStatsNameTheLookAheadLimit(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{Mode: engine.KeyShared, StrictOrder: true}, func(r *harness) {
		stuck := make([]engine.Record, 1<<16)
		for i := range stuck {
			stuck[i].Key = []byte("stuck")
		}
		for range 17 {
			r.append(stuck...)
		}
		r.append(engine.Record{Key: []byte("free")})
		c := r.attachUnlimited()
		first := r.drain(c)
		equal(r, listOffsets(offsetsOf(first)), "0")
		if limit := r.sub.Stats().Limit; !strings.Contains(limit, "look-ahead") {
			r.Fatalf("the limit is %q", limit)
		}
		r.ack(c, first...)
		equal(r, r.take(c, 1)[0].Offset, 1)
	})
}

func TestStrictOrderHoldsAKeyAcrossANack(t *testing.T) {
	for _, strict := range []bool{false, true} {
		t.Run(fmt.Sprint("strict=", strict), func(t *testing.T) {
			withSub(t, engine.SubscriptionOptions{Mode: engine.KeyShared, StrictOrder: strict, MaxAttempts: 2}, func(r *harness) {
				r.fill(5, 5, func(i int, rec *engine.Record) { rec.Key = []byte{"aaabb"[i]} })
				c := r.attachUnlimited()
				r.ok(c.Nack(5*time.Second, r.want(r.take(c, 1), "0")[0].Receipt))
				if !strict {
					r.want(r.consume(c), "1-4")
					return
				}
				r.want(r.consume(c), "3-4")
				r.restart()
				p := r.attachFeed(engine.FeedOptions{Window: 100, Prefetches: true})
				r.want(p.got(), "")
				r.sleep(5 * time.Second)
				r.want(p.got(), "0")
				r.ok(p.Nack(1, engine.AnyPass, 0, engine.Range{End: 1}))
				equal(r, len(r.deadLetters()), 1)
				r.want(p.got(), "1")
				r.ok(p.Ack(1, engine.Range{First: 1, End: 2}))
				r.want(p.got(), "2")
			})
		})
	}
}
