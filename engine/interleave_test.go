package engine_test

import (
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/engine"
	"github.com/reel/reel/internal/vfs/memfs"
)

// Each test here stalls one call on the disk, to have another come in its middle.

// meanwhile starts a call, and waits until it has returned or is blocked.
func meanwhile(call func() error) (result func() error) {
	done := make(chan error, 1)
	go func() { done <- call() }()
	synctest.Wait()
	return func() error { return <-done }
}

func TestATopicCanBeDeletedUnderARedrive(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{}, func(r *harness) {
		r.fill(2, 2, nil)
		c := r.attachUnlimited()
		r.ok(c.Reject("", r.take(c, 1)[0].Receipt))
		r.restart() // so that the dead-letter topic has to be loaded
		c = r.attachUnlimited()
		m := r.take(c, 1)[0]

		release := r.stall(func(op memfs.Op) bool { return op.Kind == memfs.OpSync })
		created := meanwhile(func() error {
			_, err := r.e.Topic(r.ctx, "other", engine.TopicOptions{})
			return err
		})
		deleted := meanwhile(func() error { return r.e.DeleteTopic(r.ctx, "t") })
		redriven := meanwhile(func() error {
			_, err := r.sub.Redrive(r.ctx)
			return err
		})
		r.ok(c.Reject("", m.Receipt))
		r.sleep(receiveTimeout)
		release()
		r.ok(errors.Join(created(), deleted()))
		r.fails(redriven(), engine.ErrNotFound)
	})
}

func TestAnAckDuringATrimIsNotOverlooked(t *testing.T) {
	withHarness(t, engine.Options{}, func(r *harness) {
		r.create(engine.TopicOptions{MaxAge: time.Minute}, engine.SubscriptionOptions{})
		r.fill(10, 10, nil)
		r.sleep(time.Hour)
		r.restart()
		c := r.attachUnlimited()
		ms := r.drain(c)
		release := r.stall(readsLog)
		r.sleep(time.Second)
		r.ack(c, ms...)
		release()
		r.sleep(time.Hour)
		equal(r, r.topic.Offsets(), engine.Range{First: 10, End: 10})
	})
}

func TestAnEvictionIsToldThoughCloseCameDuringIt(t *testing.T) {
	withHarness(t, engine.Options{}, func(r *harness) {
		r.create(engine.TopicOptions{SegmentBytes: smallSegment}, engine.SubscriptionOptions{})
		r.fill(500, 100, nil)
		r.restart()
		release := r.stall(readsLog)
		configured := meanwhile(func() error {
			return r.topic.Configure(r.ctx, engine.TopicOptions{MaxBytes: 2 * smallSegment, Evict: true})
		})
		closed := meanwhile(r.e.Close)
		release()
		r.ok(errors.Join(configured(), closed()))

		r.open()
		c := r.attachUnlimited()
		_, err := r.tryReceive(c)
		if lost, ok := errors.AsType[*engine.EvictionError](err); !ok || lost.Lost.String() != "0-299" {
			r.Fatalf("got %v, want to be told of 0-299", err)
		}
		r.want(r.drain(c), "300-499")
	})
}

func TestAnEvictingTopicIsNotFullWhenOthersTakeTheRoom(t *testing.T) {
	withHarness(t, engine.Options{}, func(r *harness) {
		o := engine.TopicOptions{MaxBytes: 3 * smallSegment, SegmentBytes: smallSegment, MaxAge: time.Minute, Evict: true}
		r.create(o, engine.SubscriptionOptions{})
		r.fill(300, 100, nil)
		r.sleep(time.Hour)
		release := r.stall(func(op memfs.Op) bool { return inLog(op) && op.Kind == memfs.OpRemove })
		appended := meanwhile(func() error {
			_, err := r.topic.Append(r.ctx, numbered(400, 100, nil)...)
			return err
		})
		r.fill(100, 100, nil)
		release()
		r.ok(appended())
		r.want(r.readAll(r.topic), "200-499")
	})
}

func TestALogReleasesItsBuffersThoughAcksOutlastItsAppends(t *testing.T) {
	withHarness(t, engine.Options{SyncInterval: 70 * time.Millisecond}, func(r *harness) {
		r.create(engine.TopicOptions{}, engine.SubscriptionOptions{})
		r.fill(300, 300, nil)
		c := r.attachUnlimited()
		ms := r.drain(c)
		var unmapped atomic.Int32
		r.fs.SetHook(func(op memfs.Op) error {
			if op.Kind == memfs.OpUnmap {
				unmapped.Add(1)
			}
			return nil
		})
		for _, m := range ms {
			r.ack(c, m)
			r.sleep(11 * time.Millisecond)
		}
		r.sleep(time.Minute)
		equal(r, unmapped.Load(), 1)
	})
}
