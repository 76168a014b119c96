package commitlog

import (
	"errors"
	"math"
)

// Bytes that fail their checksums can mean two things. A torn tail is a write that a
// crash interrupted: it was never confirmed, and is cut off. Damage is a change to
// bytes that were once synced: it must be reported, and its offsets never reused. They
// look alike, so the difference lies in evidence that the bytes were synced. Open and
// Verify both decide by the scan in this file.

// scanResult is what a walk to the end of a segment finds.
type scanResult struct {
	end     boundary  // of what is to be kept; a torn tail may follow
	damage  []extent  // before end
	durable int       // everything before this is known to have been synced
	times   timeRange // of the batches before end; first is after last if there are none
	index   index
}

// scanToEnd walks on to the end of the segment, and sorts its bad extents into damage
// and a torn tail. A bad extent is damage if the segment is sealed, if it begins below
// w.endAtLeast, if a later header says that it was synced, or if it or a later extent is
// unreadable. The first with no such evidence is where the tail tore, and all that follows
// it is unconfirmed too.
//
// The bytes before durable are known to be synced, and x is the index up to w.at.
func (w *walker) scanToEnd(x index, durable int) (scanResult, error) {
	s := scanResult{durable: durable, times: timeRange{math.MaxInt64, math.MinInt64}, index: x}
	var timesBefore []timeRange // for each bad extent
	for w.more() {
		p, err := w.nextChecked()
		if err != nil {
			return s, err
		}
		s.durable = max(s.durable, int(min(p.stamp.Synced, uint32(p.from.pos))))
		if errors.Is(p.corruption, errUnreadable) {
			s.durable = max(s.durable, p.from.pos+1) // no crash leaves that behind
		}
		if p.corruption != nil {
			s.damage, timesBefore = append(s.damage, p), append(timesBefore, s.times)
			continue
		}
		if p.from.offset < w.endAtLeast {
			s.durable = p.to.pos
		}
		s.times = timeRange{min(s.times.first, p.stamp.Time), p.stamp.Time}
		s.index.maybeAdd(p.from, p.stamp.Time)
	}
	s.end = w.at
	if w.segment.sealed() {
		return s, nil
	}
	for i, p := range s.damage {
		if p.from.pos >= s.durable && p.from.offset >= w.endAtLeast {
			s.end, s.times, s.damage, s.index = p.from, timesBefore[i], s.damage[:i], s.index.before(p.from.pos)
			break
		}
	}
	return s, nil
}

// endsInDamage reports whether no valid batch follows the last damage.
func (s *scanResult) endsInDamage() bool {
	return len(s.damage) > 0 && s.damage[len(s.damage)-1].to == s.end
}
