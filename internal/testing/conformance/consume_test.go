package conformance

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

var modes = []wire.Mode{wire.Exclusive, wire.Failover, wire.Shared, wire.KeyShared}

// batchReceiver gives the batch calls the shape of Receive.
type batchReceiver struct {
	consumer
	view bool
}

func (b batchReceiver) Receive(ctx context.Context) (m wire.Message, err error) {
	buf := &wire.Buffer{Max: 1}
	if b.view {
		return m, b.View(ctx, buf, func(ms []wire.Message) error {
			m = ms[0]
			m.Key, m.Value = slices.Clone(m.Key), slices.Clone(m.Value)
			return nil
		})
	}
	ms, err := b.ReceiveBatch(ctx, buf)
	if err != nil {
		return m, err
	}
	return ms[0], nil
}

var receivers = map[string]func(consumer) consumer{
	"Receive":      func(c consumer) consumer { return c },
	"ReceiveBatch": func(c consumer) consumer { return batchReceiver{c, false} },
	"View":         func(c consumer) consumer { return batchReceiver{c, true} },
}

func TestBatchReceiveKeepsOrderAndItsLimit(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		_, sub := w.setup(2500, wire.SubscriptionOptions{})
		c, buf, next := w.attach(sub, wire.ConsumerOptions{}), &wire.Buffer{Max: 70}, 0
		check := func(ms []wire.Message) error {
			Equal(w, "within the limit", len(ms) > 0 && len(ms) <= 70, true)
			for _, m := range ms {
				Equal(w, "value", string(m.Value), fmt.Sprint(next))
				next++
			}
			return c.Ack(Receipts(ms)...)
		}
		for next < 2500 {
			OK(w, c.View(w.ctx, buf, check))
			if next < 2500 {
				OK(w, check(Must(c.ReceiveBatch(w.ctx, buf))(w)))
			}
		}
		Equal(w, "stats", sub.stats(), wire.SubscriptionStats{Epoch: 1})
	})
}

func TestEndedContextTakesNothing(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		_, sub := w.setup(2, wire.SubscriptionOptions{})
		c := w.attach(sub, wire.ConsumerOptions{})
		Take(w, c, 1)
		ended, cancel := context.WithCancel(w.ctx)
		cancel()
		for _, receiver := range receivers {
			Is(w, ErrorOf(receiver(c).Receive(ended)), context.Canceled)
		}
		Equal(w, "next", Take(w, c, 1)[0].Offset, 1)
	})
}

func TestMaxInFlightHoldsUntilAnAck(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		_, sub := w.setup(100, wire.SubscriptionOptions{})
		c := w.attach(sub, wire.ConsumerOptions{MaxInFlight: 10})
		ms := TakeAll(w, c)
		Equal(w, "at first", Offsets(ms), Count(0, 10))
		Equal(w, "stats", sub.stats(), wire.SubscriptionStats{Epoch: 1, Backlog: 100, Ready: 90, InFlight: 10})
		OK(w, c.Ack(ms[3].Receipt, ms[7].Receipt, ms[3].Receipt))
		Equal(w, "after two acks", Offsets(TakeAll(w, c)), Count(10, 12))
	})
}

func TestSyncedAckHolesSurviveACrash(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		const n = 20_000
		_, sub := w.setup(n, wire.SubscriptionOptions{})
		c := w.attach(sub, wire.ConsumerOptions{MaxInFlight: wire.Unlimited})
		var even []wire.Receipt
		var odd []wire.Offset
		for i, m := range Take(w, c, n) {
			if i%2 == 0 {
				even = append(even, m.Receipt)
			} else {
				odd = append(odd, m.Offset)
			}
		}
		OK(w, errors.Join(c.Ack(even...), c.Sync(w.ctx), c.Close()))
		w.crash()
		_, sub = w.setup(0, wire.SubscriptionOptions{})
		Equal(w, "after the crash", Offsets(TakeAll(w, w.attach(sub, wire.ConsumerOptions{MaxInFlight: wire.Unlimited}))), odd)
	})
}

