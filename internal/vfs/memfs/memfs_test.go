package memfs_test

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/internal/vfs/memfs"
)

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// durableFile makes a file whose name and contents are synced, and opens it.
func durableFile(t *testing.T, disk *memfs.FS, name, contents string) vfs.File {
	t.Helper()
	check(t, vfs.WriteFile(disk, name, []byte(contents)))
	f, err := disk.OpenFile(name, os.O_RDWR)
	check(t, err)
	return f
}

func write(f vfs.File, off int64, s string) error {
	_, err := f.WriteAt([]byte(s), off)
	return err
}

// contents returns those of the files, with "-" for one that does not exist.
func contents(t *testing.T, disk *memfs.FS, names ...string) string {
	t.Helper()
	var all []string
	for _, name := range names {
		b, err := vfs.ReadFile(disk, name)
		if errors.Is(err, fs.ErrNotExist) {
			b, err = []byte("-"), nil
		}
		check(t, err)
		all = append(all, string(b))
	}
	return strings.Join(all, " ")
}

// wantOutcomes requires that crashes show each of want, and nothing else.
func wantOutcomes(t *testing.T, disk *memfs.FS, observe func(*memfs.FS) string, want ...string) {
	t.Helper()
	seen := map[string]bool{}
	for seed := range uint64(300) {
		got := observe(disk.Crash(rand.New(rand.NewPCG(seed, 0))))
		if again := observe(disk.Crash(rand.New(rand.NewPCG(seed, 0)))); again != got {
			t.Fatalf("seed %d gave %q and then %q", seed, got, again)
		}
		seen[got] = true
	}
	if got := slices.Sorted(maps.Keys(seen)); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
		t.Fatalf("crashes left %q, want %q", got, want)
	}
}

func files(t *testing.T, names ...string) func(*memfs.FS) string {
	return func(disk *memfs.FS) string { return contents(t, disk, names...) }
}

func TestUnsyncedSectorsSurviveIndependently(t *testing.T) {
	disk := memfs.New()
	f := durableFile(t, disk, "f", strings.Repeat("o", 8192))
	m, err := f.Map(8192, true)
	check(t, err)
	check(t, write(f, 0, strings.Repeat("n", 1024)), m.Write(4096, []byte("n")))
	sample := func(disk *memfs.FS) string {
		s := contents(t, disk, "f")
		return s[:1] + s[511:513] + s[4096:4097]
	}
	wantOutcomes(t, disk, sample, "oooo", "ooon", "oono", "oonn", "nnoo", "nnon", "nnno", "nnnn")
	if lost, running := sample(disk.Crash(nil)), sample(disk); lost != "oooo" || running != "nnnn" {
		t.Fatalf("the worst crash left %s, and the original has %s", lost, running)
	}
	check(t, f.Sync())
	wantOutcomes(t, disk, sample, "nnnn")
}

func TestSizeAndDataSurviveIndependently(t *testing.T) {
	disk := memfs.New()
	f := durableFile(t, disk, "f", "a")
	check(t, write(f, 1, "b"))
	wantOutcomes(t, disk, files(t, "f"), "a", "a\x00", "ab")

	// What a truncate cut off never comes back when the file grows again.
	check(t, f.Sync(), f.Truncate(1), f.Sync(), f.Truncate(2), f.Sync())
	wantOutcomes(t, disk, files(t, "f"), "a\x00")
}

func TestNamesNeedTheirDirectorySynced(t *testing.T) {
	disk := memfs.New()
	durableFile(t, disk, "old", "1")
	f, err := disk.OpenFile("new", os.O_RDWR|os.O_CREATE)
	check(t, err)
	check(t, write(f, 0, "2"), f.Sync(), disk.Remove("old"))
	wantOutcomes(t, disk, files(t, "old", "new"), "1 -", "1 2", "- -", "- 2")
	check(t, disk.SyncDir("."))
	wantOutcomes(t, disk, files(t, "old", "new"), "- 2")
}

func TestARenamedFileIsNeverLost(t *testing.T) {
	disk := memfs.New()
	check(t, vfs.MkdirAll(disk, "d"))
	durableFile(t, disk, "a", "1")
	check(t, disk.Rename("a", "d/b"))
	_, err := disk.OpenFile("a", os.O_CREATE)
	check(t, err)
	wantOutcomes(t, disk, files(t, "a", "d/b"), "1 -", "- 1", " 1")
	check(t, disk.SyncDir("d"))
	wantOutcomes(t, disk, files(t, "a", "d/b"), "- 1", " 1")
}

