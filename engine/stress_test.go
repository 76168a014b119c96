package engine_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/reel/reel/engine"
	"github.com/reel/reel/wire"
)

// These tests use real files, goroutines and time, for what a memory disk and a
// fake clock cannot show: a race, a deadlock, a lost wake-up, a use after unmap.

// workerGroup is goroutines that repeat their calls until it is stopped.
type workerGroup struct {
	*testing.T
	ctx     context.Context
	cancel  context.CancelFunc
	group   sync.WaitGroup
	allowed []error
}

func newWorkerGroup(t *testing.T, allowed ...error) *workerGroup {
	c := &workerGroup{T: t, allowed: append(allowed, context.Canceled)}
	c.ctx, c.cancel = context.WithCancel(t.Context())
	return c
}

func (c *workerGroup) stop() {
	c.cancel()
	c.group.Wait()
}

func (c *workerGroup) repeat(n int, pause time.Duration, call func() error) {
	for range n {
		c.group.Go(func() {
			for ; c.ctx.Err() == nil; time.Sleep(pause) {
				err := call()
				if _, evicted := errors.AsType[*engine.EvictionError](err); err != nil && !evicted &&
					!slices.ContainsFunc(c.allowed, func(allowed error) bool { return errors.Is(err, allowed) }) {
					c.Error(err)
					c.cancel()
				}
			}
		})
	}
}

// checkableRecords returns records whose values can be checked against their keys.
func checkableRecords() []engine.Record {
	rs := make([]engine.Record, 1+rand.N(40))
	for i := range rs {
		rs[i].Key = binary.AppendUvarint(nil, rand.Uint64N(300))
		rs[i].Value = bytes.Repeat(rs[i].Key, 40)
		rs[i].Meta.Lane = []string{"", "", "canary"}[rand.N(3)]
		if rand.N(50) == 0 {
			rs[i].Meta.NotBefore = time.Now().Add(rand.N(20 * time.Millisecond))
		}
	}
	return rs
}

func appendTelling(ctx context.Context, t *engine.Topic) error {
	_, err := t.AppendWith(ctx, engine.AppendOptions{Compression: engine.Compression(rand.N(3))}, checkableRecords()...)
	return err
}

// work receives in one of the three ways, checks the messages, and settles them.
func work(ctx context.Context, c *engine.Consumer, reject bool) error {
	least := c.Epoch()
	settle := func(ms []engine.Message) error {
		for _, m := range ms {
			if m.Epoch < least || !bytes.Equal(m.Value, bytes.Repeat(m.Key, 40)) {
				return fmt.Errorf("in epoch %d or later, got %+v", least, m)
			}
		}
		switch n := rand.N(20); {
		case n == 0:
			return c.Nack(rand.N(5*time.Millisecond), receipts(ms)...)
		case n == 1:
			return c.Release(receipts(ms)...)
		case n == 2 && reject:
			return c.Reject("no", receipts(ms)...)
		}
		return c.Ack(receipts(ms)...)
	}
	buf := engine.Buffer{Max: 1 + rand.N(60)}
	switch rand.N(3) {
	case 0:
		return c.View(ctx, &buf, settle)
	case 1:
		ms, err := c.ReceiveBatch(ctx, &buf)
		if err != nil {
			return err
		}
		return settle(ms)
	}
	m, err := c.Receive(ctx)
	if err != nil {
		return err
	}
	return settle([]engine.Message{m})
}

// feedBriefly attaches a feed that acks what it is sent, and then closes or loses it.
func feedBriefly(ctx context.Context, t *testing.T, s *engine.Subscription) error {
	var f *engine.Feed
	var notified engine.Epoch
	var gone atomic.Bool
	f, err := s.Feed(ctx, engine.FeedOptions{Window: 50}, engine.Sink{
		Reset: func(r engine.Reset) {
			notified = r.Epoch
			f.Confirm(r.Epoch)
		},
		Deliver: func(d *engine.Delivery) bool {
			if _, err := wire.ParseBatch(d.Batches); err != nil || d.Epoch != notified || gone.Load() {
				t.Errorf("delivery of epoch %d in epoch %d, after the end: %t, error: %v", d.Epoch, notified, gone.Load(), err)
			}
			for _, span := range d.Spans {
				_ = f.Ack(d.Epoch, span.Range) // a seek may have made it stale
				f.Grant(d.Epoch, int(span.Len()))
			}
			return true
		},
	})
	if err != nil {
		return err
	}
	notified = f.Epoch()
	f.Start()
	time.Sleep(rand.N(10 * time.Millisecond))
	defer gone.Store(true)
	if rand.N(2) == 0 {
		f.Lose(time.Millisecond)
		return nil
	}
	return f.Close()
}

func eachWriteMode(t *testing.T, test func(*testing.T, engine.Options)) {
	t.Run("durable", func(t *testing.T) { test(t, engine.Options{MaxOpenFiles: 2}) })
	t.Run("relaxed", func(t *testing.T) { test(t, engine.Options{MaxOpenFiles: 2, SyncInterval: 5 * time.Millisecond}) })
}

func stressTime() time.Duration { return time.Duration(scaled(300, 5000)) * time.Millisecond }

func TestWorkersDrainASubscriptionThatWasDisturbed(t *testing.T) {
	eachWriteMode(t, func(t *testing.T, o engine.Options) {
		for _, mode := range []engine.Mode{engine.Failover, engine.Shared, engine.KeyShared} {
			t.Run(mode.String(), func(t *testing.T) { disturbAndDrain(t, o, mode) })
		}
	})
}

