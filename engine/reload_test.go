package engine_test

import (
	"bytes"
	"errors"
	"log/slog"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/engine"
	"github.com/reel/reel/internal/vfs/memfs"
	"github.com/reel/reel/wire"
)

// reloadTime is longer than the longest wait between two attempts to reload.
const reloadTime = 3 * time.Second

func inState(op memfs.Op) bool { return strings.Contains(op.Path, "state") }

// breakDisk fails every matching call that changes the disk, until mendDisk.
func (r *harness) breakDisk(match func(memfs.Op) bool) {
	r.fs.SetHook(func(op memfs.Op) error {
		if op.Mutates() && match(op) {
			return syscall.EIO
		}
		return nil
	})
}

func (r *harness) mendDisk() {
	r.Helper()
	r.fs.SetHook(nil)
	r.sleep(reloadTime)
	r.ok(r.e.Err())
}

// failState has the saved state fail, and leaves the disk broken.
func (r *harness) failState() {
	r.Helper()
	r.breakDisk(inState)
	r.fails(r.e.SetProperty(r.ctx, "k", []byte("v")), engine.ErrFailed)
	synctest.Wait()
}

// logBuffer collects what an engine logs.
type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logBuffer) count(message string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Count(l.text.String(), `msg="`+message)
}

func TestAStoppedTopicOrEngineReloadsItself(t *testing.T) {
	for what, match := range map[string]func(memfs.Op) bool{"topic": inLog, "engine": inState} {
		log := new(logBuffer)
		withHarness(t, engine.Options{Logger: slog.New(slog.NewTextHandler(log, nil))}, func(r *harness) {
			r.create(engine.TopicOptions{}, engine.SubscriptionOptions{})
			transient := r.subscribe("transient", engine.SubscriptionOptions{Transient: true})
			send := func(n engine.Offset) (engine.Appended, error) {
				return r.topic.AppendWith(r.ctx, engine.AppendOptions{Producer: "p", Sequence: uint64(n)}, numbered(n, 1, nil)...)
			}
			c := r.attachUnlimited()
			must(send(0))
			must(send(1))
			held := r.want(r.drain(c), "0-1")
			r.ack(c, held[0])
			r.sync()

			r.breakDisk(match)
			_, _ = send(2) // its outcome depends on the case
			r.sleep(time.Minute)
			_, sendErr := send(2)
			_, receiveErr := r.tryReceive(c)
			for _, err := range []error{sendErr, receiveErr, r.e.Err()} {
				r.fails(err, engine.ErrFailed, "input/output error")
				r.fails(err, wire.ErrUnavailable)
			}

			r.mendDisk()
			equal(r, must(r.e.LookupTopic(r.ctx, "t")), r.topic)
			equal(r, must(r.topic.LookupSubscription(r.ctx, "s")), r.sub)
			equal(r, must(send(1)), engine.Appended{First: 1, Duplicate: true})
			equal(r, must(send(2)).First, 2)
			equal(r, c.Stale(held[1].Receipt), true)
			r.fails(c.Ack(held[1].Receipt), engine.ErrStaleEpoch)
			r.want(r.consume(c), "1-2")
			r.ok(c.Sync(r.ctx))
			equal(r, must(transient.Describe(r.ctx)).Backlog, 3)
			equal(r, log.count(what+" reloaded"), log.count(what+" failed"))
			if what == "engine" {
				equal(r, [3]int{log.count("engine failed"), log.count("cannot reload"), log.count("topic")}, [3]int{1, 1, 0})
			}

			var calls atomic.Int64
			r.sleep(time.Minute)
			r.fs.SetHook(func(memfs.Op) error { calls.Add(1); return nil })
			r.sleep(time.Hour)
			equal(r, calls.Load(), 0)
			r.crash()
			r.want(r.readAll(r.topic), "0-2")
		})
	}
}

func TestReloadsBackOff(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{}, func(r *harness) {
		r.failState()
		var attempts atomic.Int64
		r.breakDisk(func(op memfs.Op) bool {
			attempts.Add(1)
			return true // so each attempt ends at its first call
		})
		r.sleep(time.Minute)
		if n := attempts.Load(); n < 10 || n > 40 {
			r.Fatalf("%d attempts in a minute", n)
		}
	})
}

func TestSyncReportsAcksThatAReloadHasLost(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{}, func(r *harness) {
		r.fill(3, 3, nil)
		c := r.attachUnlimited()
		r.consume(c)
		r.failState()
		r.mendDisk()
		r.fails(c.Sync(r.ctx), engine.ErrUnknownOutcome, "acks", "input/output error")
		r.fails(r.sub.Sync(r.ctx), engine.ErrUnknownOutcome)
		r.fails(r.e.Sync(r.ctx), engine.ErrUnknownOutcome)
		r.want(r.consume(c), "0-2")
		r.ok(errors.Join(c.Sync(r.ctx), r.sub.Sync(r.ctx), r.e.Sync(r.ctx)))
	})
}

func TestConsumersKeepTheirPlacesAndAreOwedTheirResets(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{Mode: engine.Failover}, func(r *harness) {
		r.fill(5, 5, nil)
		var resets []engine.Offset
		closed := r.attachUnlimited()
		active := r.attach(engine.ConsumerOptions{OnReset: func(reset engine.Reset) error {
			resets = append(resets, reset.Offset)
			return nil
		}})
		standby := r.attachUnlimited()
		r.seek(3)
		for range 2 {
			r.failState()
			r.ok(closed.Close())
			r.mendDisk()
			_, err := r.tryReceive(closed)
			r.fails(err, engine.ErrClosed)
			r.want(r.drain(standby), "")
			r.want(r.drain(active), "3-4")
			equal(r, listOffsets(resets), "3")
		}
	})
}

