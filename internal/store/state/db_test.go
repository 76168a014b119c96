package state

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"path/filepath"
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

const testDBDir = "/data/state"

func wantDBError(t *testing.T, err error, wants ...error) {
	t.Helper()
	for _, want := range wants {
		if !errors.Is(err, want) {
			t.Fatalf("got error %v, want %v", err, want)
		}
	}
}

func noDBError(t *testing.T, err error) {
	t.Helper()
	wantDBError(t, err, nil)
}

// smallVolume gives the smallest memtables, so that little data causes flushes.
func smallVolume() *memfs.FS {
	disk := memfs.New()
	disk.SetCapacity(8 << 20)
	return disk
}

func openTestDB(t *testing.T, disk vfs.FS, dir string) *DB {
	t.Helper()
	db, err := Open(disk, dir, Options{})
	noDBError(t, err)
	t.Cleanup(func() { _ = db.Close() })
	return db
}

func putRow(db *DB, key, value string) error {
	var c Change
	c.set([]byte(key), []byte(value))
	return db.commit(nil, &c)
}

func allRows(db *DB) (map[string]string, error) {
	rows := map[string]string{}
	return rows, db.scan(nil, nil, func(key, value []byte) (bool, error) {
		rows[string(key)] = string(value)
		return true, nil
	})
}

func wantRows(t *testing.T, db *DB, want map[string]string) {
	t.Helper()
	got, err := allRows(db)
	noDBError(t, err)
	if !maps.Equal(got, want) {
		t.Fatalf("got rows %.200q, want %.200q", got, want)
	}
}

func randomValue(rng *rand.Rand, n int) string {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(rng.Uint32())
	}
	return string(b)
}

func TestMutationsApplyInOrderUnderTheirPrefix(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "state")
	db := openTestDB(t, vfs.OS(), dir)
	var c Change
	for _, key := range []string{"a", "b", "c", "d", "e"} {
		c.set([]byte(key), []byte(strings.ToUpper(key)))
	}
	noDBError(t, db.commit([]byte("2"), &c))
	c.deleteRange([]byte("a"), []byte("d"))
	c.deleteRange([]byte("z"), []byte("a"))
	c.set([]byte("b"), nil)
	c.delete([]byte("e"))
	noDBError(t, db.commit([]byte("1"), &c))
	c.Reset()
	c.deleteRange(nil, []byte("e"))
	noDBError(t, db.commit([]byte("2"), &c))
	wantDBError(t, db.commit(nil, &c), wire.ErrInvalid)

	_, err := Open(vfs.OS(), dir, Options{})
	wantDBError(t, err, wire.ErrLocked)
	noDBError(t, db.Close())
	db = openTestDB(t, vfs.OS(), dir)
	wantRows(t, db, map[string]string{"1b": "", "1d": "D", "2e": "E"})
	if v, err := db.get([]byte("1d")); err != nil || string(v) != "D" {
		t.Fatalf("get gave %q, %v", v, err)
	}
	_, err = db.get([]byte("1a"))
	wantDBError(t, err, wire.ErrNotFound)
	noDBError(t, db.Check())
}

func TestScanKeepsToItsBoundsAndItsCallback(t *testing.T) {
	db := openTestDB(t, memfs.New(), testDBDir)
	for _, key := range []string{"a", "b", "c", "d"} {
		noDBError(t, putRow(db, key, ""))
	}
	for _, tc := range []struct{ lo, hi, stop, want string }{
		{"b", "d", "", "bc"}, {"", "b", "", "a"}, {"c", "", "", "cd"}, {"d", "a", "", ""}, {"", "", "b", "ab"},
	} {
		got := ""
		noDBError(t, db.scan([]byte(tc.lo), []byte(tc.hi), func(key, _ []byte) (bool, error) {
			got += string(key)
			return string(key) != tc.stop, nil
		}))
		if got != tc.want {
			t.Errorf("%+v gave %q", tc, got)
		}
	}
	wantDBError(t, db.scan(nil, nil, func(_, _ []byte) (bool, error) { return true, wire.ErrBusy }), wire.ErrBusy)

	func() {
		defer func() {
			if recover() != "the caller's" {
				t.Error("the callback's panic was swallowed")
			}
		}()
		_ = db.scan(nil, nil, func(_, _ []byte) (bool, error) { panic("the caller's") })
	}()
	noDBError(t, db.Close())
}

