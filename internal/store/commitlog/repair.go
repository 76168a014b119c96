package commitlog

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

// Offsets are saved in cursors and known to clients, so a repair must not renumber
// anything. It writes a new file in which gap batches stand for the lost offsets, keeps
// the damaged file aside, and only then renames the new one into place.

// maxGap is the most offsets that one gap batch covers.
const maxGap = math.MaxInt32

// gapBytes returns the size of the gap batches that would cover the offsets from first
// to end. A segment that follows lost offsets is given a position at least this far on,
// so that Repair has room for them.
func gapBytes(first, end wire.Offset) int {
	return int(min(uint64(end-first+maxGap-1)/maxGap*wire.HeaderBytes, maxFileBytes))
}

// Repair rewrites the damaged segments of a log that is not open, so that gap
// batches cover the lost offsets and every other offset stays. It returns what
// [Verify] would have.
//
// Each damaged file is first kept whole in asideDir, under a name that is not
// in use there. If it has to be copied, unreadable sectors become zeros. After a crash
// or an error a segment is either as it was or repaired, and Repair can be run again.
func Repair(fs vfs.FS, dir, asideDir string, m Mark) (Report, error) {
	p := NewPool(fs, PoolOptions{ReserveBytes: -1})
	a, err := p.verify(dir, m)
	if err == nil && len(a.damaged) > 0 {
		err = cmp.Or(vfs.MkdirAll(fs, dir), vfs.MkdirAll(fs, asideDir))
	}
	for _, s := range a.damaged {
		if err == nil {
			err = p.repair(s, asideDir)
		}
	}
	if err == nil && len(a.damaged) == 0 && a.Offsets.Len() > 0 {
		err = p.syncDir(dir) // an earlier repair may have been killed just before this step
	}
	if err != nil {
		return a.Report, fmt.Errorf("repair log %q: %w", dir, err)
	}
	return a.Report, nil
}

// repair replaces one damaged segment with its rewritten form.
func (p *Pool) repair(s damagedSegment, asideDir string) error {
	temp := s.path(vfs.TempSuffix)
	err := p.rewrite(s, temp)
	if err == nil {
		err = p.setAside(s.path(logSuffix), asideDir)
	}
	// The index must be gone for good before the batches move.
	if err == nil {
		err = p.remove(s.path(indexSuffix))
	}
	if err == nil {
		err = p.syncDir(s.dir)
	}
	if err == nil {
		err = p.fs.Rename(temp, s.path(logSuffix))
	}
	if err != nil {
		_ = p.remove(temp) // only to give its space back
		return err
	}
	return p.syncDir(s.dir)
}

// rewrite writes s's valid batches, and gaps for the rest, to a new file.
func (p *Pool) rewrite(s damagedSegment, path string) error {
	w, err := p.walkFile(s.segment, s.end.offset)
	if err != nil {
		return err
	}
	defer w.close()
	w.salvage = true
	return p.withOpen(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, func(f vfs.File) error {
		out := rewriter{
			Writer:  bufio.NewWriterSize(io.NewOffsetWriter(f, 0), copyBufferBytes),
			segment: s.segment, at: s.first(), time: s.timeBefore,
		}
		if err := w.guard(func() error { return out.copyFrom(w, s.end) }); err != nil {
			return err
		}
		if int64(out.at.pos) > s.size.Load() {
			return fmt.Errorf("%w: the name of %q does not fit with that of the next segment", wire.ErrCorrupt, s.path(logSuffix))
		}
		if err := out.Flush(); err != nil {
			return err
		}
		return f.Sync()
	})
}

// rewriter lays batches end to end in a new file. Its Writer keeps the first error for Flush.
type rewriter struct {
	*bufio.Writer
	segment *segment
	at      boundary
	time    int64
	batch   []byte
}

// copyFrom copies the walker's valid batches up to end, with gaps for the offsets
// between them.
func (r *rewriter) copyFrom(w *walker, end boundary) error {
	for w.more() && w.at != end {
		p, err := w.nextChecked()
		if err != nil {
			return err
		}
		if p.corruption == nil {
			r.skipTo(p.from.offset)
			r.put(w.bytes(&p), p.stamp, p.to.offset)
		}
	}
	r.skipTo(end.offset)
	return nil
}

// skipTo writes gap batches up to the offset o. It stops early if the file outgrows the
// segment's size, which rewrite then reports.
func (r *rewriter) skipTo(o wire.Offset) {
	for r.at.offset < o && int64(r.at.pos) <= r.segment.size.Load() {
		n := min(o-r.at.offset, maxGap)
		r.put(wire.NewBatch(wire.KindGap, int(n), nil).Bytes(), wire.Stamp{First: r.at.offset, Time: r.time}, r.at.offset+n)
	}
}

// put writes a batch that ends at the offset end, with a seal for its new position.
func (r *rewriter) put(batch []byte, stamp wire.Stamp, end wire.Offset) {
	r.batch = append(r.batch[:0], batch...)
	stamp.Synced = uint32(r.at.pos) // true by the time that the file has its name
	stamp.Put(r.batch, r.segment.place(r.at.pos))
	_, _ = r.Write(r.batch)
	r.at, r.time = boundary{r.at.pos + len(batch), end}, stamp.Time
}

// readSalvaging is readFull, but gives zeros for the sectors that the disk cannot read.
func readSalvaging(f vfs.File, p []byte, pos int64) error {
	const sectorBytes = 512
	if err := readFull(f, p, pos); !isUnreadable(err) {
		return err
	}
	for sector := range slices.Chunk(p, sectorBytes) {
		if err := readFull(f, sector, pos); isUnreadable(err) {
			clear(sector)
		} else if err != nil {
			return err
		}
		pos += sectorBytes
	}
	return nil
}

// setAside keeps a file, if it exists, durably in dir.
func (p *Pool) setAside(path, dir string) error {
	info, err := p.fs.Stat(path)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	base := filepath.Join(dir, filepath.Base(path))
	for n, name := 1, base; ; n, name = n+1, fmt.Sprintf("%s.%d", base, n) {
		err := p.fs.Link(path, name)
		if err != nil && !errors.Is(err, os.ErrExist) {
			err = p.copyFile(path, name, info.Size(), readSalvaging) // another volume, or one with no links
		}
		if err == nil {
			return p.syncDir(dir)
		}
		if !errors.Is(err, os.ErrExist) {
			return err
		}
	}
}
