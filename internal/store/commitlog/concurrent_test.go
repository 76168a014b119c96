package commitlog

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/internal/vfs/memfs"
	"github.com/reel/reel/wire"
)

// gateSyncs makes each sync wait for its result from the channel, until that is closed.
func gateSyncs(fs *memfs.FS) chan<- error {
	gate := make(chan error)
	fs.SetHook(func(op memfs.Op) error {
		if op.Kind == memfs.OpSync {
			return <-gate
		}
		return nil
	})
	return gate
}

func write(t *testing.T, l *Log, size int) (end wire.Offset) {
	t.Helper()
	first, err := l.Write(numbered(l.Written(), 1, size), 1)
	must(t, err)
	return first + 1
}

func TestWritesShareASyncAndAreHiddenUntilIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fs := memfs.New()
		var l *Log
		var events []string
		l = open(t, fs, Options{OnCommit: func() { events = append(events, fmt.Sprint("commit ", l.Committed())) }})
		gate := gateSyncs(fs)
		defer close(gate)
		notify := func(end wire.Offset) {
			l.Notify(end, end-1, func(first wire.Offset, err error) {
				events = append(events, fmt.Sprint(first, " ", errors.Is(err, wire.ErrFailed)))
			})
		}
		expect := func(want ...string) {
			t.Helper()
			synctest.Wait()
			if !slices.Equal(events, want) {
				t.Fatalf("events are %q, want %q", events, want)
			}
			events = nil
		}

		write(t, l, 10) // nobody waits for this one
		expect()
		notify(write(t, l, 10))
		notify(write(t, l, 10))
		_, err := l.NewReader().Read(0, 1, 1)
		wantError(t, err, wire.ErrOutOfRange)
		gate <- nil
		expect("commit 1")
		notify(1) // committed, but others are ahead of it
		expect()
		gate <- nil
		expect("commit 3", "1 false", "2 false", "0 false")

		notify(3)
		if len(events) != 1 {
			t.Fatal("a callback with nothing to wait for did not run at once")
		}
		notify(write(t, l, 10))
		notify(2)
		gate <- syscall.EIO
		expect("2 false", "commit 3", "3 true", "1 false")
		notify(4)
		expect("3 true")
	})
}

func TestWaitReturnsAfterOnCommitOrWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fs, proceed := memfs.New(), make(chan struct{})
		l := open(t, fs, Options{OnCommit: func() { <-proceed }})
		end, results := write(t, l, 10), make(chan error, 2)
		synctest.Wait()
		ctx, cancel := context.WithCancel(t.Context())
		for _, ctx := range []context.Context{ctx, context.Background()} {
			go func() { results <- l.Wait(ctx, end) }()
		}
		synctest.Wait()
		if l.Committed() != end || len(results) > 0 {
			t.Fatalf("during OnCommit, %d is committed and %d waits have returned", l.Committed(), len(results))
		}
		cancel()
		wantError(t, <-results, context.Canceled)
		close(proceed)
		must(t, <-results)
	})
}

func TestWaitForALaterWrite(t *testing.T) {
	eachMode(t, func(t *testing.T, relaxed bool) {
		synctest.Test(t, func(t *testing.T) {
			l, results := open(t, memfs.New(), Options{Relaxed: relaxed}), make(chan error, 2)
			for end := range wire.Offset(2) {
				go func() { results <- l.Wait(context.Background(), end+1) }()
			}
			synctest.Wait()
			write(t, l, 10)
			must(t, errors.Join(<-results, l.Close()))
			wantError(t, <-results, wire.ErrClosed)
		})
	})
}

func TestWriteBlocksWhileTheQueueIsFull(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fs := memfs.New()
		l := open(t, fs, Options{})
		gate := gateSyncs(fs)
		write(t, l, 10)
		synctest.Wait()
		write(t, l, maxQueueBytes)
		result := make(chan error, 1)
		go func() { result <- put(l, 1, 10) }()
		synctest.Wait()
		if l.Written() != 2 {
			t.Errorf("%d batches were taken, want 2", l.Written())
		}
		close(gate)
		must(t, <-result)
		wantIntact(t, l, 0, 3)
	})
}

// An engine calls Write, Sync and Roll under a lock that its OnCommit may want too.
func TestWriteSyncAndRollNeverWaitForOnCommit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		proceed := make(chan struct{})
		defer close(proceed)
		l := open(t, memfs.New(), Options{OnCommit: func() { <-proceed }})
		write(t, l, 10)
		synctest.Wait()
		write(t, l, maxQueueBytes)
		write(t, l, 10)
		must(t, l.Roll())
		write(t, l, 10)
		must(t, l.Sync())
		wantIntact(t, l, 0, 4)
	})
}