func TestReadOnlyChangesNothing(t *testing.T) {
	disk := memfs.New()
	_, err := Open(disk, testDBDir, Options{ReadOnly: true})
	wantDBError(t, err, wire.ErrNotFound)
	noDBError(t, putRow(openTestDB(t, disk, testDBDir), "k", "v"))

	disk = disk.Kill()
	disk.SetHook(func(op memfs.Op) error {
		if op.Mutates() && op.Kind != memfs.OpLock {
			t.Errorf("a read-only DB made the call %v", op)
		}
		return nil
	})
	db, err := Open(disk, testDBDir, Options{ReadOnly: true})
	noDBError(t, err)
	wantRows(t, db, map[string]string{"k": "v"})
	wantDBError(t, putRow(db, "k", "w"), wire.ErrInvalid)
	noDBError(t, db.Check())
	noDBError(t, db.Close())
}

func TestANewerFormatIsRefusedByName(t *testing.T) {
	disk := memfs.New()
	noDBError(t, openTestDB(t, disk, testDBDir).Close())
	noDBError(t, vfs.WriteFile(disk, testDBDir+"/marker.format-version.000009.999", nil))
	_, err := Open(disk, testDBDir, Options{})
	wantDBError(t, err, wire.ErrUnsupported)
}

func TestConcurrentCommitsShareASyncAndCloseWaitsForThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk := memfs.New()
		db := openTestDB(t, disk, testDBDir)
		var syncs atomic.Int32
		release := make(chan struct{})
		disk.SetHook(func(op memfs.Op) error {
			if op.Kind == memfs.OpSync && isPebbleLog(op.Path) {
				syncs.Add(1)
				<-release
			}
			return nil
		})
		var wg sync.WaitGroup
		want := map[string]string{}
		for i := range 50 {
			key := fmt.Sprint(i)
			want[key] = "v"
			wg.Go(func() {
				if err := putRow(db, key, "v"); err != nil {
					t.Error(err)
				}
			})
		}
		synctest.Wait()
		closed := make(chan error)
		go func() { closed <- db.Close() }()
		synctest.Wait()
		wantDBError(t, putRow(db, "late", "v"), wire.ErrClosed)
		close(release)
		wg.Wait()
		noDBError(t, <-closed)
		wantDBError(t, db.Close(), wire.ErrClosed)
		if n := syncs.Load(); n > 3 { // the first commits, the others, and Close
			t.Errorf("50 commits took %d syncs", n)
		}
		wantRows(t, openTestDB(t, disk.Crash(nil), testDBDir), want)
	})
}

func TestChurnFitsInTheReserveOfASmallVolume(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk := smallVolume()
		noDBError(t, vfs.WriteFile(disk, "/log", make([]byte, 6<<20)))
		db := openTestDB(t, disk, testDBDir)
		rng := rand.New(rand.NewPCG(1, 1))
		for i := range 2500 {
			noDBError(t, putRow(db, fmt.Sprint(i%50), randomValue(rng, 2000)))
			synctest.Wait()
		}
		noDBError(t, db.Close())
	})
}

