package engine_test

import (
	"testing"
	"time"

	"github.com/reel/reel/engine"
)

func TestNextCanaryLeavesTheLastOnesMessagesInOrder(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{Mode: engine.KeyShared, StrictOrder: true}, func(r *harness) {
		old := r.inLane("c")
		r.fill(6, 6, inLanes("c"))
		held := r.want(r.drain(old), "0-2")
		r.ok(r.sub.PromoteLane(r.ctx, "c"))
		r.ok(r.sub.SetLane(r.ctx, "c", engine.LaneOptions{}))
		next := r.inLane("c")
		r.fill(3, 3, inLanes("c"))
		r.want(r.drain(old), "")
		r.want(r.drain(next), "6-8")
		equal(r, r.lanes(), `"" served 6, "c" served 3`)
		r.ack(old, held...)
		r.want(r.drain(old), "3-5")
	})
}

func TestCanaryWhoseConsumerCameFirstHasAGracePeriod(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{}, func(r *harness) {
		r.ok(r.sub.RetireLane(r.ctx, "c", engine.ToBase))
		early := r.inLane("c")
		r.ok(r.sub.SetLane(r.ctx, "c", engine.LaneOptions{}))
		r.ok(early.Close())
		equal(r, r.lanes(), `"" served 0, "c" grace 0`)
	})
}

func TestActiveConsumerKeepsItsRoleWhenPromoted(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{Mode: engine.Failover}, func(r *harness) {
		first := r.inLane("c")
		standby := r.attach(engine.ConsumerOptions{Lane: "c", Priority: 1})
		active := r.inLane("c")
		r.ok(first.Close())
		r.ok(r.sub.PromoteLane(r.ctx, "c"))
		r.fill(2, 2, inLanes("c."))
		r.want(r.drain(standby), "")
		r.want(r.drain(active), "0-1")
	})
}

func TestCanaryOutlastsASeekAndARestartDownToItsDeadLetters(t *testing.T) {
	eachMode(t, func(t *testing.T, mode engine.Mode) {
		withSub(t, engine.SubscriptionOptions{Mode: mode, MaxAttempts: 1}, func(r *harness) {
			base, canary := r.inLane(""), r.inLane("c")
			r.fill(4, 4, inLanes(".c"))
			r.want(r.consume(base), "0 2")
			r.want(r.consume(canary), "1 3")
			r.seek(2)
			r.restart()
			r.want(r.consume(r.inLane("")), "2")
			canary = r.inLane("c")
			r.ok(canary.Nack(0, r.want(r.drain(canary), "3")[0].Receipt))
			r.sleep(time.Second)
			dead := r.deadLetters()
			equal(r, len(dead), 1)
			equal(r, dead[0].Meta.Lane, "c")
		})
	})
}
