package commitlog

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cespare/xxhash/v2"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/internal/vfs/memfs"
	"github.com/reel/reel/wire"
)

// stored returns a disk with a closed log of single messages, and its mark.
func stored(t testing.TB, segmentBytes int64, batches, size int) (*memfs.FS, Mark) {
	t.Helper()
	fs := memfs.New()
	l := open(t, fs, Options{SegmentBytes: segmentBytes})
	fill(t, l, batches, size)
	return fs, closeLog(t, l)
}

func batchBytes(size int) int { return len(numbered(0, 1, size).Bytes()) }

func flip(at int) func([]byte) []byte {
	return func(data []byte) []byte {
		data[at] ^= 1 << (at % 8)
		return data
	}
}

func wantDamage(t testing.TB, l *Log, want ...wire.Range) {
	t.Helper()
	if got := scan(t, l); !slices.Equal(got, want) {
		t.Fatalf("damaged offsets are %v, want %v", got, want)
	}
}

func TestTornTailIsCutAtEveryByte(t *testing.T) {
	t.Parallel()
	eachMode(t, func(t *testing.T, relaxed bool) {
		const size = 100
		whole, _ := stored(t, 0, 11, size)
		path, start := files(t, whole, logSuffix)[0], 10*batchBytes(size)
		for cut := start + 1; cut < start+batchBytes(size); cut++ {
			for name, tear := range map[string]func([]byte) []byte{
				"cut short":   func(p []byte) []byte { return p[:cut] },
				"end missing": func(p []byte) []byte { clear(p[cut:]); return p },
				"end only":    func(p []byte) []byte { clear(p[start:cut]); return p },
			} {
				fs, o := whole.Kill(), Options{Relaxed: relaxed, Mark: Mark{Synced: 10}}
				edit(t, fs, path, tear)
				if report, err := Verify(fs, testDir, o.Mark); err != nil || len(report.Damage) > 0 || report.TornBytes == 0 {
					t.Fatalf("%s at %d: Verify = %+v, %v", name, cut, report, err)
				}
				l := open(t, fs, o)
				wantIntact(t, l, 0, 10)
				fill(t, l, 2, 10)
				after := open(t, fs.Crash(nil), o)
				wantIntact(t, after, 0, 12)
				must(t, errors.Join(l.Close(), after.Close()))
			}
		}
	})
}

// The batch that replaces a torn one has the same size here, so what followed
// the torn one would fit behind it.
func TestBatchesBeyondATearNeverComeBack(t *testing.T) {
	size := 2*pageBytes - batchBytes(pageBytes) // a page for each batch
	torn := memfs.New()
	l := open(t, torn, Options{Relaxed: true})
	fill(t, l, 3, size)
	o := Options{Relaxed: true, Mark: l.Mark()}
	for range 3 {
		must(t, put(l, 1, size))
	}
	must(t, l.Close())
	edit(t, torn, files(t, torn, logSuffix)[0], flip(3*pageBytes+80))

	// The first recovery is killed at each step in turn.
	for call, interrupted := int64(0), true; interrupted; call++ {
		fs := torn.Kill()
		reached := failCall(fs, call, true, memfs.Op.Mutates, syscall.EIO)
		if l, err := Open(inlinePool(fs), testDir, o); err == nil {
			_ = l.Close()
		}
		interrupted, fs = reached(), fs.Kill()
		l := open(t, fs, o)
		wantIntact(t, l, 0, 3)
		must(t, put(l, 1, size))
		for seed := range uint64(50) {
			if end := open(t, fs.Crash(rand.New(rand.NewPCG(seed, 1))), o).Committed(); end > 4 {
				t.Fatalf("call %d, seed %d: the log ends at %d", call, seed, end)
			}
		}
	}
}

func TestFlippedBitInSyncedDataIsReportedAndNeverCut(t *testing.T) {
	t.Parallel()
	const size, perSegment = 30, 4
	n := batchBytes(size)
	whole, mark := stored(t, int64(perSegment*n), 2*perSegment, size)
	for i, path := range files(t, whole, logSuffix) {
		for at := range perSegment * n {
			lost := wire.Offset(i*perSegment + at/n)
			for _, m := range []Mark{mark, {}} {
				if m.Synced == 0 && lost == mark.Synced-1 {
					continue // nothing shows that the last batch was synced, so it passes for torn
				}
				fs := whole.Kill()
				edit(t, fs, path, flip(at))
				before := contents(t, fs, path)
				l := open(t, fs, Options{SegmentBytes: int64(perSegment * n), Mark: m})
				_, err := l.NewReader().Read(lost, 1, 1)
				if d, ok := errors.AsType[*wire.DamageError](err); !ok || d.File != path || d.At != int64(at/n*n) {
					t.Fatalf("byte %d of %s: got %v", at, path, err)
				}
				fill(t, l, 1, size)
				l = open(t, fs, Options{Mark: closeLog(t, l)})
				wantDamage(t, l, wire.Range{First: lost, End: lost + 1})
				must(t, l.Close())
				if l.Committed() != mark.Synced+1 || !bytes.Equal(contents(t, fs, path), before) {
					t.Fatalf("byte %d of %s: the log ends at %d, or the file was changed", at, path, l.Committed())
				}
			}
		}
	}
}

