package state

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/internal/vfs/memfs"
	"github.com/reel/reel/wire"
)

// dbWorkload is a fixed list of changes, big enough for flushes and compactions.
type dbWorkload struct {
	changes []Change
	states  []map[string]string // after each number of changes
}

var theDBWorkload = sync.OnceValue(func() *dbWorkload {
	rng := rand.New(rand.NewPCG(7, 7))
	w := &dbWorkload{changes: make([]Change, 12), states: []map[string]string{{}}}
	for i := range w.changes {
		c, rows := &w.changes[i], maps.Clone(w.states[i])
		set := func(key, value string) {
			c.set([]byte(key), []byte(value))
			rows[key] = value
		}
		if i%5 == 4 {
			c.deleteRange([]byte("k1"), []byte("k3"))
			delete(rows, "k1")
			delete(rows, "k2")
		}
		set("count", fmt.Sprint(i))
		// Half of the values span pages, and some fill a memtable at once.
		set(fmt.Sprint("k", rng.IntN(5)), strings.Repeat(randomValue(rng, 50), []int{1, 100, 2, 1400}[i%4]))
		w.states = append(w.states, rows)
	}
	return w
})

// run applies the changes, reopening the DB on the way, until one call fails. It
// counts the confirmed changes in done.
func (w *dbWorkload) run(t *testing.T, disk *memfs.FS, done *atomic.Int32) error {
	t.Helper()
	for _, changes := range [][]Change{w.changes[:9], w.changes[9:]} {
		var told atomic.Int32
		db, err := Open(disk, testDBDir, Options{OnFailure: func(error) { told.Add(1) }})
		if err != nil {
			return err
		}
		for i := 0; i < len(changes) && err == nil; i++ {
			err = db.commit(nil, &changes[i])
			if err == nil {
				done.Add(1)
				synctest.Wait() // so that background calls come at about the same place in each run
				_, err = db.get([]byte("count"))
			}
		}
		if err == nil {
			_, err = allRows(db)
		}
		if err != nil {
			wantDBError(t, err, wire.ErrFailed)
			wantDBError(t, putRow(db, "count", "after the failure"), wire.ErrFailed)
			synctest.Wait() // would never return if Pebble were retrying
		}
		closeErr := db.Close()
		synctest.Wait()
		if n := told.Load(); n > 1 || (n == 1) != (closeErr != nil) || err != nil && closeErr == nil {
			t.Fatalf("OnFailure ran %d times, after errors %v and %v", n, err, closeErr)
		}
		if closeErr != nil {
			return closeErr
		}
	}
	return nil
}

// check opens disk and expects the confirmed changes, and perhaps the next. What
// it sees must survive a power cut.
func (w *dbWorkload) check(t *testing.T, disk *memfs.FS, confirmed int32) {
	t.Helper()
	db := openTestDB(t, disk, testDBDir)
	got, err := allRows(db)
	noDBError(t, err)
	allowed := w.states[confirmed:min(int(confirmed)+2, len(w.states))]
	if !slices.ContainsFunc(allowed, func(want map[string]string) bool { return maps.Equal(got, want) }) {
		t.Fatalf("after %d confirmed changes the rows are %.20q", confirmed, got)
	}
	cut := disk.Crash(nil)
	noDBError(t, db.Close())
	db, err = Open(cut, testDBDir, Options{ReadOnly: true})
	noDBError(t, err)
	defer func() { noDBError(t, db.Close()) }()
	wantRows(t, db, got)
}

func explainFailure(t *testing.T, format string, args ...any) {
	if t.Failed() {
		t.Logf(format, args...)
	}
}

// atEachDiskCall runs test with each call number, each in a bubble that fails if
// a goroutine is left, until test says that the workload had no such call.
func atEachDiskCall(t *testing.T, test func(t *testing.T, call int32) (reached bool)) {
	for call, reached := int32(1), true; reached; call++ {
		synctest.Test(t, func(t *testing.T) {
			defer explainFailure(t, "at disk call %d", call)
			reached = test(t, call)
		})
	}
}

