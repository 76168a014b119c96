package conformance

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

// resets collects what OnReset is told.
type resets []wire.Reset

func (rs *resets) add(r wire.Reset) error {
	*rs = append(*rs, r)
	return nil
}

func TestNothingOldArrivesAfterASeek(t *testing.T) {
	for _, mode := range modes {
		for name, receiver := range receivers {
			t.Run(mode.String()+"/"+name, func(t *testing.T) {
				onBothAPIs(t, func(w *fixture) {
					_, sub := w.setup(1000, wire.SubscriptionOptions{Mode: mode})
					told := make([]resets, 3)
					if mode == wire.Exclusive {
						told = told[:1]
					}
					var consumers []consumer
					for i := range told {
						consumers = append(consumers, receiver(w.attach(sub, wire.ConsumerOptions{MaxInFlight: 200, OnReset: told[i].add})))
					}
					Take(w, consumers[0], 10)
					synctest.Wait()
					result := Must(sub.Seek(w.ctx, wire.AtOffset(800)))(w)
					Equal(w, "result", result, wire.SeekResult{Epoch: 2, Offset: 800, Skipped: 800})

					var got []wire.Offset
					for i, c := range consumers {
						for _, m := range TakeAll(w, c) {
							Equal(w, "epoch", m.Epoch, 2)
							got = append(got, m.Offset)
						}
						Equal(w, "resets", told[i], resets{{Epoch: 2, Offset: 800, Lowest: 800}})
					}
					slices.Sort(got)
					Equal(w, "together", got, Count(800, 1000))
				})
			})
		}
	}
}

func TestLateAckDoesNotUndoARewind(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		_, sub := w.setup(100, wire.SubscriptionOptions{})
		c := w.attach(sub, wire.ConsumerOptions{})
		old := Take(w, c, 100)
		Equal(w, "stale before", c.Stale(old[0].Receipt), false)
		Must(sub.Seek(w.ctx, wire.AtOffset(10)))(w)
		refused := func() {
			Is(w, c.AckThrough(old[99].Receipt), wire.ErrStaleEpoch)
			Is(w, c.Ack(old[50].Receipt), wire.ErrStaleEpoch)
			Is(w, c.Nack(0, old[60].Receipt), wire.ErrStaleEpoch)
			Equal(w, "stale after", c.Stale(old[0].Receipt), true)
			Equal(w, "backlog", sub.stats().Backlog, 90)
		}
		refused()
		fresh := TakeAll(w, c)
		Equal(w, "replayed", Offsets(fresh), Count(10, 100))
		refused()
		Is(w, c.Ack(old[10].Receipt, fresh[1].Receipt), wire.ErrStaleEpoch)
		Equal(w, "backlog after the valid one of two", sub.stats().Backlog, 89)
	})
}

func TestSeeksDropNobody(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		_, sub := w.setup(100, wire.SubscriptionOptions{Mode: wire.Failover})
		a, b := w.attach(sub, wire.ConsumerOptions{}), w.attach(sub, wire.ConsumerOptions{})
		for i := range 200 {
			to := wire.Offset(i * 37 % 100)
			Equal(w, "unconfirmed", Must(sub.Seek(w.ctx, wire.AtOffset(to)))(w).Unconfirmed, nil)
			Equal(w, "landed on", Take(w, a, 1)[0].Offset, to)
		}
		Equal(w, "the standby's epoch", b.Epoch(), 201)
		OK(w, a.Close())
		Equal(w, "taken over at", Take(w, b, 1)[0].Offset, 199*37%100)
	})
}

func TestEachEpochStartsWithAFullWindow(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		_, sub := w.setup(200, wire.SubscriptionOptions{})
		c := w.attach(sub, wire.ConsumerOptions{MaxInFlight: 10})
		for i := range wire.Offset(100) {
			ms := TakeAll(w, c)
			Equal(w, "window", Offsets(ms), Count(i, i+10))
			OK(w, c.Ack(Receipts(ms[:i%10])...))
			Must(sub.Seek(w.ctx, wire.AtOffset(i+1)))(w)
		}
	})
}

func TestResetsMergeAndRunAgainAfterAFailure(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		_, sub := w.setup(100, wire.SubscriptionOptions{})
		var told resets
		failure := errors.New("not yet")
		c := w.attach(sub, wire.ConsumerOptions{OnReset: func(r wire.Reset) error {
			told = append(told, r)
			return failure
		}})
		for _, to := range []wire.Offset{50, 20, 70} {
			Must(sub.Seek(w.ctx, wire.AtOffset(to)))(w)
		}
		Is(w, ErrorOf(c.Receive(w.ctx)), failure)
		failure = nil
		Must(sub.Seek(w.ctx, wire.Latest()))(w)
		Equal(w, "messages", TakeAll(w, c), nil)
		Equal(w, "resets", told, resets{{Epoch: 4, Offset: 70, Lowest: 20}, {Epoch: 5, Offset: 100, Lowest: 20}})
	})
}