func TestCloseGivesBackAtNoCostAndFailoverTakesOver(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		_, sub := w.setup(20, wire.SubscriptionOptions{Mode: wire.Failover})
		b := w.attach(sub, wire.ConsumerOptions{})
		held := Take(w, b, 10)
		a := w.attach(sub, wire.ConsumerOptions{})
		Equal(w, "the standby", TakeAll(w, a), nil)
		Is(w, a.Ack(held[9].Receipt), wire.ErrInvalid)
		OK(w, errors.Join(b.Ack(Receipts(held[:5])...), b.Close(), b.Close()))
		Is(w, b.Ack(held[5].Receipt), wire.ErrClosed)
		Is(w, ErrorOf(b.Receive(w.ctx)), wire.ErrClosed)
		rest := TakeAll(w, a)
		Equal(w, "taken over", Offsets(rest), Count(5, 20))
		Equal(w, "attempt", rest[0].Attempt, 1)
	})
}

func TestExclusiveAdmitsOneAndCloseWakesAWaitingCall(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		_, sub := w.setup(0, wire.SubscriptionOptions{})
		c := w.attach(sub, wire.ConsumerOptions{Name: "first"})
		Is(w, ErrorOf(sub.attach(wire.ConsumerOptions{})), wire.ErrBusy, "first")
		closed := make(chan error)
		time.AfterFunc(time.Second, func() { closed <- c.Close() })
		Is(w, ErrorOf(c.Receive(w.ctx)), wire.ErrClosed)
		OK(w, <-closed)
		w.attach(sub, wire.ConsumerOptions{})
	})
}

func TestAckThroughFollowsTheOrderOfHandOver(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, sub := w.setup(5, wire.SubscriptionOptions{})
		Must(topic.Append(w.ctx, wire.Record{Meta: wire.Metadata{NotBefore: time.Now().Add(time.Hour)}}, wire.Record{}))(w)
		c := w.attach(sub, wire.ConsumerOptions{})
		ms := TakeAll(w, c)
		Equal(w, "not delayed", Offsets(ms), []wire.Offset{0, 1, 2, 3, 4, 6})
		OK(w, c.Release(ms[1].Receipt))
		again := Take(w, c, 1)[0]
		Equal(w, "released", []int{int(again.Offset), again.Attempt}, []int{1, 1})
		OK(w, c.AckThrough(ms[5].Receipt))
		Equal(w, "stats", sub.stats(), wire.SubscriptionStats{Epoch: 1, Backlog: 2, InFlight: 1, Delayed: 1})
		time.Sleep(time.Hour)
		Equal(w, "when due", Offsets(TakeAll(w, c)), []wire.Offset{5})
	})
}

func TestNackWaitsAndCountsUntilTheDeadLetterTopic(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		_, sub := w.setup(2, wire.SubscriptionOptions{MaxAttempts: 2})
		c := w.attach(sub, wire.ConsumerOptions{})
		ms, began := Take(w, c, 2), time.Now()
		OK(w, errors.Join(c.Nack(5*time.Second, ms[0].Receipt), c.Reject("poison", ms[1].Receipt)))
		again := Take(w, c, 1)[0]
		Equal(w, "attempt", again.Attempt, 2)
		Equal(w, "waited", time.Since(began).Round(time.Second), 5*time.Second)
		OK(w, c.Nack(0, ms[0].Receipt)) // late, and so ignored
		Equal(w, "still held", sub.stats().InFlight, 1)
		OK(w, c.Nack(0, again.Receipt))
		Equal(w, "after the last attempt", TakeAll(w, c), nil)

		dead := w.read(Must(w.lookup("t/s/dead"))(w))
		Equal(w, "dead letters", []string{string(dead[0].Value), string(dead[1].Value)}, []string{"1", "0"})
		Equal(w, "redriven", Must(sub.Redrive(w.ctx))(w), 2)
		Equal(w, "delivered again", len(TakeAll(w, c)), 2)
	})
}

