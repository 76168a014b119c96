package engine_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/engine"
	"github.com/reel/reel/wire"
)

// inLanes puts offset i in the lane that the i-th letter of pattern, repeated,
// names. A dot is the base lane.
func inLanes(pattern string) func(int, *engine.Record) {
	return func(i int, rec *engine.Record) {
		byKeys(3)(i, rec)
		rec.Meta.Lane = strings.Trim(pattern[i%len(pattern):][:1], ".")
	}
}

func (r *harness) inLane(lane string) *engine.Consumer {
	r.Helper()
	return r.attach(engine.ConsumerOptions{Lane: lane})
}

func (r *harness) lanes() string {
	var parts []string
	for _, l := range r.describe().Lanes {
		parts = append(parts, fmt.Sprintf("%q %s %d", l.Name, l.State, l.Backlog))
	}
	return strings.Join(parts, ", ")
}

func TestEveryMixOfProducersAndConsumersUnderEachPolicy(t *testing.T) {
	eachMode(t, func(t *testing.T, mode engine.Mode) {
		for _, policy := range []engine.LanePolicy{engine.Fallback, engine.Hold} {
			for _, producers := range []string{".", "c", ".c"} {
				for _, consumers := range []string{".", "c", ".c"} {
					withSub(t, engine.SubscriptionOptions{Mode: mode, LanePolicy: policy}, func(r *harness) {
						mixLanes(r, policy, producers, consumers)
					})
				}
			}
		}
	})
}

func mixLanes(r *harness, policy engine.LanePolicy, producers, consumers string) {
	const n = 200
	r.fill(n, 30, inLanes(producers)) // before any consumer has started
	attached, want := map[byte]*engine.Consumer{}, map[byte][]engine.Offset{}
	for _, lane := range []byte(consumers) {
		attached[lane] = r.inLane(strings.Trim(string(lane), "."))
	}
	pending := n
	for i := range n {
		lane := producers[i%len(producers)]
		if attached[lane] == nil && policy == engine.Fallback {
			lane = '.'
		}
		if attached[lane] != nil {
			want[lane], pending = append(want[lane], engine.Offset(i)), pending-1
		}
	}
	for _, lane := range []byte(consumers) {
		r.want(r.consume(attached[lane]), listOffsets(want[lane]))
	}
	equal(r, r.sub.Stats(), engine.SubscriptionStats{Epoch: 1, Backlog: uint64(pending), Ready: uint64(pending)})
}

func TestACrashedCanaryFallsBackOnlyAfterItsGrace(t *testing.T) {
	eachMode(t, func(t *testing.T, mode engine.Mode) {
		withSub(t, engine.SubscriptionOptions{Mode: mode, LaneGrace: time.Minute}, func(r *harness) {
			canary := r.attachFeed(engine.FeedOptions{Lane: "c", Window: 2})
			r.fill(6, 6, inLanes(".c"))
			r.want(canary.got(), "1 3")
			canary.Lose(0)
			r.want(r.consume(r.inLane("")), "0 2 4")
			r.sleep(50 * time.Second)
			r.restart() // the canary gets a whole grace period to come back after this

			base := r.inLane("")
			equal(r, r.lanes(), `"" served 0, "c" grace 3`)
			equal(r, r.describe().Oldest.State, "held")
			began := time.Now()
			first := must(base.Receive(r.ctx))
			equal(r, time.Since(began), time.Minute)
			equal(r, fmt.Sprint(first.Offset, first.Attempt, first.Meta.Lane), "1 2c")
			equal(r, r.describe().Lanes[1].Fallbacks, 1)

			// It returns, but a key or a role that is still held does not move.
			r.fill(2, 2, inLanes(".c"))
			back := r.inLane("c")
			early := r.want(r.drain(back), map[engine.Mode]string{engine.Shared: "3 5 7", engine.KeyShared: "3 5"}[mode])
			r.want(r.drain(base), "6")
			r.ack(base, first)
			r.want(sorted(early, r.drain(back)), "3 5 7")
		})
	})
}

func TestPromotionMakesTheCanaryTheBase(t *testing.T) {
	eachMode(t, func(t *testing.T, mode engine.Mode) {
		withSub(t, engine.SubscriptionOptions{Mode: mode}, func(r *harness) {
			r.fails(r.sub.PromoteLane(r.ctx, "c"), engine.ErrNotFound)
			old := r.attachFeed(engine.FeedOptions{Window: 1})
			canary := r.attachFeed(engine.FeedOptions{Lane: "c", Window: 100})
			r.fill(4, 4, inLanes(".c"))
			r.want(old.got(), "0")
			r.ok(r.sub.PromoteLane(r.ctx, "c"))
			old.Grant(1, 1)
			r.ok(old.Ack(1, engine.Range{End: 1}))
			r.fill(2, 2, inLanes(".c"))
			r.want(old.got(), "")
			r.want(sorted(canary.got()), "1-5")

			// The name serves for the next release, and all keep their standing across a restart.
			r.ok(r.sub.SetLane(r.ctx, "c", engine.LaneOptions{Policy: engine.Hold}))
			r.fill(2, 2, inLanes(".c"))
			r.restart()
			old = r.attachFeed(engine.FeedOptions{Window: 100, Standing: old.Standing()})
			r.want(old.got(), "")
			canary = r.attachFeed(engine.FeedOptions{Lane: "c", Window: 100, Standing: canary.Standing()})
			r.want(canary.got(), "1-6")
			r.want(r.drain(r.inLane("c")), "7")
			equal(r, r.describe().Consumers[0].Role, "retired")
		})
	})
}

