package commitlog

import (
	"bytes"
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/internal/vfs/memfs"
	"github.com/reel/reel/wire"
)

func eachDisk(t *testing.T, test func(t *testing.T, fs vfs.FS, dir string)) {
	t.Run("memfs", func(t *testing.T) { test(t, memfs.New(), testDir) })
	t.Run("real", func(t *testing.T) { test(t, vfs.OS(), filepath.Join(t.TempDir(), "logs", "1")) })
}

func TestEveryOffsetAndTimeIsFoundBeforeAndAfterReopening(t *testing.T) {
	eachMode(t, func(t *testing.T, relaxed bool) {
		eachDisk(t, func(t *testing.T, fs vfs.FS, dir string) {
			rng := rand.New(rand.NewPCG(1, 2))
			o := Options{SegmentBytes: 200 << 10, Relaxed: relaxed}
			var firsts []wire.Offset
			var stored int64
			for range 3 {
				l := openIn(t, NewPool(fs, PoolOptions{}), dir, o)
				for range 150 {
					b := numbered(l.Written(), rng.IntN(5), rng.IntN(2000))
					first, err := l.Write(b, timeAt(l.Written()))
					must(t, err)
					stored += int64(len(b.Bytes()))
					if b.Count() > 0 {
						firsts = append(firsts, first)
					}
				}
				must(t, l.Sync())
				wantIntact(t, l, 0, l.Written())
				if l.Bytes() != stored {
					t.Fatalf("Bytes() = %d, want %d", l.Bytes(), stored)
				}
				r := l.NewReader()
				for _, i := range rng.Perm(len(firsts)) {
					wantFind(t, l, timeAt(firsts[i]), firsts[i])
					wantFind(t, l, timeAt(firsts[i])-1, firsts[i])
					run, err := r.Read(firsts[i], 1, 0)
					must(t, err)
					must(t, checkRun(run))
					if run.Offsets.First != firsts[i] {
						t.Fatalf("reading %d gave %v", firsts[i], run.Offsets)
					}
				}
				o.Mark = closeLog(t, l)
			}
		})
	})
}

func TestAppendTimeNeverGoesBack(t *testing.T) {
	fs := memfs.New()
	l := open(t, fs, Options{SegmentBytes: 250})
	for i, now := range []int64{10, 30, 20, 30, 50, 40} {
		_, err := l.Write(numbered(wire.Offset(i), 1, 10), now)
		must(t, err)
	}
	must(t, l.Sync())
	for range 2 {
		if n := len(segmentsOf(t, l)); n != 2 {
			t.Fatalf("%d segments, want 2", n)
		}
		for time, want := range map[int64]wire.Offset{math.MinInt64: 0, 10: 0, 30: 1, 31: 4, 45: 4, 50: 4, 99: 6, math.MaxInt64: 6} {
			wantFind(t, l, time, want)
		}
		must(t, l.Close())
		l = open(t, fs, Options{SegmentBytes: 250})
		if got := l.Mark().Time; got != 50 {
			t.Fatalf("latest time after reopening with no mark is %d, want 50", got)
		}
	}
}

func TestWriteNeitherChangesNorKeepsTheBatch(t *testing.T) {
	eachMode(t, func(t *testing.T, relaxed bool) {
		l := open(t, memfs.New(), Options{Relaxed: relaxed})
		for i, size := range []int{10, 10_000} {
			b := numbered(wire.Offset(i), 1, size)
			before := slices.Clone(b.Bytes())
			_, err := l.Write(b, 1)
			must(t, err)
			if !bytes.Equal(b.Bytes(), before) {
				t.Fatal("Write changed its batch")
			}
			clear(b.Bytes())
		}
		must(t, l.Sync())
		wantIntact(t, l, 0, 2)
	})
}

