package commitlog

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

const testDir = "/log"

func soak(short, long int) int {
	if os.Getenv("REEL_SOAK") != "" {
		return long
	}
	return short
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eachMode(t *testing.T, test func(t *testing.T, relaxed bool)) {
	t.Run("durable", func(t *testing.T) { test(t, false) })
	t.Run("relaxed", func(t *testing.T) { test(t, true) })
}

func inlinePool(fs vfs.FS) *Pool { return NewPool(fs, PoolOptions{Inline: true}) }

// openIn opens a log that is closed, at the latest, when the test ends.
func openIn(t testing.TB, p *Pool, dir string, o Options) *Log {
	t.Helper()
	l, err := Open(p, dir, o)
	must(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func open(t testing.TB, fs vfs.FS, o Options) *Log {
	t.Helper()
	return openIn(t, inlinePool(fs), testDir, o)
}

func batchOf(values ...[]byte) wire.Batch {
	var b wire.Builder
	for _, v := range values {
		if err := b.Add(&wire.Record{Value: v}); err != nil {
			panic(err)
		}
	}
	return b.Batch()
}

// valueAt is the message that tests store at an offset: its number, padded to size.
func valueAt(o wire.Offset, size int) []byte {
	v := fmt.Appendf(nil, "%d:", o)
	return append(v, bytes.Repeat([]byte{'a' + byte(o%26)}, max(size-len(v), 0))...)
}

func numbered(first wire.Offset, count, size int) wire.Batch {
	values := make([][]byte, count)
	for i := range values {
		values[i] = valueAt(first+wire.Offset(i), size)
	}
	return batchOf(values...)
}

// timeAt is the time at which tests append the batch that begins at an offset.
func timeAt(o wire.Offset) int64 { return 1000 + 10*int64(o) }

// put writes one numbered batch, and waits until it is committed.
func put(l *Log, count, size int) error {
	next := l.Written()
	first, err := l.Write(numbered(next, count, size), timeAt(next))
	if err != nil {
		return err
	}
	if first != next {
		return fmt.Errorf("write got offset %d, want %d", first, next)
	}
	return l.Wait(context.Background(), first+wire.Offset(count))
}

// fill writes batches of one message each, and syncs.
func fill(t testing.TB, l *Log, batches, size int) {
	t.Helper()
	for range batches {
		must(t, put(l, 1, size))
	}
	must(t, l.Sync())
}

// checkRun checks that a run holds numbered messages, and releases it.
func checkRun(run Run) error {
	defer run.Release()
	next := run.Offsets.First
	var d wire.Decoder
	for b := range wire.Batches(run.Bytes) {
		if b.Offsets().First != next {
			return fmt.Errorf("run %v has batch %v where %d is due", run.Offsets, b.Offsets(), next)
		}
		next = b.Offsets().End
		if b.Kind() != wire.KindData {
			continue
		}
		if err := d.Reset(b); err != nil {
			return err
		}
		for d.More() {
			var r wire.Record
			o := d.Offset()
			if err := d.Next(&r); err != nil {
				return err
			}
			if !bytes.Equal(r.Value, valueAt(o, len(r.Value))) {
				return fmt.Errorf("offset %d holds %.40q", o, r.Value)
			}
		}
	}
	if next != run.Offsets.End {
		return fmt.Errorf("run %v ends at %d", run.Offsets, next)
	}
	return nil
}

// scan checks every message of the log, and returns the ranges that are damaged.
func scan(t testing.TB, l *Log) (damaged []wire.Range) {
	t.Helper()
	r := l.NewReader()
	for o := l.Start(); o < l.Committed(); {
		run, err := r.Read(o, 1000, 1<<20)
		if damage, ok := errors.AsType[*wire.DamageError](err); ok {
			if damage.Offsets.First != o || damage.Offsets.End <= o {
				t.Fatalf("reading %d: %v", o, err)
			}
			damaged, o = append(damaged, damage.Offsets), damage.Offsets.End
			continue
		}
		must(t, err)
		if !run.Offsets.Contains(o) {
			t.Fatalf("reading %d gave %v", o, run.Offsets)
		}
		must(t, checkRun(run))
		o = run.Offsets.End
	}
	return damaged
}

// wantIntact checks that the log holds exactly the numbered messages from first to end.
func wantIntact(t testing.TB, l *Log, first, end wire.Offset) {
	t.Helper()
	if l.Start() != first || l.Committed() != end || l.Written() != end {
		t.Fatalf("log holds %d to %d and has written %d, want %d to %d", l.Start(), l.Committed(), l.Written(), first, end)
	}
	if damaged := scan(t, l); len(damaged) > 0 {
		t.Fatalf("offsets %v are damaged", damaged)
	}
}

func wantError(t testing.TB, err, target error) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Fatalf("got error %v, want %v", err, target)
	}
}

func wantFind(t testing.TB, l *Log, time int64, want wire.Offset) {
	t.Helper()
	if got, err := l.Find(time); got != want || err != nil {
		t.Fatalf("Find(%d) = %d, %v; want %d", time, got, err, want)
	}
}

func segmentsOf(t testing.TB, l *Log) (all []Segment) {
	t.Helper()
	for s, err := range l.Segments() {
		must(t, err)
		all = append(all, s)
	}
	return all
}

// files returns the paths in testDir that have a suffix, oldest first.
func files(t testing.TB, fs vfs.FS, suffix string) (paths []string) {
	t.Helper()
	names, err := fs.List(testDir)
	must(t, err)
	for _, name := range names {
		if strings.HasSuffix(name, suffix) {
			paths = append(paths, filepath.Join(testDir, name))
		}
	}
	return paths
}

func contents(t testing.TB, fs vfs.FS, path string) []byte {
	t.Helper()
	data, err := vfs.ReadFile(fs, path)
	must(t, err)
	return data
}

// edit replaces a file's contents durably.
func edit(t testing.TB, fs vfs.FS, path string, change func([]byte) []byte) {
	t.Helper()
	must(t, vfs.WriteFile(fs, path, change(contents(t, fs, path))))
}

// closeLog closes l and returns its last mark.
func closeLog(t testing.TB, l *Log) Mark {
	t.Helper()
	must(t, l.Close())
	return l.Mark()
}
