package commitlog

import (
	"bytes"
	"fmt"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

// Report is what a check of a whole log has found.
type Report struct {
	// Offsets is what the log covers, damage included.
	Offsets wire.Range
	// Bytes is the size of the valid batches.
	Bytes int64
	// Damage is in order. An entry has no offsets if its batches covered none.
	Damage []wire.DamageError
	// TornBytes is the size of an unconfirmed tail, which the next Open cuts off.
	TornBytes int64
}

// Verify checks both checksums and the place of every batch in a log that is
// not open, and changes nothing. Segment files that are missing, short or
// misplaced are damage, and so is a sector that the disk cannot read. An error
// means that the check could not be finished.
func Verify(fs vfs.FS, dir string, m Mark) (Report, error) {
	a, err := NewPool(fs, PoolOptions{}).verify(dir, m)
	if err != nil {
		return a.Report, fmt.Errorf("verify log %q: %w", dir, err)
	}
	return a.Report, nil
}

// verification is a Report, and what a repair needs beside it.
type verification struct {
	Report
	damaged   []damagedSegment
	time      int64 // of the last valid batch so far, or else the mark's
	seenValid bool  // there has been a valid batch
}

// damagedSegment is a segment that Repair has to rewrite, up to end.
type damagedSegment struct {
	*segment
	end        boundary
	timeBefore int64 // an append time for a gap at its start, which keeps the log's times in order
}

// verify scans every segment of a log that is not open.
func (p *Pool) verify(dir string, m Mark) (verification, error) {
	m.Synced = max(m.Synced, m.Start)
	a := verification{Report: Report{Offsets: wire.Range{First: m.Start, End: m.Start}}, time: m.Time}
	found, err := p.listSegments(dir, m.Start)
	if err != nil {
		return a, err
	}
	if len(found.segments) == 0 {
		found.segments = []*segment{freshSegment(dir, m.Start, 0)}
	}
	for _, s := range found.segments {
		w, err := p.walkFile(s, m.Synced)
		if err != nil {
			return a, err
		}
		w.salvage = true
		err = w.guard(func() error { return a.add(w) })
		w.close()
		if err != nil {
			return a, err
		}
	}
	return a, nil
}

// add checks the walker's segment.
func (a *verification) add(w *walker) error {
	s := w.segment
	durable := 0
	if !s.sealed() {
		// Open begins at the last good index entry, and takes what comes before it for
		// synced. Verify must agree with Open, though it reads the whole segment.
		x, _ := w.pool.loadIndex(s)
		if _, err := w.seekIndexed(x); err != nil {
			return err
		}
		durable, w.at = w.at.pos, s.first()
	}
	found, err := w.scanToEnd(nil, durable)
	if err != nil || (s.base < a.Offsets.First && found.end.offset <= a.Offsets.First) {
		return err // a segment wholly below the start was left by an interrupted trim
	}

	a.Offsets.End = found.end.offset
	a.Bytes += int64(found.end.pos)
	for i, p := range found.damage {
		a.Bytes -= int64(p.to.pos - p.from.pos)
		if i > 0 && found.damage[i-1].to == p.from {
			a.Damage[len(a.Damage)-1].Offsets.End = p.to.offset
		} else {
			a.Damage = append(a.Damage, w.damage(&p))
		}
	}
	if found.end.pos < len(w.data) {
		a.TornBytes = int64(len(bytes.TrimRight(w.data[found.end.pos:], "\x00")))
	}

	if len(found.damage) > 0 {
		a.damaged = append(a.damaged, damagedSegment{s, found.end, a.time})
	}
	if found.times.first <= found.times.last {
		if !a.seenValid {
			for i := range a.damaged {
				a.damaged[i].timeBefore = found.times.first
			}
		}
		a.time, a.seenValid = found.times.last, true
	}
	return nil
}