func TestQuotedBatchCannotMisleadRecovery(t *testing.T) {
	fs := memfs.New()
	l := open(t, fs, Options{})
	fill(t, l, 1, 10)
	quoted := numbered(2, 1, 10)
	wire.Stamp{First: 2, Time: 1, Synced: 1 << 20}.Put(quoted.Bytes(), l.segments.active.place(0))
	_, err := l.Write(batchOf(quoted.Bytes()), 1)
	must(t, errors.Join(err, l.Close()))
	edit(t, fs, files(t, fs, logSuffix)[0], flip(batchBytes(10)+30))
	wantIntact(t, open(t, fs, Options{}), 0, 1)
}

func TestBatchFromALaterReleaseIsNotCut(t *testing.T) {
	fs, _ := stored(t, 0, 1, 10)
	path := files(t, fs, logSuffix)[0]
	edit(t, fs, path, func(p []byte) []byte {
		p[0]++
		le.PutUint32(p[56:], uint32(xxhash.Sum64(p[:56])))
		return p
	})
	_, err := Open(inlinePool(fs), testDir, Options{})
	wantError(t, err, wire.ErrUnsupported)
	if len(contents(t, fs, path)) != batchBytes(10) {
		t.Fatal("the file was cut")
	}
}

func TestBadIndexHidesNothing(t *testing.T) {
	t.Parallel()
	const batches, size = 1000, 600
	whole, mark := stored(t, 250<<10, batches, size)
	indexes := files(t, whole, indexSuffix)
	if len(indexes) != 3 {
		t.Fatalf("indexes are %v, want 3", indexes)
	}
	for name, spoil := range map[string]func(i int, p []byte) []byte{
		"deleted":   nil,
		"zeroed":    func(_ int, p []byte) []byte { clear(p); return p },
		"shortened": func(_ int, p []byte) []byte { return p[:len(p)/2+1] },
		"shifted":   func(_ int, p []byte) []byte { return p[entryBytes:] },
		"doubled":   func(_ int, p []byte) []byte { return append(p, p...) },
		"flipped":   func(_ int, p []byte) []byte { return flip(entryBytes + 1)(p) },
		"swapped":   func(i int, _ []byte) []byte { return contents(t, whole, indexes[(i+1)%3]) },
	} {
		t.Run(name, func(t *testing.T) {
			fs := whole.Kill()
			for i, path := range indexes {
				if spoil == nil {
					must(t, errors.Join(fs.Remove(path), fs.SyncDir(testDir)))
				} else {
					edit(t, fs, path, func(p []byte) []byte { return spoil(i, p) })
				}
			}
			check := func(fs vfs.FS, step wire.Offset) {
				l := open(t, fs, Options{Mark: mark})
				for o := wire.Offset(0); o < batches; o += step {
					wantFind(t, l, timeAt(o), o)
					run, err := l.NewReader().Read(o, 1, 1)
					must(t, errors.Join(err, checkRun(run)))
				}
				wantIntact(t, l, 0, batches)
				must(t, l.Close())
			}
			rng := rand.New(rand.NewPCG(8, 9))
			var crashes []*memfs.FS
			fs.SetHook(func(op memfs.Op) error {
				if op.Mutates() {
					crashes = append(crashes, fs.Crash(rng))
				}
				return nil
			})
			check(fs, wire.Offset(soak(13, 1)))
			for _, path := range indexes {
				if !bytes.Equal(contents(t, fs, path), contents(t, whole, path)) {
					t.Errorf("%s was not rebuilt", path)
				}
			}
			for _, fs := range crashes {
				check(fs, 97)
			}
		})
	}
}

