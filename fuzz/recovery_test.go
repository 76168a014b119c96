package fuzz_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"maps"
	"path/filepath"
	"slices"
	"testing"

	"github.com/reel/reel/internal/store/commitlog"
	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/internal/vfs/memfs"
	"github.com/reel/reel/wire"
)

const recoveryDir = "/log"

// FuzzRecovery writes a log, spoils its files, and checks that it opens, invents
// nothing, loses no synced batch whose bytes are intact, and can be repaired.
func FuzzRecovery(f *testing.F) {
	f.Add([]byte{1, 2, 3, 200, 5, 6}, []byte{0, 0, 0, 70, 1}, uint8(6), false)
	f.Add([]byte{250, 251, 253, 254, 9, 0, 255, 249, 245, 7}, []byte{2, 1, 9, 0, 0, 4, 0, 0, 0, 0}, uint8(3), true)
	f.Add([]byte{254, 253, 254, 253, 254, 253, 254}, []byte{1, 1, 64, 0, 255, 3, 2, 0, 0, 90}, uint8(0), false)
	f.Fuzz(func(t *testing.T, writes, edits []byte, markAfter uint8, relaxed bool) {
		c := recoveryCase{T: t, fs: memfs.New(), options: commitlog.Options{SegmentBytes: 80 << 10, Relaxed: relaxed}}
		c.write(writes[:min(len(writes), 40)], int(markAfter))
		before := c.files()
		for edit := range slices.Chunk(edits[:min(len(edits)/5, 8)*5], 5) {
			c.corrupt(edit)
		}
		intact, mark := c.intact(before), c.options.Mark

		report, err := commitlog.Verify(c.fs, recoveryDir, mark)
		c.must(err)
		readable, end := c.read(c.fs.Kill())
		if end < mark.Synced || end != report.Offsets.End {
			t.Fatalf("log ends at %d, with mark %+v and report %+v", end, mark, report)
		}
		for o := range end {
			reported := slices.ContainsFunc(report.Damage, func(d wire.DamageError) bool { return d.Offsets.Contains(o) })
			if readable[o] == reported || (o < mark.Synced && intact[o] && !readable[o]) {
				t.Fatalf("offset %d: intact %v, readable %v, report %+v", o, intact[o], readable[o], report)
			}
		}

		_, err = commitlog.Repair(c.fs, recoveryDir, "/aside", mark)
		c.must(err)
		report, err = commitlog.Verify(c.fs, recoveryDir, mark)
		if err != nil || report.Damage != nil {
			t.Fatalf("after a repair: %+v, %v", report, err)
		}
		if after, afterEnd := c.read(c.fs); afterEnd != end || !maps.Equal(after, readable) {
			t.Fatalf("a repair changed the log from %v up to %d, to %v up to %d", readable, end, after, afterEnd)
		}
	})
}

type recoveryCase struct {
	*testing.T
	fs      *memfs.FS
	options commitlog.Options
	bodies  map[wire.Range][]byte // of the batches that were written
}

func (c *recoveryCase) must(err error) {
	c.Helper()
	if err != nil {
		c.Fatal(err)
	}
}

func (c *recoveryCase) open(fs vfs.FS) *commitlog.Log {
	l, err := commitlog.Open(commitlog.NewPool(fs, commitlog.PoolOptions{Inline: true}), recoveryDir, c.options)
	c.must(err)
	return l
}

// write appends a batch for each byte, and saves a mark after some of them.
func (c *recoveryCase) write(writes []byte, markAfter int) {
	l := c.open(c.fs)
	c.bodies = map[wire.Range][]byte{}
	for i, w := range writes {
		var b wire.Builder
		for range w % 4 {
			c.must(b.Add(&wire.Record{Value: bytes.Repeat([]byte{byte(i)}, int(w)*int(w)/5)}))
		}
		first, err := l.Write(b.Batch(), int64(i))
		c.must(err)
		c.bodies[wire.Range{First: first, End: l.Written()}] = b.Batch().Bytes()[wire.HeaderBytes:]
		if w%3 == 0 || !c.options.Relaxed {
			c.must(l.Sync())
		}
		if w%50 == 0 {
			c.must(l.Roll())
		}
		if i < markAfter {
			c.options.Mark = l.Mark()
		}
	}
	c.must(l.Close())
}

func (c *recoveryCase) files() map[string][]byte {
	files := map[string][]byte{}
	names, _ := c.fs.List(recoveryDir) // a log with no writes has no directory
	for _, name := range names {
		path := filepath.Join(recoveryDir, name)
		data, err := vfs.ReadFile(c.fs, path)
		c.must(err)
		files[path] = data
	}
	return files
}

// corrupt makes one edit: what to do, to which file, where, and an argument.
func (c *recoveryCase) corrupt(edit []byte) {
	files := c.files()
	if len(files) == 0 {
		return
	}
	paths := slices.Sorted(maps.Keys(files))
	path, arg := paths[int(edit[1])%len(paths)], int(edit[4])
	data := append(files[path], 0)
	at := int(binary.BigEndian.Uint16(edit[2:])) * (1 + len(data)>>16) % len(data)
	switch edit[0] % 6 {
	case 0:
		data[at] ^= byte(arg)
	case 1:
		clear(data[at:min(at+arg*arg, len(data))])
	case 2:
		data = data[:at+1]
	case 3:
		data = append(data[:at], append(files[paths[arg%len(paths)]], 0)...)
	case 4:
		c.must(c.fs.Remove(path))
		return
	case 5:
		data = slices.Insert(data, at, make([]byte, arg)...)
	}
	c.must(vfs.WriteFile(c.fs, path, data[:len(data)-1]))
}

// intact returns the offsets whose batches are still where and as they were.
func (c *recoveryCase) intact(before map[string][]byte) map[wire.Offset]bool {
	intact, after := map[wire.Offset]bool{}, c.files()
	for path, data := range before {
		if filepath.Ext(path) != ".log" {
			continue
		}
		at := 0
		for b := range wire.Batches(data) {
			same := bytes.HasPrefix(after[path][min(at, len(after[path])):], b.Bytes())
			for o := b.Offsets().First; o < b.Offsets().End; o++ {
				intact[o] = same
			}
			at += len(b.Bytes())
		}
	}
	return intact
}

// read opens the log, and returns the offsets that have their messages, and its end.
func (c *recoveryCase) read(fs vfs.FS) (readable map[wire.Offset]bool, end wire.Offset) {
	l := c.open(fs)
	readable, end = map[wire.Offset]bool{}, l.Committed()
	for o := range end {
		run, err := l.NewReader().Read(o, 1, 0)
		if _, damaged := errors.AsType[*wire.DamageError](err); damaged {
			continue
		}
		c.must(err)
		if !run.Gaps {
			if body, ok := c.bodies[run.Offsets]; !ok || !bytes.Equal(run.Bytes[wire.HeaderBytes:], body) {
				c.Fatalf("offsets %v are not what was written", run.Offsets)
			}
			readable[o] = true
		}
		run.Release()
	}
	if first, err := l.Write(wire.NewBatch(wire.KindGap, 1, nil), 0); err != nil || first != end {
		c.Fatalf("the next write got offset %d, %v; want %d", first, err, end)
	}
	c.must(l.Close())
	return readable, end
}
