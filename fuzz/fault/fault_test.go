package fault

import (
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/internal/vfs/memfs"
)

func TestCrashAtEveryDiskCall(t *testing.T) {
	atEveryCall(t, memfs.Op.Mutates, func(w *workload, n int) {
		var killed *memfs.FS
		w.run(n, func(_ memfs.Op, first bool) error {
			if first {
				w.crashed.Store(true)
				killed = w.disk.Kill()
			}
			return nil
		})
		if killed != nil {
			w.checkRecovery(killed, n)
		}
	})
}

func TestErrorAtEveryDiskCall(t *testing.T) {
	atEveryCall(t, anyCall, func(w *workload, n int) {
		w.cause = syscall.EIO
		w.run(n, func(_ memfs.Op, first bool) error {
			if first {
				return syscall.EIO
			}
			return nil
		})
		w.checkRecovery(w.disk, n)
	})
}

func TestDiskDiesAtEveryCall(t *testing.T) {
	atEveryCall(t, anyCall, func(w *workload, n int) {
		w.cause = syscall.EIO
		w.run(n, func(memfs.Op, bool) error { return syscall.EIO })
		w.checkRecovery(w.disk, n)
	})
}

func TestDiskFillsAtEveryCall(t *testing.T) {
	atEveryCall(t, memfs.Op.Mutates, func(w *workload, n int) {
		w.cause = syscall.ENOSPC
		space, err := w.disk.Space("/")
		w.must(err)
		w.run(n, func(_ memfs.Op, first bool) error {
			if first {
				now, err := w.disk.Kill().Space("/")
				w.disk.SetCapacity(now.TotalBytes - now.FreeBytes)
				return err
			}
			return nil
		})
		w.disk.SetCapacity(space.TotalBytes)
		w.checkRecovery(w.disk, n)
	})
}

func anyCall(memfs.Op) bool { return true }

// atEveryCall runs f for each of the workload's disk calls that counts, in both
// write modes. Outside a soak it takes a sample.
func atEveryCall(t *testing.T, counts func(memfs.Op) bool, f func(w *workload, n int)) {
	const sample = 10
	for mode, syncInterval := range map[string]time.Duration{"durable": 0, "relaxed": time.Second} {
		var calls int
		inBubble(t, func(t *testing.T) {
			w := newWorkload(t, syncInterval, counts)
			calls = w.run(0, nil)
			w.checkCoverage()
			w.checkRecovery(w.disk, 0)
		})
		stride := calls/sample | 1
		if os.Getenv("REEL_SOAK") != "" {
			stride = 1
		}
		t.Logf("%s: %d calls", mode, calls)
		for n := 1; n <= calls; n += stride {
			t.Run(fmt.Sprint(mode, "/", n), func(t *testing.T) {
				inBubble(t, func(t *testing.T) { f(newWorkload(t, syncInterval, counts), n) })
			})
		}
	}
}

// inBubble runs f on a fake clock. A call that hangs is a deadlock there, and so
// is a goroutine left behind, unless a timer that keeps retrying hides it.
func inBubble(t *testing.T, f func(*testing.T)) {
	synctest.Test(t, func(t *testing.T) {
		defer time.AfterFunc(time.Hour, func() { panic(t.Name() + " hangs") }).Stop()
		f(t)
	})
}

// run runs the workload, and has fault answer its disk calls from the nth on. It
// returns how many there were.
func (w *workload) run(n int, fault func(op memfs.Op, first bool) error) int {
	var mu sync.Mutex // holds back other calls while the fault is injected
	var calls atomic.Int64
	w.disk.SetHook(func(op memfs.Op) error {
		if !w.counts(op) {
			return nil
		}
		mu.Lock()
		defer mu.Unlock()
		call := int(calls.Add(1))
		if n == 0 || call < n {
			return nil
		}
		if call == n {
			w.faulted.Store(true)
			w.t.Logf("fault at %v", op)
		}
		return fault(op, call == n)
	})
	w.runSteps()
	synctest.Wait()
	w.disk.SetHook(nil)
	if open := w.disk.Stats(); open.OpenFiles > 0 || open.Mappings > 0 {
		w.t.Errorf("left open: %+v", open)
	}
	return int(calls.Load())
}

// checkRecovery opens disk as it is, and as power cuts would leave it.
func (w *workload) checkRecovery(disk *memfs.FS, seed int) {
	rng := rand.New(rand.NewPCG(uint64(seed), 0))
	w.check("after a power cut that keeps nothing", disk.Crash(nil), true)
	w.check("after a power cut", disk.Crash(rng), true)

	// What a recovery has once shown must then be durable, though a failed sync
	// leaves pages that can be read and are not on the disk.
	w.check("with no power cut", disk, false)
	w.expectRecovered(disk)
	w.check("after a recovery and then a power cut", disk.Crash(rng), true)
}