func TestRelaxedSyncDoesNotHoldUpWrite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fs := memfs.New()
		l := openIn(t, NewPool(fs, PoolOptions{}), testDir, Options{Relaxed: true})
		gate, result := gateSyncs(fs), make(chan error)
		write(t, l, 10)
		go func() { result <- l.Sync() }()
		synctest.Wait()
		for range 100 {
			write(t, l, 10_000)
		}
		close(gate)
		must(t, <-result)
		if l.Mark().Synced != 1 {
			t.Errorf("the mark is %+v, although the sync began after one write", l.Mark())
		}
		wantIntact(t, l, 0, 101)
	})
}

func TestWriteIsCommittedWhenALoneWriterStopsWaiting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := openIn(t, NewPool(memfs.New(), PoolOptions{}), testDir, Options{})
		for range 3 {
			fill(t, l, 5, 10)
			end := write(t, l, 10)
			time.Sleep(fallbackDelay)
			synctest.Wait()
			wantIntact(t, l, 0, end)
		}
	})
}

func TestRelaxedLogHasLittleToSyncWhenItRolls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const segmentBytes, size = 8 << 20, 64 << 10
		l := openIn(t, NewPool(memfs.New(), PoolOptions{}), testDir, Options{Relaxed: true, SegmentBytes: segmentBytes})
		for l.Bytes() < segmentBytes-2*size {
			write(t, l, size)
			synctest.Wait()
			if l.Bytes() < segmentBytes/2 && l.Mark().Synced > 0 {
				t.Fatalf("synced after only %d bytes", l.Bytes())
			}
		}
		if unsynced := (l.Written() - l.Mark().Synced) * size; unsynced > 2*minEarlySync {
			t.Errorf("%d bytes are unsynced at the end of the segment", unsynced)
		}
	})
}

func TestEverythingAtOnce(t *testing.T) {
	eachMode(t, func(t *testing.T, relaxed bool) {
		eachDisk(t, func(t *testing.T, fs vfs.FS, dir string) {
			pool := NewPool(fs, PoolOptions{MaxFiles: 2, MaxMappings: 4})
			l := openIn(t, pool, dir, Options{Relaxed: relaxed, SegmentBytes: 1 << 20})
			var (
				appending       sync.Mutex
				writers, others sync.WaitGroup
				stop            atomic.Bool
			)
			check := func(err error) {
				if err != nil && !errors.Is(err, wire.ErrOutOfRange) {
					t.Error(err)
					stop.Store(true)
				}
			}
			for i := range 8 {
				ctx := []context.Context{t.Context(), context.Background()}[i%2]
				writers.Go(func() {
					for n := 0; n < soak(60, 5000) && !stop.Load(); n++ {
						appending.Lock()
						first, err := l.Write(numbered(l.Written(), 2, 1000*i), timeAt(l.Written()))
						appending.Unlock()
						check(errors.Join(err, l.Wait(ctx, first+2)))
					}
				})
			}
			read := func(r *Reader, o wire.Offset) error {
				run, err := r.Read(o, 10, 1<<20)
				return errors.Join(err, checkRun(run))
			}
			tailing, roaming := l.NewReader(), l.NewReader()
			for _, job := range []func() error{
				l.Sync,
				func() error { l.Rest(); return nil },
				func() error { return read(tailing, l.Committed()-1) },
				func() error { return read(roaming, rand.N(l.Committed()+1)) },
				func() error {
					o := rand.N(l.Committed()/2+1) * 2
					got, err := l.Find(timeAt(o))
					if err == nil && got != o && got > l.Start() {
						err = fmt.Errorf("Find gave %d, want %d", got, o)
					}
					return err
				},
				func() error {
					for s, err := range l.Segments() {
						if err != nil || l.Bytes() < 2<<20 || !s.Sealed {
							return err
						}
						check(l.Trim(s.Offsets.End))
					}
					return nil
				},
			} {
				others.Go(func() {
					for !stop.Load() {
						check(job())
						runtime.Gosched()
					}
				})
			}
			writers.Wait()
			stop.Store(true)
			others.Wait()
			mark := closeLog(t, l)
			wantIntact(t, openIn(t, pool, dir, Options{Mark: mark}), mark.Start, wire.Offset(8*2*soak(60, 5000)))
		})
	})
}

func TestCloseRacingWritesKeepsThoseItTook(t *testing.T) {
	eachMode(t, func(t *testing.T, relaxed bool) {
		for n := range wire.Offset(20) {
			fs := memfs.New()
			l := openIn(t, NewPool(fs, PoolOptions{}), testDir, Options{Relaxed: relaxed, SegmentBytes: 500_000})
			result := make(chan error)
			go func() {
				var err error
				for err == nil {
					err = put(l, 1, 50_000)
				}
				result <- err
			}()
			must(t, errors.Join(l.Wait(t.Context(), n), l.Close()))
			wantError(t, <-result, wire.ErrClosed)
			if s := fs.Stats(); s.Mappings+s.OpenFiles > 0 {
				t.Fatalf("left open: %+v", s)
			}
			wantIntact(t, open(t, fs.Crash(nil), Options{}), 0, l.Written())
		}
	})
}