func TestFailedSyncStopsWritesUntilReopened(t *testing.T) {
	eachMode(t, func(t *testing.T, relaxed bool) {
		fs, told := memfs.New(), make(chan error, 10)
		var l *Log
		l = open(t, fs, Options{Relaxed: relaxed, OnCommit: func() {
			if err := l.Err(); err != nil {
				told <- err
			}
		}})
		failCall(fs, 2, false, func(op memfs.Op) bool { return op.Kind == memfs.OpSync }, syscall.EIO)
		fill(t, l, 1, 5000)
		fill(t, l, 1, 5000)
		err := errors.Join(put(l, 1, 5000), l.Sync())
		wantError(t, err, syscall.EIO)
		for _, err := range []error{err, <-told, l.Err(), put(l, 1, 1), l.Sync(), l.Roll(), l.Wait(t.Context(), 4)} {
			wantError(t, err, wire.ErrFailed)
		}
		if m := l.Mark(); m.Synced != 2 || (!relaxed && l.Committed() != 2) {
			t.Fatalf("log has committed %d, and its mark is %+v", l.Committed(), m)
		}
		wantDamage(t, l)
		wantError(t, l.Close(), wire.ErrFailed)
		if len(told) > 0 {
			t.Error("the failure was told twice")
		}

		// The kernel still shows the third batch, so reopening must save it for real.
		wantIntact(t, open(t, fs, Options{Mark: l.Mark()}), 0, 3)
		wantIntact(t, open(t, fs.Crash(nil), Options{Mark: l.Mark()}), 0, 3)
	})
}

func TestFullDiskRefusesWritesAndNothingElse(t *testing.T) {
	eachMode(t, func(t *testing.T, relaxed bool) {
		const capacity = 8 << 20
		fs := memfs.New()
		fs.SetCapacity(capacity)
		o := Options{Relaxed: relaxed}
		l := open(t, fs, o)
		var err error
		for err == nil {
			err = put(l, 1, 20_000)
		}
		wantError(t, err, wire.ErrFull)
		must(t, errors.Join(l.Err(), l.Sync()))
		if used := l.Bytes(); used > capacity*3/4 || used < capacity*3/4-50_000 {
			t.Fatalf("full at %d bytes, want just under three quarters of %d", used, capacity)
		}

		fs.SetCapacity(l.Bytes()) // someone else takes the reserve
		end := l.Written()
		l = open(t, fs, Options{Relaxed: relaxed, Mark: closeLog(t, l)})
		wantIntact(t, l, 0, end)
		wantError(t, put(l, 1, 1), wire.ErrFull)
		must(t, errors.Join(l.Roll(), l.Trim(end)))
		fill(t, l, 10, 20_000)
		wantIntact(t, l, end, end+10)
	})
}

func TestOpenLeavesSealedSegmentsAlone(t *testing.T) {
	fs := memfs.New()
	l := open(t, fs, Options{Relaxed: true, SegmentBytes: 1})
	fill(t, l, 1001, 100)
	l.SetSegmentBytes(0)
	for range 256 {
		must(t, put(l, 1, 4096))
	}
	active := strings.TrimSuffix(l.segments.active.path(logSuffix), logSuffix)

	killed := fs.Kill()
	killed.SetHook(func(op memfs.Op) error {
		if strings.Contains(op.Path, ".") && !strings.HasPrefix(op.Path, active) {
			return fmt.Errorf("touched a sealed segment: %v", op)
		}
		return nil
	})
	after := open(t, killed, Options{})
	if read := killed.Stats().BytesRead; read > 3<<20 || after.Committed() != l.Committed() || after.Bytes() != l.Bytes() {
		t.Fatalf("read %d bytes, and found %d messages in %d bytes", read, after.Committed(), after.Bytes())
	}
}

func TestOpenReadsOnlyTheTailOfALargeSegment(t *testing.T) {
	t.Parallel()
	const batches, size = 800, 64 << 10
	fs := memfs.New()
	l := open(t, fs, Options{})
	fill(t, l, batches, size)
	killed, cut := fs.Kill(), fs.Crash(nil)
	must(t, l.Close())
	for _, c := range []struct {
		name string
		fs   *memfs.FS
		most int64
	}{
		{"close", fs.Kill(), 4 * size},
		{"kill", killed, 2*checkpointInterval + maxAllocateAhead},
		{"power cut", cut, checkpointSyncInterval + maxAllocateAhead},
	} {
		l := open(t, c.fs, Options{})
		if read := c.fs.Stats().BytesRead; read > c.most || l.Committed() != batches {
			t.Errorf("after a %s, read %d bytes and found %d messages", c.name, read, l.Committed())
		}
	}
}