func TestOnResetMaySeekAndClose(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		_, sub := w.setup(100, wire.SubscriptionOptions{})
		var c consumer
		c = w.attach(sub, wire.ConsumerOptions{OnReset: func(r wire.Reset) error {
			switch r.Offset {
			case 10:
				return ErrorOf(sub.Seek(w.ctx, wire.AtOffset(20)))
			case 30:
				return c.Close()
			}
			return nil
		}})
		Must(sub.Seek(w.ctx, wire.AtOffset(10)))(w)
		Equal(w, "first message", Take(w, c, 1)[0].Offset, 20)
		Must(sub.Seek(w.ctx, wire.AtOffset(30)))(w)
		Is(w, ErrorOf(c.Receive(w.ctx)), wire.ErrClosed)
	})
}

func TestReturningConsumerIsToldFirst(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		_, sub := w.setup(100, wire.SubscriptionOptions{Mode: wire.Shared})
		Must(sub.Seek(w.ctx, wire.AtOffset(5)))(w)
		Must(sub.Seek(w.ctx, wire.AtOffset(40)))(w)
		for last, want := range []resets{nil, {{Epoch: 3, Offset: 40, Lowest: 5}}, {{Epoch: 3, Offset: 40, Lowest: 40}}, nil} {
			var told resets
			c := w.attach(sub, wire.ConsumerOptions{LastEpoch: wire.Epoch(last), OnReset: told.add})
			Take(w, c, 1)
			Equal(w, "resets", told, want)
			OK(w, c.Close())
		}
	})
}

func TestDryRunConditionUndoAndHistory(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		_, sub := w.setup(10, wire.SubscriptionOptions{})
		c := w.attach(sub, wire.ConsumerOptions{})
		ms := Take(w, c, 10)
		OK(w, c.Ack(ms[0].Receipt, ms[1].Receipt, ms[5].Receipt))

		dry := Must(sub.SeekWith(w.ctx, wire.SeekOptions{To: wire.AtOffset(4), DryRun: true}))(w)
		Equal(w, "dry run", dry, wire.SeekResult{Epoch: 1, Offset: 4, Replayed: 1, Skipped: 2})
		Is(w, ErrorOf(sub.SeekWith(w.ctx, wire.SeekOptions{IfEpoch: 2})), wire.ErrStaleEpoch)
		Is(w, ErrorOf(sub.Seek(w.ctx, wire.AtOffset(11))), wire.ErrOutOfRange)
		ended, cancel := context.WithCancel(w.ctx)
		cancel()
		Is(w, ErrorOf(sub.Seek(ended, wire.Earliest())), context.Canceled)

		Must(sub.SeekWith(w.ctx, wire.SeekOptions{To: wire.Latest(), IfEpoch: 1}))(w)
		Must(sub.SeekWith(w.ctx, wire.SeekOptions{Undo: true}))(w)
		Equal(w, "after the undo", Offsets(TakeAll(w, c)), []wire.Offset{2, 3, 4, 6, 7, 8, 9})
		history := sub.history()
		at := history[0].Time
		Equal(w, "history", history, []wire.SeekRecord{{Epoch: 2, Time: at, From: 2, To: 10}, {Epoch: 3, Time: at, From: 10, To: 2, Undo: true}})
	})
}

func TestSeekSurvivesACrash(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		_, sub := w.setup(100, wire.SubscriptionOptions{})
		Must(sub.Seek(w.ctx, wire.AtOffset(60)))(w)
		w.crash()
		_, sub = w.setup(0, wire.SubscriptionOptions{})
		m := Take(w, w.attach(sub, wire.ConsumerOptions{}), 1)[0]
		Equal(w, "epoch and offset", []int{int(m.Epoch), int(m.Offset)}, []int{2, 60})
	})
}

func TestConsumerThatNeverReadsHoldsUpNobody(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, sub := w.setup(0, wire.SubscriptionOptions{Mode: wire.Shared})
		sub.attachUnresponsive("a", 100)
		b := w.attach(sub, wire.ConsumerOptions{Name: "b"})
		Must(topic.Append(w.ctx, Numbered(0, 1000)...))(w)
		synctest.Wait()
		Equal(w, "b has at least its share", len(TakeAll(w, b)) >= 900, true)

		began, results := time.Now(), make(chan wire.SeekResult)
		go func() {
			result, err := sub.Seek(w.ctx, wire.AtOffset(500))
			if err != nil {
				w.Error(err)
			}
			results <- result
		}()
		m := Take(w, b, 1)[0]
		Equal(w, "epoch", m.Epoch, 2)
		Equal(w, "b waited", time.Since(began), 0)
		Equal(w, "unconfirmed", (<-results).Unconfirmed, []string{"a"})
		Equal(w, "the seek waited", time.Since(began), time.Second)
	})
}