func TestKillKeepsTheCacheButSyncsNothing(t *testing.T) {
	disk := memfs.New()
	f := durableFile(t, disk, "f", "old")
	_, err := disk.Lock("LOCK")
	check(t, err, write(f, 0, "new"), disk.Link("f", "g"), disk.Mkdir("d"), vfs.WriteFile(disk, "d/h", []byte("h")))

	killed := disk.Kill()
	check(t, write(f, 0, "bad"))
	_, err = killed.Lock("LOCK")
	check(t, err)
	if got := contents(t, killed, "f", "g", "d/h") + ", " + contents(t, killed.Crash(nil), "f", "g", "d/h"); got != "new new h, old - -" {
		t.Fatalf("after the kill, and after a crash: %s", got)
	}
	g, err := killed.OpenFile("g", os.O_RDWR)
	check(t, err)
	check(t, g.Sync(), vfs.MkdirAll(killed, "d"))
	wantOutcomes(t, killed, files(t, "f", "g", "d/h"), "new new h")
}

func TestAFailedSyncDropsItsPages(t *testing.T) {
	disk := memfs.New()
	f := durableFile(t, disk, "f", "old")
	check(t, write(f, 0, "new"))
	disk.SetHook(func(memfs.Op) error { return syscall.EIO })
	if err := f.Sync(); !errors.Is(err, syscall.EIO) {
		t.Fatal(err)
	}
	disk.SetHook(nil)
	check(t, f.Sync())
	if got := contents(t, disk, "f"); got != "new" {
		t.Fatalf("the cache has %q", got)
	}
	wantOutcomes(t, disk, files(t, "f"), "old")
	check(t, write(f, 0, "n"), f.Sync())
	wantOutcomes(t, disk, files(t, "f"), "new")
}

func TestWriteFileIsAtomicAtEveryCall(t *testing.T) {
	disk := memfs.New()
	durableFile(t, disk, "f", "old")
	var calls []string
	disk.SetHook(func(op memfs.Op) error {
		calls = append(calls, fmt.Sprint(op, op.Mutates()))
		if op.Kind == memfs.OpSyncDir {
			wantOutcomes(t, disk, files(t, "f"), "old", "newer")
		} else {
			wantOutcomes(t, disk, files(t, "f"), "old")
		}
		return nil
	})
	check(t, vfs.WriteFile(disk, "f", []byte("newer")))
	wantOutcomes(t, disk, files(t, "f"), "newer")
	want := []string{
		`create "f.tmp" true`, `write "f.tmp" 0+5 true`, `sync "f.tmp" true`, `close "f.tmp" false`,
		`rename "f.tmp" "f" true`, `syncdir "." true`,
	}
	if !slices.Equal(calls, want) {
		t.Fatalf("the hook saw %q", calls)
	}
}

func TestSpaceIsHeldUntilTheLastUseEnds(t *testing.T) {
	disk := memfs.New()
	disk.SetCapacity(8192)
	wantFree := func(disk *memfs.FS, want int64) {
		t.Helper()
		if s, err := disk.Space("/"); err != nil || s != (vfs.Space{TotalBytes: 8192, FreeBytes: want}) {
			t.Fatalf("Space gave %+v, %v, want %d free", s, err, want)
		}
	}
	f := durableFile(t, disk, "f", "a")
	wantFree(disk, 4096)
	if n, err := f.WriteAt(make([]byte, 9000), 0); n != 8192 || !vfs.IsFull(err) || !vfs.IsFull(f.Allocate(8192, 1)) {
		t.Fatalf("a write past the capacity gave %d, %v", n, err)
	}
	wantFree(disk.Crash(nil), 4096)
	m, err := f.Map(100, false)
	check(t, err)
	check(t, m.Populate(0, 10), disk.Remove("f"))
	if got, want := disk.Stats(), (memfs.Stats{BytesRead: 10, BytesWritten: 8193, OpenFiles: 1, Mappings: 1}); got != want {
		t.Fatalf("Stats gave %+v", got)
	}
	check(t, f.Close())
	wantFree(disk, 0)
	wantFree(disk.Kill(), 8192)
	check(t, m.Close())
	wantFree(disk, 8192)
}

func TestAClosedMappingExposesItsReader(t *testing.T) {
	m, err := durableFile(t, memfs.New(), "f", "abc").Map(3, false)
	check(t, err)
	view := m.Bytes()
	check(t, m.Close())
	var got []byte
	if err := vfs.Guard(func() error { got = bytes.Clone(view); return nil }); err == nil && string(got) == "abc" {
		t.Fatal("the bytes could still be read")
	}
	runtime.KeepAlive(m)
}

func TestAnEmptyGigabyteCostsNoHeap(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("mappings are on the heap")
	}
	const size = 1 << 30
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	disk := memfs.New()
	f := durableFile(t, disk, "f", "")
	m, err := f.Map(size, true)
	check(t, err)
	check(t, f.Allocate(0, size), m.Write(size-1, []byte{1}), f.Sync())
	disk.Crash(nil)
	runtime.ReadMemStats(&after)
	if heap := after.TotalAlloc - before.TotalAlloc; heap > 1<<20 || m.Bytes()[size-1] != 1 {
		t.Fatalf("it took %d bytes of heap", heap)
	}
	check(t, m.Close())
}