func TestASeekAfterAReloadWaitsOutTheLeasesOfDetachedFeeds(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{}, func(r *harness) {
		r.fill(5, 5, nil)
		feed := r.attachFeed(engine.FeedOptions{Name: "remote", Window: 10, Prefetches: true, Lease: time.Minute})
		r.want(feed.got(), "0-4")
		for range 2 {
			r.failState()
			r.mendDisk()
			equal(r, strings.Join(r.seek(0).Unconfirmed, " "), "remote")
		}
		equal(r, strings.HasPrefix(feed.notified(), "detached"), true)
		result := must(r.sub.SeekWith(r.ctx, engine.SeekOptions{Wait: time.Hour}))
		equal(r, len(result.Unconfirmed), 0)
	})
}

func TestALostTailBeginsAnEpoch(t *testing.T) {
	withHarness(t, engine.Options{SyncInterval: time.Hour}, func(r *harness) {
		r.create(engine.TopicOptions{}, engine.SubscriptionOptions{})
		var told engine.Reset
		c := r.attach(engine.ConsumerOptions{OnReset: func(reset engine.Reset) error { told = reset; return nil }})
		r.fill(2, 2, nil)
		r.consume(c)
		r.sync()
		r.append(engine.Record{Value: []byte("doomed")})
		doomed := r.drain(c)

		r.breakDisk(inLog)
		r.fails(r.e.Sync(r.ctx), engine.ErrFailed)
		r.fs.SetHook(nil)
		// The kernel drops the page that it could not write.
		dir := dataDir + "/topics/0000000000000001/"
		name, durable := dir+must(r.fs.List(dir))[0], r.fs.Crash(nil)
		page := make([]byte, 4096)
		_, _ = must(durable.OpenFile(name, os.O_RDONLY)).ReadAt(page, 0) // the file may be shorter
		f := must(r.fs.OpenFile(name, os.O_RDWR))
		must(f.WriteAt(page, 0))
		r.ok(f.Close())
		r.mendDisk()

		r.fails(r.e.Sync(r.ctx), engine.ErrUnknownOutcome, "offsets 2 were lost")
		r.fill(1, 1, nil)
		r.want(r.drain(c), "2")
		equal(r, [2]uint64{uint64(told.Epoch), uint64(told.Offset)}, [2]uint64{2, 2})
		r.fails(c.Ack(doomed[0].Receipt), engine.ErrStaleEpoch)
	})
}

func TestAStoppedTopicCanBeDeleted(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{}, func(r *harness) {
		r.fill(1, 1, nil)
		r.breakDisk(inLog)
		_, err := r.topic.Append(r.ctx, engine.Record{})
		r.fails(err, engine.ErrFailed)
		r.fs.SetHook(nil)
		r.ok(errors.Join(r.e.DeleteTopic(r.ctx, "t"), r.e.Err()))
		r.sleep(reloadTime)
		_, err = r.topic.Append(r.ctx, engine.Record{})
		r.fails(err, engine.ErrNotFound)
		r.fails(r.sub.Sync(r.ctx), engine.ErrNotFound)
	})
}

func TestHandlesAreUsedDuringReloads(t *testing.T) {
	withSub(t, engine.SubscriptionOptions{Mode: engine.Shared}, func(r *harness) {
		const total = 300
		var workers sync.WaitGroup
		var seen [total]atomic.Bool
		retry := func(err error) bool {
			// A failure to allocate space refuses one append with its cause, and stops nothing.
			if err != nil && !errors.Is(err, syscall.EIO) && !errors.Is(err, engine.ErrFailed) && !errors.Is(err, engine.ErrStaleEpoch) && !errors.Is(err, engine.ErrClosed) {
				r.Error(err)
			}
			time.Sleep(50 * time.Millisecond)
			return err != nil
		}
		consumers := []*engine.Consumer{r.attachUnlimited(), r.attachUnlimited()}
		for _, c := range consumers {
			workers.Go(func() {
				for {
					m, err := c.Receive(r.ctx)
					if errors.Is(err, engine.ErrClosed) {
						return
					} else if err == nil {
						seen[m.Offset].Store(true)
						err = c.Ack(m.Receipt)
					}
					retry(err)
				}
			})
		}
		var calls atomic.Int64
		r.breakDisk(func(memfs.Op) bool { return calls.Add(1)%150 == 0 })
		for n := engine.Offset(0); n < total; {
			_, err := r.topic.AppendWith(r.ctx, engine.AppendOptions{Producer: "p", Sequence: uint64(n)}, numbered(n, 1, nil)...)
			if !retry(err) {
				n++
			}
		}
		r.mendDisk()
		r.sleep(time.Minute)
		r.want(r.readAll(r.topic), "0-299")
		equal(r, r.sub.Stats().Backlog, 0)
		for i := range seen {
			equal(r, seen[i].Load(), true)
		}
		r.ok(errors.Join(consumers[0].Close(), consumers[1].Close()))
		workers.Wait()
	})
}