func TestCommitsWaitForCompactionsButNotForFailedOnes(t *testing.T) {
	for _, outcome := range []error{nil, syscall.EIO} {
		synctest.Test(t, func(t *testing.T) {
			disk := smallVolume()
			db := openTestDB(t, disk, testDBDir)
			release := make(chan struct{})
			disk.SetHook(func(op memfs.Op) error {
				if op.Kind == memfs.OpRead { // only compactions read
					<-release
					return outcome
				}
				return nil
			})
			done := make(chan error, 1)
			go func() {
				var err error
				for i := 0; i < 4*maxSublevels && err == nil; i++ {
					err = putRow(db, "k", strings.Repeat("v", 100<<10))
				}
				done <- err
			}()
			synctest.Wait()
			if len(done) > 0 {
				t.Error("commits ran far ahead of a stalled compaction")
			}
			close(release)
			wantDBError(t, <-done, outcome)
			wantDBError(t, db.Close(), outcome)
		})
	}
}

func TestPebbleGivingUpFailsOnlyTheDB(t *testing.T) {
	for name, giveUp := range map[string]func(*DB) error{
		"Fatalf": func(db *DB) error { db.options.Logger.Fatalf("out of %s", "luck"); return nil },
		"panic":  func(*DB) error { panic("out of luck") },
	} {
		t.Run(name, func(t *testing.T) {
			disk := memfs.New()
			told := make(chan error)
			db, err := Open(disk, testDBDir, Options{OnFailure: func(err error) { told <- err }})
			noDBError(t, err)
			defer func() { _ = db.pebble.Close() }() // Pebble is in fact intact, and need not leak
			noDBError(t, putRow(db, "k", "v"))

			wantDBError(t, db.failure.await(func() error { return giveUp(db) }), wire.ErrFailed)
			if err := <-told; !strings.Contains(err.Error(), "out of luck") {
				t.Errorf("OnFailure got %v", err)
			}
			wantDBError(t, putRow(db, "k", "w"), wire.ErrFailed)
			wantDBError(t, db.Close(), wire.ErrFailed)
			wantRows(t, openTestDB(t, disk, testDBDir), map[string]string{"k": "v"})
		})
	}
}

func TestCheckpointIsOneMomentAndDurable(t *testing.T) {
	disk := smallVolume()
	db := openTestDB(t, disk, testDBDir)
	disk.SetCapacity(1 << 30)
	const rows = 40
	generation := func(n int) error {
		var c Change
		for i := range rows {
			c.set([]byte{byte(i)}, []byte(strings.Repeat(fmt.Sprint(n, " "), 1000)))
		}
		return db.commit(nil, &c)
	}
	noDBError(t, generation(0))
	var n atomic.Int32
	disk.SetHook(func(op memfs.Op) error {
		if strings.HasPrefix(op.Path, "/backup") {
			return generation(int(n.Add(1)))
		}
		return nil
	})
	noDBError(t, db.Checkpoint("/backup/state"))
	disk.SetHook(nil)
	wantDBError(t, db.Checkpoint("/backup/state"), wire.ErrConflict)

	got, err := allRows(openTestDB(t, disk.Crash(nil), "/backup/state"))
	noDBError(t, err)
	if values := slices.Compact(slices.Collect(maps.Values(got))); len(got) != rows || len(values) != 1 {
		t.Fatalf("the copy has %d rows, from %d generations", len(got), len(values))
	}
}

func TestClearDeletesOnlyItsOwnTopicsRows(t *testing.T) {
	db := openTestDB(t, memfs.New(), testDBDir)
	var fill, empty Change
	fill.SetMark(Mark{Synced: 1})
	fill.SetTopic(TopicRecord{Name: "t"})
	fill.setChunk(key{rowWaiting}.number(1<<64-1), []byte{1})
	empty.Clear()
	noDBError(t, db.Topic(2).Commit(&fill))
	want, err := allRows(db)
	noDBError(t, err)

	var node NodeChange
	noDBError(t, errors.Join(db.Topic(1).Commit(&fill), db.Topic(3).Commit(&fill), node.Include(3, &empty)))
	noDBError(t, errors.Join(db.Topic(1).Commit(&empty), db.CommitNode(&node)))
	wantRows(t, db, want)
}