func TestReadKeepsToItsLimits(t *testing.T) {
	l := open(t, memfs.New(), Options{})
	for range 10 {
		must(t, put(l, 10, 20))
	}
	size := int(l.Bytes()) / 10
	r := l.NewReader()
	for _, c := range []struct {
		from            wire.Offset
		count, maxBytes int
		first, end      wire.Offset
	}{
		{0, 1, math.MaxInt, 0, 10},
		{15, 5, math.MaxInt, 10, 20},
		{15, 6, math.MaxInt, 10, 30},
		{15, 0, 0, 10, 20},
		{20, 100, 3 * size, 20, 50},
		{20, 100, 3*size - 1, 20, 40},
		{99, math.MaxInt, math.MaxInt, 90, 100},
		{0, math.MaxInt, math.MaxInt, 0, 100},
	} {
		run, err := r.Read(c.from, c.count, c.maxBytes)
		must(t, err)
		must(t, checkRun(run))
		if run.Offsets != (wire.Range{First: c.first, End: c.end}) {
			t.Errorf("Read(%d, %d, %d) = %v, want %d to %d", c.from, c.count, c.maxBytes, run.Offsets, c.first, c.end)
		}
	}
	_, err := r.Read(100, 1, 1)
	wantError(t, err, wire.ErrOutOfRange)
	if !strings.Contains(err.Error(), wire.Range{End: 100}.String()) {
		t.Errorf("%q does not name the range", err)
	}
}

func TestRunReportsFlagsAndGaps(t *testing.T) {
	l := open(t, memfs.New(), Options{Relaxed: true})
	var keyed wire.Builder
	must(t, keyed.Add(&wire.Record{Key: []byte("k"), Value: valueAt(1, 0)}))
	for _, b := range []wire.Batch{numbered(0, 1, 0), wire.NewBatch(wire.KindGap, 0, nil), keyed.Batch(), wire.NewBatch(wire.KindGap, 5, nil)} {
		_, err := l.Write(b, 1)
		must(t, err)
	}
	for count, want := range map[int]Run{1: {}, 2: {Flags: wire.FlagKeys}, 3: {Flags: wire.FlagKeys, Gaps: true}} {
		run, err := l.NewReader().Read(0, count, 1<<20)
		must(t, err)
		must(t, checkRun(run))
		if run.Flags != want.Flags || run.Gaps != want.Gaps {
			t.Errorf("run of %d has flags %v and gaps %v", count, run.Flags, run.Gaps)
		}
	}
}

func TestSegmentsThatCoverNoOffsetsKeepTheirOrder(t *testing.T) {
	fs := memfs.New()
	l := open(t, fs, Options{SegmentBytes: 1})
	for i := range 30 {
		must(t, put(l, i/12, 10))
	}
	l = open(t, fs, Options{Mark: closeLog(t, l)})
	wantIntact(t, l, 0, 24)
	if n := len(segmentsOf(t, l)); n != 30 {
		t.Fatalf("%d segments, want 30", n)
	}
}

func TestTrimRemovesWholeSegments(t *testing.T) {
	fs := memfs.New()
	l := open(t, fs, Options{SegmentBytes: 100 << 10})
	fill(t, l, 100, 4000)
	before := segmentsOf(t, l)
	for i, s := range before {
		if s.FirstTime != timeAt(s.Offsets.First) || s.LastTime != timeAt(s.Offsets.End-1) || s.Sealed != (i < len(before)-1) {
			t.Fatalf("segment %d is %+v", i, s)
		}
	}
	l = open(t, fs, Options{Mark: closeLog(t, l)})
	if after := segmentsOf(t, l); !slices.Equal(before, after) {
		t.Fatalf("segments were %v, and are %v after reopening", before, after)
	}

	pinned, err := l.NewReader().Read(0, 5, 1<<20)
	must(t, err)
	size, start := l.Bytes(), before[2].Offsets.First
	must(t, l.Trim(start))
	must(t, checkRun(pinned))
	if pinned.Retain() {
		t.Error("a released run of a trimmed segment can be pinned again")
	}
	wantIntact(t, l, start, 100)
	wantFind(t, l, 0, start)
	_, err = l.NewReader().Read(start-1, 1, 1)
	wantError(t, err, wire.ErrOutOfRange)
	wantError(t, l.Trim(101), wire.ErrOutOfRange)
	if want := size - before[0].Bytes - before[1].Bytes; l.Bytes() != want {
		t.Errorf("Bytes() = %d, want %d", l.Bytes(), want)
	}
	if logs, indexes := files(t, fs, logSuffix), files(t, fs, indexSuffix); len(logs) != len(before)-2 || len(indexes) != len(logs) {
		t.Errorf("left %v and %v", logs, indexes)
	}
}

