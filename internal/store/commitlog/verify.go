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
	// Bytes is the size of the sound batches.
	Bytes int64
	// Damage is in order. An entry has no offsets if its batches covered none.
	Damage []wire.DamageError
	// TornBytes is the size of an unconfirmed tail, which the next Open cuts off.
	TornBytes int64
}

// Verify checks both checksums and the place of every batch in a log that is
// not open, and changes nothing. Segment files that are missing, short or
// misplaced are damage. An error means that the check could not be finished.
func Verify(fs vfs.FS, dir string, m Mark) (Report, error) {
	a, err := NewPool(fs, PoolOptions{}).audit(dir, m)
	if err != nil {
		return a.Report, fmt.Errorf("verify log %q: %w", dir, err)
	}
	return a.Report, nil
}

// audit is a Report, and what a repair needs beside it.
type audit struct {
	Report
	damaged []damagedSegment
	time    int64 // of the last sound batch so far, or else the mark's
	sound   bool  // there has been a sound batch
}

type damagedSegment struct {
	*segment
	end        spot
	timeBefore int64 // no batch before it is later, and none in it is earlier
}

func (p *Pool) audit(dir string, m Mark) (audit, error) {
	m.Synced = max(m.Synced, m.Start)
	a := audit{Report: Report{Offsets: wire.Range{First: m.Start, End: m.Start}}, time: m.Time}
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
		err = w.guard(func() error { return a.add(w) })
		if w.close(); err != nil {
			return a, err
		}
	}
	return a, nil
}

// add checks the walker's segment.
func (a *audit) add(w *walker) error {
	s := w.segment
	durable := 0
	if !s.sealed() {
		// Open would begin here, and so take what comes before it for synced.
		x, _ := w.pool.loadIndex(s)
		if _, err := w.jump(x); err != nil {
			return err
		}
		durable, w.at = w.at.pos, s.first()
	}
	found, err := w.survey(nil, durable)
	if err != nil || (s.base < a.Offsets.First && found.end.offset <= a.Offsets.First) {
		return err // the second is what an interrupted trim has left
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
		if !a.sound {
			for i := range a.damaged {
				a.damaged[i].timeBefore = found.times.first
			}
		}
		a.time, a.sound = found.times.last, true
	}
	return nil
}