func TestRetirementDisposesOfPendingMessages(t *testing.T) {
	for to, want := range map[engine.Disposal]struct{ base, dead string }{
		engine.ToBase: {"0 2-7", ""}, engine.ToDeadLetter: {"0 2 4 6", "3 5 7"}, engine.Discard: {"0 2 4 6", ""},
	} {
		withSub(t, engine.SubscriptionOptions{LanePolicy: engine.Hold}, func(r *harness) {
			r.fill(6, 6, inLanes(".c"))
			canary := r.inLane("c")
			held := r.want(r.take(canary, 1), "1")
			r.ok(r.sub.RetireLane(r.ctx, "c", to))
			r.want(r.drain(canary), "")
			r.ack(canary, held...)
			r.fill(2, 2, inLanes(".c"))
			r.ok(r.sub.SetLane(r.ctx, "c", engine.LaneOptions{}))
			r.fill(1, 1, inLanes("c"))

			r.want(r.drain(canary), "")
			r.want(r.consume(r.inLane("")), want.base)
			r.want(r.consume(r.inLane("c")), "8")
			var dead []string
			for _, m := range r.deadLetters() {
				equal(r, m.Meta.Lane+": "+header(m, "reel-reason"), `c: lane "c" was retired`)
				dead = append(dead, string(m.Value))
			}
			equal(r, strings.Join(dead, " "), want.dead)
			equal(r, r.sub.Stats().Backlog, 0)
		})
	}
}

func TestEndingACanaryUnderLoadLosesAndDoublesNothing(t *testing.T) {
	const n = 4000
	eachMode(t, func(t *testing.T, mode engine.Mode) {
		for _, promote := range []bool{true, false} {
			withSub(t, engine.SubscriptionOptions{Mode: mode}, func(r *harness) {
				ctx, cancel := context.WithCancel(r.ctx)
				var workers sync.WaitGroup
				var got [2][]engine.Message
				for i, c := range []*engine.Consumer{r.inLane(""), r.inLane("c")} {
					workers.Go(func() {
						for m, err := c.Receive(ctx); err == nil; m, err = c.Receive(ctx) {
							got[i] = append(got[i], m)
							check(c.Ack(m.Receipt))
						}
					})
				}
				r.fill(n/2, 50, inLanes("..c"))
				if promote {
					r.ok(r.sub.PromoteLane(r.ctx, "c"))
				} else {
					r.ok(r.sub.RetireLane(r.ctx, "c", engine.ToBase))
				}
				r.fill(n/2, 50, inLanes("..c"))
				synctest.Wait()
				cancel()
				workers.Wait()
				r.want(sorted(got[:]...), "0-3999")
				loser := got[map[bool]int{true: 0, false: 1}[promote]]
				equal(r, slices.ContainsFunc(loser, func(m engine.Message) bool { return m.Offset >= n/2 }), false)
			})
		}
	})
}

func TestAMessageIsSkippedOnlyByItsOwnLanesFilter(t *testing.T) {
	eachMode(t, func(t *testing.T, mode engine.Mode) {
		withSub(t, engine.SubscriptionOptions{Mode: mode, LanePolicy: engine.Hold}, func(r *harness) {
			r.fails(r.sub.SetLane(r.ctx, "c", engine.LaneOptions{Filter: "region ="}), engine.ErrInvalid, "filter")
			r.ok(r.sub.SetLane(r.ctx, "", engine.LaneOptions{Filter: "region = eu"}))
			r.fill(12, 5, func(i int, rec *engine.Record) {
				inLanes(".cd")(i, rec)
				rec.Headers = []engine.Header{{Key: "region", Value: []byte([]string{"eu", "us"}[i%2])}}
			})
			r.want(r.consume(r.inLane("")), "0 6")
			r.ok(r.sub.SetLane(r.ctx, "c", engine.LaneOptions{Filter: "region = us"}))
			r.want(r.consume(r.inLane("c")), "1 7")
			r.want(r.consume(r.inLane("d")), "2 8")
			equal(r, r.sub.Stats().Backlog, 0)
		})
	})
}

func TestRetriesDelaysAndReplaysKeepTheirLane(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{Mode: engine.Shared}, func(r *harness) {
		base, canary := r.inLane(""), r.inLane("c")
		r.fill(4, 4, func(i int, rec *engine.Record) {
			inLanes(".c")(i, rec)
			if i == 3 {
				rec.Meta.NotBefore = time.Now().Add(time.Second)
			}
		})
		r.ok(canary.Nack(time.Second, r.want(r.drain(canary), "1")[0].Receipt))
		r.sleep(time.Second)
		for range 2 {
			r.want(r.consume(base), "0 2")
			r.want(r.consume(canary), "1 3")
			r.seek(0)
		}
	})
}

func TestLanesPastTheLimitAreRefusedButTheirMessagesKept(t *testing.T) {
	withHarness(t, engine.Options{}, func(r *harness) {
		r.create(engine.TopicOptions{LanePolicy: engine.Hold}, engine.SubscriptionOptions{})
		r.fill(2*wire.MaxLanes, 500, func(i int, rec *engine.Record) { rec.Meta.Lane = fmt.Sprint(i) })
		r.want(r.drain(r.inLane("")), "")
		r.want(r.consume(r.inLane("2000")), "2000")
		for i := range wire.MaxLanes - 1 {
			r.inLane(fmt.Sprint(i))
		}
		_, err := r.sub.Attach(r.ctx, engine.ConsumerOptions{Lane: "2001"})
		r.fails(err, engine.ErrTooLarge, "1024 lanes")
		equal(r, r.sub.Stats().Backlog, 2*wire.MaxLanes-1)
	})
}
