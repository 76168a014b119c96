package commitlog

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"

	"go.uber.org/goleak"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/internal/vfs/memfs"
	"github.com/reel/reel/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func heapBytes() int64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

func TestManyLogsKeepUnderTheCaps(t *testing.T) {
	eachMode(t, func(t *testing.T, relaxed bool) {
		const maxFiles, maxMappings, workers, segments = 3, 32, 4, 10
		fs := memfs.New()
		fs.SetHook(func(op memfs.Op) error {
			// Each worker may have a mapping that it is about to give to the pool or to close.
			if s := fs.Stats(); s.OpenFiles > maxFiles || s.Mappings > maxMappings+2*workers {
				t.Errorf("at %v: %+v", op, s)
			}
			return nil
		})
		pool := NewPool(fs, PoolOptions{MaxFiles: maxFiles, MaxMappings: maxMappings})
		logs := make([]*Log, soak(100, 10_000))
		for i := range logs {
			logs[i] = openIn(t, pool, fmt.Sprint("/", i), Options{Relaxed: relaxed, SegmentBytes: 1})
		}
		var wg sync.WaitGroup
		for w := range workers {
			wg.Go(func() {
				for n := w; n < segments*len(logs); n += workers {
					l := logs[n%len(logs)]
					err := put(l, 1, 10)
					run, readErr := l.NewReader().Read(l.Committed()/2, 1, 1)
					if err := errors.Join(err, readErr, checkRun(run)); err != nil {
						t.Error(err)
						return
					}
				}
			})
		}
		wg.Wait()
		for _, l := range logs {
			wantIntact(t, l, 0, segments)
			must(t, l.Close())
		}
		if s := fs.Stats(); s.Mappings+s.OpenFiles > 0 {
			t.Errorf("left open: %+v", s)
		}
	})
}

func TestRestingLogCostsLittle(t *testing.T) {
	eachMode(t, func(t *testing.T, relaxed bool) {
		const count = 20
		pool, dir := NewPool(vfs.OS(), PoolOptions{}), t.TempDir()
		running, before := goleak.IgnoreCurrent(), heapBytes()
		for i := range count {
			l := openIn(t, pool, fmt.Sprint(dir, "/", i), Options{Relaxed: relaxed})
			must(t, put(l, 1, 300_000))
			l.Rest()
			must(t, l.Sync())
		}
		goleak.VerifyNone(t, running)
		pool.mu.Lock()
		defer pool.mu.Unlock()
		if each := (heapBytes() - before) / count; each > 8<<10 || pool.writers > 0 {
			t.Errorf("each log takes %d bytes, and %d mappings are left", each, pool.writers)
		}
	})
}

func TestRunningOutOfDescriptorsIsAnError(t *testing.T) {
	eachMode(t, func(t *testing.T, relaxed bool) {
		synctest.Test(t, func(t *testing.T) {
			fs := memfs.New()
			var limit atomic.Int64
			fs.SetHook(func(op memfs.Op) error {
				if (op.Kind == memfs.OpOpen || op.Kind == memfs.OpCreate) && int64(fs.Stats().OpenFiles) >= limit.Load() {
					return syscall.EMFILE
				}
				return nil
			})
			pool := inlinePool(fs)
			a, b := openIn(t, pool, "/a", Options{Relaxed: relaxed}), openIn(t, pool, "/b", Options{Relaxed: relaxed})
			wantError(t, put(a, 1, 10), syscall.EMFILE)
			limit.Store(1) // the pool makes do with what it can get
			for end := range wire.Offset(3) {
				for _, l := range []*Log{a, b} {
					fill(t, l, 1, 10)
					wantIntact(t, l, 0, end+1)
				}
			}
		})
	})
}

func TestOnlyColdReadsMakeSystemCalls(t *testing.T) {
	fs, mark := stored(t, 0, 100, 10_000)
	l := open(t, fs, Options{Mark: mark, Relaxed: true})
	r := l.NewReader()
	var populated window
	var calls int
	reading := false
	fs.SetHook(func(op memfs.Op) error {
		if reading {
			calls++
			if op.Kind == memfs.OpPopulate && int(op.Off) <= populated.to {
				populated.to = int(op.Off + op.Len)
			}
		}
		return nil
	})
	read := func(o wire.Offset) {
		reading = true
		run, err := r.Read(o, 1, 1)
		reading = false
		must(t, errors.Join(err, checkRun(run)))
	}
	for o := range wire.Offset(100) {
		read(o)
		if populated.to < int(o+1)*batchBytes(10_000) {
			t.Fatalf("offset %d was read with only %d bytes faulted in", o, populated.to)
		}
	}
	if calls > 15 {
		t.Errorf("replaying 100 batches took %d calls", calls)
	}
	calls = 0
	for range 100 {
		must(t, put(l, 1, 10_000))
		read(l.Committed() - 1)
	}
	if calls > 0 {
		t.Errorf("tailing took %d calls", calls)
	}
}

func TestWarmCallsDoNotAllocate(t *testing.T) {
	eachMode(t, func(t *testing.T, relaxed bool) {
		l, batch := openReal(t, Options{Relaxed: relaxed}), numbered(0, 1, 100)
		fill(t, l, 1, 1<<20)
		tailing, seeking, done := l.NewReader(), l.NewReader(), func(wire.Offset, error) {}
		for _, ctx := range []context.Context{context.Background(), t.Context()} {
			allocs := testing.AllocsPerRun(200, func() {
				first, err := l.Write(batch, 1)
				must(t, err)
				l.Notify(first+1, first, done)
				must(t, l.Wait(ctx, first+1))
				run, err := tailing.Read(first, 1, 1)
				must(t, err)
				run.Release()
				run, err = seeking.Read(1+7919%first, 1, 1)
				must(t, err)
				run.Release()
			})
			if allocs > 0 {
				t.Errorf("%v allocations for each message", allocs)
			}
		}
	})
}

// shortMaps cuts a read-only mapping at the end of its file, as Windows does.
type shortMaps struct{ vfs.FS }

type shortMapsFile struct{ vfs.File }

func (fs shortMaps) OpenFile(name string, flag int) (vfs.File, error) {
	f, err := fs.FS.OpenFile(name, flag)
	if err == nil && flag == os.O_RDONLY {
		f = shortMapsFile{f}
	}
	return f, err
}

func (f shortMapsFile) Map(n int, writable bool) (vfs.Mapping, error) {
	size, err := f.Size()
	if err != nil {
		return nil, err
	}
	return f.File.Map(min(n, int(size)), writable)
}

func TestAReaderFollowsAFileThatOutgrowsAShortMapping(t *testing.T) {
	eachMode(t, func(t *testing.T, relaxed bool) {
		l := open(t, shortMaps{memfs.New()}, Options{Relaxed: relaxed})
		for end := range wire.Offset(20) {
			fill(t, l, 1, 1000)
			wantIntact(t, l, 0, end+1)
		}
	})
}