func disturbAndDrain(t *testing.T, o engine.Options, mode engine.Mode) {
	ctx := t.Context()
	e := must(engine.Open(t.TempDir(), o))
	defer func() { equal(t, e.Close(), nil) }()
	topic := must(e.Topic(ctx, "t", engine.TopicOptions{MaxBytes: 256 << 10, MaxAge: 20 * time.Millisecond, Evict: true}))
	s := must(topic.Subscribe(ctx, "s", engine.SubscriptionOptions{Mode: mode, MaxAttempts: 2, LaneGrace: time.Millisecond}))

	workers := newWorkerGroup(t, engine.ErrStaleEpoch)
	defer workers.stop()
	for range 2 {
		c := must(s.Attach(ctx, engine.ConsumerOptions{MaxInFlight: 70, OnReset: func(engine.Reset) error { return nil }}))
		workers.repeat(3, 0, func() error { return work(workers.ctx, c, true) })
	}

	others := newWorkerGroup(t, engine.ErrStaleEpoch, engine.ErrOutOfRange, context.DeadlineExceeded)
	others.repeat(3, 0, func() error { return appendTelling(ctx, topic) })
	others.repeat(1, 0, func() error { return feedBriefly(ctx, t, s) })
	others.repeat(1, 0, func() error {
		c := must(s.Attach(ctx, engine.ConsumerOptions{Lane: "canary"}))
		brief, cancel := context.WithTimeout(ctx, rand.N(2*time.Millisecond))
		defer cancel()
		return errors.Join(work(brief, c, true), c.Close())
	})
	others.repeat(2, 20*time.Millisecond, func() error {
		all := topic.Offsets()
		_, err := s.Seek(ctx, engine.AtOffset(all.First+rand.N(all.End-all.First+1)))
		return err
	})
	others.repeat(1, 10*time.Millisecond, func() error {
		_, err := s.Describe(ctx)
		return errors.Join(err, s.Pause(ctx), s.Resume(ctx), s.Sync(ctx))
	})
	time.Sleep(stressTime())
	others.stop()

	// Nothing below wakes a worker or retention, so a lost wake-up leaves messages behind.
	for began := time.Now(); topic.Offsets().Len() > 0 && !t.Failed(); time.Sleep(5 * time.Millisecond) {
		if time.Since(began) > time.Minute {
			t.Fatalf("stuck with %+v\nand %+v", topic.Stats(), must(s.Describe(ctx)))
		}
	}
	equal(t, s.Stats().Backlog, 0)
}

func TestDeletesBackupsAndCloseCanComeAtAnyMoment(t *testing.T) {
	eachWriteMode(t, func(t *testing.T, o engine.Options) {
		dir := t.TempDir()
		for range scaled(2, 20) {
			pullRugs(t, dir, o)
		}
	})
}

func pullRugs(t *testing.T, dir string, o engine.Options) {
	e, ctx := must(engine.Open(dir, o)), t.Context()
	c := newWorkerGroup(t, engine.ErrClosed, engine.ErrNotFound, engine.ErrStaleEpoch, engine.ErrFull, context.DeadlineExceeded)
	withSubscription := func(call func(*engine.Topic, *engine.Subscription) error) func() error {
		return func() error {
			topic, err := e.Topic(ctx, "t", engine.TopicOptions{MaxBytes: 64 << 10})
			if err != nil {
				return err
			}
			s, err := topic.Subscribe(ctx, "s", engine.SubscriptionOptions{Mode: engine.Shared, MaxAttempts: 2})
			if err != nil {
				return err
			}
			return call(topic, s)
		}
	}
	c.repeat(2, 0, withSubscription(func(topic *engine.Topic, _ *engine.Subscription) error { return appendTelling(ctx, topic) }))
	c.repeat(1, 0, withSubscription(func(_ *engine.Topic, s *engine.Subscription) error { return feedBriefly(ctx, t, s) }))
	c.repeat(2, 0, withSubscription(func(_ *engine.Topic, s *engine.Subscription) error {
		consumer, err := s.Attach(ctx, engine.ConsumerOptions{})
		for n := 0; err == nil && n < 20; n++ {
			err = work(ctx, consumer, true)
		}
		if consumer != nil {
			err = errors.Join(err, consumer.Close())
		}
		return err
	}))
	c.repeat(2, 5*time.Millisecond, withSubscription(func(topic *engine.Topic, s *engine.Subscription) (err error) {
		switch rand.N(8) {
		case 0:
			err = e.DeleteTopic(ctx, "t")
		case 1:
			err = e.DeleteTopic(ctx, "t/s/dead")
		case 2:
			err = topic.DeleteSubscription(ctx, "s")
		case 3:
			_, err = s.Seek(ctx, engine.Earliest())
		case 4:
			err = e.Sync(ctx)
		default:
			_, err = s.Redrive(ctx)
		}
		return err
	}))
	var copies []string
	c.repeat(1, 50*time.Millisecond, func() error {
		dest := filepath.Join(t.TempDir(), "copy")
		err := e.Backup(ctx, dest)
		if err == nil {
			copies = append(copies, dest)
		}
		return err
	})
	time.Sleep(stressTime() / 2)
	equal(t, e.Close(), nil)
	c.stop()

	for _, dir := range append(copies, dir) {
		for _, report := range must(engine.Verify(ctx, dir)) {
			equal(t, len(report.Damage)+len(report.DamagedCursors), 0)
		}
	}
}
