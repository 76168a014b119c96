package commitlog

import (
	"github.com/reel/reel/wire"
)

// Readers by offset miss nothing when they pass over a batch that covers no offsets, but
// a replica does. So the calls that compare or mend replicas walk a log by its bytes:
// all that is synced, whether it is exposed or not.

// syncedLog is a snapshot of how far a log is synced. Segments may be dropped from under
// it.
type syncedLog struct {
	list        []*segment
	activeEnd   boundary // in the last of list
	activeIndex index
}

// synced takes mu, and returns a snapshot.
func (sl *segmentList) synced() syncedLog {
	sl.mu.Lock()
	defer sl.mu.Unlock()
	return syncedLog{sl.all(), sl.active.synced, sl.active.index}
}

// isActive reports whether s was the active segment when the snapshot was taken.
func (v *syncedLog) isActive(s *segment) bool { return s == v.list[len(v.list)-1] }

// end returns the end of what is synced of s.
func (v *syncedLog) end(s *segment) boundary {
	if v.isActive(s) {
		return v.activeEnd
	}
	return boundary{int(s.size.Load()), s.end()}
}

// nextBefore is next for a segment that is known to reach end, and reports whether there
// was an extent left. Bytes that the file lacks are damage even if they held no offsets,
// unless Repair has made the file shorter than the names say.
func (w *walker) nextBefore(end boundary) (p extent, ok bool, err error) {
	if w.more() {
		p, err = w.next()
		return p, err == nil, err
	}
	if w.at.pos >= end.pos {
		return p, false, nil
	}
	repaired, err := w.hasGap()
	if err != nil || repaired {
		return p, false, err
	}
	p = extent{from: w.at, to: end, corruption: w.endOfFile()}
	w.at = end
	w.met(&p)
	return p, true, nil
}

// hasGap reports whether the segment has a gap batch of Repair's. It walks a copy of w.
func (w walker) hasGap() (bool, error) {
	w.at, w.watcher = w.segment.first(), nil
	for w.more() {
		p, err := w.next()
		if err != nil {
			return false, err
		}
		if p.corruption == nil && p.stamp.Index == 0 {
			if h, _, err := w.header(p.from.pos); err == nil && h.Kind() == wire.KindGap {
				return true, nil
			}
		}
	}
	return false, nil
}