func TestAckTimeoutCountsFromHandOver(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		_, sub := w.setup(100, wire.SubscriptionOptions{AckTimeout: 3 * time.Second, MaxAttempts: 2})
		c := w.attach(sub, wire.ConsumerOptions{MaxInFlight: 100})
		time.Sleep(time.Minute)
		ms, began := Take(w, c, 100), time.Now()
		for _, m := range ms {
			Equal(w, "attempt", m.Attempt, 1)
		}
		OK(w, errors.Join(c.Ack(Receipts(ms[2:])...), c.Extend(10*time.Second, ms[0].Receipt)))
		for _, want := range []struct {
			offset wire.Offset
			after  time.Duration
		}{{1, 3 * time.Second}, {0, 10 * time.Second}} {
			m := Take(w, c, 1)[0]
			Equal(w, "timed out", []int{int(m.Offset), m.Attempt}, []int{int(want.offset), 2})
			Equal(w, "after", time.Since(began).Round(time.Second), want.after)
			OK(w, c.Ack(ms[m.Offset].Receipt)) // late, and it counts
		}
		Equal(w, "backlog", sub.stats().Backlog, 0)
	})
}

func TestKeysStayInOrderAcrossSharedWorkers(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		const n = 3000
		topic, sub := w.setup(0, wire.SubscriptionOptions{Mode: wire.KeyShared})
		var mu sync.Mutex
		got := make(map[string][]wire.Offset)
		var workers sync.WaitGroup
		for range 4 {
			c := w.attach(sub, wire.ConsumerOptions{MaxInFlight: 50})
			workers.Go(func() {
				ctx, cancel := context.WithTimeout(w.ctx, time.Second)
				defer cancel()
				for m, err := c.Receive(ctx); err == nil; m, err = c.Receive(ctx) {
					mu.Lock()
					got[string(m.Key)] = append(got[string(m.Key)], m.Offset)
					mu.Unlock()
					if err := c.Ack(m.Receipt); err != nil {
						w.Error(err)
					}
				}
			})
		}
		rs, want := Numbered(0, n), make(map[string][]wire.Offset)
		for i := range rs {
			rs[i].Key = []byte(fmt.Sprint(i % 37))
			want[string(rs[i].Key)] = append(want[string(rs[i].Key)], wire.Offset(i))
		}
		Must(topic.Append(w.ctx, rs...))(w)
		workers.Wait()
		Equal(w, "by key", got, want)
	})
}

func TestStrictOrderHoldsAKeyAcrossANack(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, sub := w.setup(0, wire.SubscriptionOptions{Mode: wire.KeyShared, StrictOrder: true})
		for _, key := range "aaabb" {
			Must(topic.Append(w.ctx, wire.Record{Key: []byte{byte(key)}}))(w)
		}
		c := w.attach(sub, wire.ConsumerOptions{})
		var order []wire.Offset
		for range 6 {
			m := Take(w, c, 1)[0]
			order = append(order, m.Offset)
			if m.Offset == 0 && m.Attempt == 1 {
				OK(w, c.Nack(5*time.Second, m.Receipt))
			} else {
				OK(w, c.Ack(m.Receipt))
			}
		}
		Equal(w, "order", order, []wire.Offset{0, 3, 4, 0, 1, 2})
	})
}

func TestPauseAndSkip(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		_, sub := w.setup(10, wire.SubscriptionOptions{})
		OK(w, sub.Pause(w.ctx))
		c := w.attach(sub, wire.ConsumerOptions{Name: "c"})
		Equal(w, "while paused", TakeAll(w, c), nil)
		info := sub.describe()
		Equal(w, "described", []string{fmt.Sprint(info.Paused), info.Name, info.Consumers[0].Name}, []string{"true", "s", "c"})
		OK(w, errors.Join(sub.Skip(w.ctx, wire.Range{End: 6}), sub.Resume(w.ctx)))
		Equal(w, "resumed", Offsets(TakeAll(w, c)), Count(6, 10))
	})
}