func TestTheWorkloadFlushesAndCompacts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk := smallVolume()
		var logsRemoved, tablesRemoved atomic.Int32
		disk.SetHook(func(op memfs.Op) error {
			if op.Kind == memfs.OpRemove && isPebbleLog(op.Path) {
				logsRemoved.Add(1)
			} else if op.Kind == memfs.OpRemove && isPebbleTable(op.Path) {
				tablesRemoved.Add(1)
			}
			return nil
		})
		noDBError(t, theDBWorkload().run(t, disk, new(atomic.Int32)))
		if logsRemoved.Load() < 3 || tablesRemoved.Load() < 3 {
			t.Fatalf("it removed %d logs and %d tables", logsRemoved.Load(), tablesRemoved.Load())
		}
	})
}

func TestAnErrorAtAnyDiskCallLosesNothing(t *testing.T) {
	w := theDBWorkload()
	atEachDiskCall(t, func(t *testing.T, call int32) bool {
		disk := smallVolume()
		var calls, done atomic.Int32
		var failed memfs.Op
		disk.SetHook(func(op memfs.Op) error {
			n := calls.Add(1)
			if n == call {
				failed = op
			}
			if n == call || n > call && call%2 == 0 { // every other disk stays broken
				return syscall.EIO
			}
			return nil
		})
		err := w.run(t, disk, &done)
		disk.SetHook(nil)
		if calls.Load() < call {
			noDBError(t, err)
			return false
		}
		if err != nil || failed.Kind != memfs.OpSpace {
			wantDBError(t, err, syscall.EIO)
		}
		if errors.Is(err, wire.ErrCorrupt) || disk.Stats().OpenFiles != 0 {
			t.Fatalf("failing %v gave %v and left %d files open", failed, err, disk.Stats().OpenFiles)
		}
		w.check(t, disk, done.Load())
		return true
	})
}

func TestADiskThatFillsAtAnyCallLosesNothing(t *testing.T) {
	w := theDBWorkload()
	atEachDiskCall(t, func(t *testing.T, call int32) bool {
		disk := smallVolume()
		var writes, done atomic.Int32
		disk.SetHook(func(op memfs.Op) error {
			if op.Kind == memfs.OpWrite && writes.Add(1) == call {
				disk.SetCapacity(0)
			}
			return nil
		})
		if err := w.run(t, disk, &done); err != nil && !vfs.IsFull(err) {
			t.Fatalf("a full disk gave %v", err)
		}
		disk.SetHook(nil)
		disk.SetCapacity(8 << 20)
		w.check(t, disk, done.Load())
		return writes.Load() >= call
	})
}

func TestACrashAtAnyDiskCallLosesNothing(t *testing.T) {
	seeds := uint64(1)
	if os.Getenv("REEL_SOAK") != "" {
		seeds = 20
	}
	w := theDBWorkload()
	type image struct {
		disk      *memfs.FS
		confirmed int32
		before    memfs.Op
	}
	var images []image
	synctest.Test(t, func(t *testing.T) {
		disk := smallVolume()
		var mu sync.Mutex
		var done atomic.Int32
		disk.SetHook(func(op memfs.Op) error {
			if op.Mutates() {
				mu.Lock()
				defer mu.Unlock()
				confirmed := done.Load()
				if killed := disk.Kill(); confirmed == done.Load() {
					images = append(images, image{killed, confirmed, op})
				}
			}
			return nil
		})
		noDBError(t, w.run(t, disk, &done))
	})
	for i, im := range images {
		synctest.Test(t, func(t *testing.T) {
			defer explainFailure(t, "in crash %d, before %v", i, im.before)
			for seed := range seeds {
				w.check(t, im.disk.Crash(rand.New(rand.NewPCG(seed, uint64(i)))), im.confirmed)
			}
			w.check(t, im.disk, im.confirmed)
		})
	}
}