func TestOffsetsGoOnAfterEverythingIsTrimmed(t *testing.T) {
	eachMode(t, func(t *testing.T, relaxed bool) {
		fs := memfs.New()
		l := open(t, fs, Options{Relaxed: relaxed, SegmentBytes: 1000})
		fill(t, l, 100, 10)
		must(t, l.Roll())
		interrupted := fs.Crash(nil)
		must(t, l.Trim(100))
		mark := closeLog(t, l)
		for _, fs := range []*memfs.FS{fs, interrupted} {
			for range 2 {
				l = open(t, fs, Options{Relaxed: relaxed, Mark: mark})
				wantIntact(t, l, 100, 100)
				if left := files(t, fs, ""); l.Bytes() != 0 || len(left) > 0 || closeLog(t, l) != mark {
					t.Fatalf("log has %d bytes, files %v and mark %v", l.Bytes(), left, l.Mark())
				}
			}
			l = open(t, fs, Options{Relaxed: relaxed, Mark: mark})
			fill(t, l, 1, 10)
			wantIntact(t, l, 100, 101)
		}
	})
}

func TestPinnedRunOutlivesClose(t *testing.T) {
	fs := memfs.New()
	l := open(t, fs, Options{Relaxed: true})
	fill(t, l, 3, 10)
	r := l.NewReader()
	run, err := r.Read(0, 3, 1<<20)
	must(t, err)
	run.Release()
	if !run.Retain() {
		t.Fatal("a released run cannot be pinned again, although its mapping is there")
	}
	must(t, l.Close())
	must(t, checkRun(run))
	if s := fs.Stats(); s.Mappings != 0 || s.OpenFiles != 0 || run.Retain() {
		t.Errorf("left open: %+v", s)
	}
	_, readErr := r.Read(0, 1, 1)
	_, findErr := l.Find(0)
	for _, err := range []error{readErr, findErr, put(l, 1, 1), l.Roll(), l.Trim(0), l.Wait(t.Context(), 4)} {
		wantError(t, err, wire.ErrClosed)
	}
}

func TestTruncatedFileGivesAnError(t *testing.T) {
	eachMode(t, func(t *testing.T, relaxed bool) {
		eachDisk(t, func(t *testing.T, fs vfs.FS, dir string) {
			l := openIn(t, inlinePool(fs), dir, Options{Relaxed: relaxed})
			fill(t, l, 5, 100_000)
			wantIntact(t, l, 0, 5)
			f, err := fs.OpenFile(l.segments.active.path(logSuffix), os.O_RDWR)
			must(t, err)
			must(t, errors.Join(f.Truncate(150_000), f.Close()))

			_, err = l.NewReader().Read(4, 1, 1)
			wantError(t, err, vfs.ErrFault)
			if got, want := scan(t, l), []wire.Range{{First: 1, End: 5}}; !slices.Equal(got, want) {
				t.Errorf("damaged offsets are %v, want %v", got, want)
			}
			if relaxed {
				wantError(t, put(l, 1, 10), wire.ErrFailed)
			}
		})
	})
}

func TestBadInputIsRefused(t *testing.T) {
	_, err := Open(inlinePool(memfs.New()), testDir, Options{SegmentBytes: MaxSegmentBytes + 1})
	wantError(t, err, wire.ErrInvalid)
	l := open(t, memfs.New(), Options{})
	fill(t, l, 1, 1)
	_, err = l.Write(wire.Batch{}, 0)
	wantError(t, err, wire.ErrInvalid)
	wantIntact(t, l, 0, 1)
}