func TestAFaultInACheckpointSparesTheDB(t *testing.T) {
	atEachDiskCall(t, func(t *testing.T, call int32) bool {
		disk := memfs.New()
		db := openTestDB(t, disk, testDBDir)
		noDBError(t, putRow(db, "k", "v"))
		var calls atomic.Int32
		disk.SetHook(func(op memfs.Op) error {
			if strings.HasPrefix(op.Path, "/backup") && op.Kind != memfs.OpSpace && calls.Add(1) == call {
				return syscall.EIO
			}
			return nil
		})
		err := db.Checkpoint("/backup/state")
		disk.SetHook(nil)
		reached := calls.Load() >= call
		if reached != errors.Is(err, syscall.EIO) || errors.Is(err, wire.ErrFailed) {
			t.Fatalf("Checkpoint gave %v", err)
		}
		noDBError(t, putRow(db, "k", "w"))
		disk = disk.Crash(rand.New(rand.NewPCG(1, uint64(call))))
		if _, statErr := disk.Stat("/backup/state"); err == nil || !errors.Is(statErr, fs.ErrNotExist) {
			wantRows(t, openTestDB(t, disk, "/backup/state"), map[string]string{"k": "v"})
		}
		return reached
	})
}

// fileDamages change the contents of a file, or return nil to have it removed.
var fileDamages = map[string]func(*rand.Rand, []byte) []byte{
	"a flipped bit": func(rng *rand.Rand, b []byte) []byte {
		if len(b) > 0 {
			b[rng.IntN(len(b))] ^= 1 << rng.IntN(8)
		}
		return b
	},
	"truncation": func(rng *rand.Rand, b []byte) []byte { return b[:rng.IntN(max(1, len(b)))] },
	"removal":    func(*rand.Rand, []byte) []byte { return nil },
}

func damageFile(t *testing.T, disk *memfs.FS, path string, damage func([]byte) []byte) {
	t.Helper()
	b, err := vfs.ReadFile(disk, path)
	noDBError(t, err)
	b = damage(b)
	if b == nil {
		noDBError(t, disk.Remove(path))
	} else {
		noDBError(t, vfs.WriteFile(disk, path, b))
	}
}

func TestDamageIsReportedOrHarmless(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, running := theDBWorkload(), smallVolume()
		db := openTestDB(t, running, testDBDir)
		for i := range w.changes[:11] { // the last few stay in the log
			noDBError(t, db.commit(nil, &w.changes[i]))
			synctest.Wait()
		}
		killed := running.Kill()
		names, err := killed.List(testDBDir)
		noDBError(t, err)
		rng := rand.New(rand.NewPCG(3, 3))
		for _, name := range names {
			for _, kind := range append(slices.Repeat([]string{"a flipped bit"}, 20), "truncation", "truncation", "removal") {
				disk := killed.Kill()
				damageFile(t, disk, testDBDir+"/"+name, func(b []byte) []byte { return fileDamages[kind](rng, b) })
				db, err := Open(disk, testDBDir, Options{})
				if err == nil {
					if rows, err := allRows(db); err == nil && !maps.Equal(rows, w.states[11]) {
						t.Errorf("%s in %s changed the rows unnoticed", kind, name)
					}
					err = db.Check()
					_ = db.Close() // a compaction may have met the damage
				}
				holdsRows := isPebbleLog(name) || isPebbleTable(name)
				if (err != nil || holdsRows) && !errors.Is(err, wire.ErrCorrupt) || disk.Stats().OpenFiles != 0 {
					t.Errorf("%s in %s gave %v, and left %d files open", kind, name, err, disk.Stats().OpenFiles)
				}
			}
		}
	})
}

func TestCheckLooksPastTheCache(t *testing.T) {
	for _, isTarget := range []func(string) bool{isPebbleTable, isPebbleLog} {
		synctest.Test(t, func(t *testing.T) {
			disk := memfs.New()
			db := openTestDB(t, disk, testDBDir)
			noDBError(t, putRow(db, "flushed", "v"))
			noDBError(t, db.pebble.Flush())
			noDBError(t, putRow(db, "logged", "v"))
			synctest.Wait()
			noDBError(t, db.Check())
			names, err := disk.List(testDBDir)
			noDBError(t, err)
			damageFile(t, disk, testDBDir+"/"+names[slices.IndexFunc(names, isTarget)], func(b []byte) []byte {
				b[5] ^= 1
				return b
			})
			wantDBError(t, db.Check(), wire.ErrCorrupt)
			noDBError(t, db.Err())
		})
	}
}
