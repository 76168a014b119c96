package commitlog

import (
	"errors"
	"math"
	"sort"

	"github.com/reel/reel/wire"
)

// Append times never go back within a log, so a search by time is a binary search over
// the segments' first batches, then over one segment's index, and then a short walk.

// timeSearch answers questions about append times. It has no state of its own, and its
// callers do not hold mu.
type timeSearch struct{ *locator }

// timeRange holds the append times of a segment's first and last batches.
type timeRange struct{ first, last int64 }

// find implements [Log.Find].
func (ts timeSearch) find(t int64) (wire.Offset, error) {
	if ts.closed.Load() {
		return 0, ts.errClosed()
	}
	end := ts.segments.committed.load()
	segments := ts.segments.all()
	var searchErr error
	n := sort.Search(len(segments), func(i int) bool {
		first, err := ts.firstTime(segments[i:])
		searchErr = errors.Join(searchErr, err)
		return first >= t
	})
	if searchErr != nil || n == 0 {
		return ts.segments.start(), searchErr
	}

	// The answer is the end of the last batch that is older than t.
	s := segments[n-1]
	at, err := ts.locate(s, func(e indexEntry) bool { return e.time >= t })
	if err != nil {
		return 0, err
	}
	found := at.offset
	err = ts.inspect(s, func(w *walker) error {
		for w.at = at; w.more(); {
			p, err := w.next()
			if err != nil || (p.corruption == nil && p.stamp.Time >= t) {
				return err
			}
			if p.corruption == nil {
				found = p.to.offset
			}
		}
		return nil
	})
	return max(min(found, end), ts.segments.start()), err
}

// firstTime returns the append time of the first committed batch in segments
// whose header is valid, or math.MaxInt64 if there is none.
func (ts timeSearch) firstTime(segments []*segment) (int64, error) {
	for _, s := range segments {
		if times := s.times.Load(); times != nil {
			return times.first, nil
		}
		var p extent
		found := false
		err := ts.inspect(s, func(w *walker) (err error) {
			for err == nil && !found && w.more() {
				p, err = w.next()
				found = p.corruption == nil
			}
			return err
		})
		if err != nil || found {
			return p.stamp.Time, err
		}
	}
	return math.MaxInt64, nil
}

// lastTime returns the append time of the last batch of s whose header is
// valid, or math.MinInt64, and whether damage follows that batch.
func (ts timeSearch) lastTime(s *segment) (last int64, hidden bool, err error) {
	last, hidden = math.MinInt64, true
	err = ts.walkEnd(s, func(p extent) {
		hidden = p.corruption != nil
		if !hidden {
			last = p.stamp.Time
		}
	})
	return last, hidden, err
}

// timesOf returns the times of segments[0], which has a batch. A time that
// damage hides is taken from what follows, so that nothing looks older than it is.
func (ts timeSearch) timesOf(segments []*segment) (timeRange, error) {
	s := segments[0]
	if times := s.times.Load(); times != nil {
		return *times, nil
	}
	latest := ts.segments.mark().Time
	first, err := ts.firstTime(segments)
	if err != nil || !s.sealed() {
		return timeRange{min(first, latest), latest}, err
	}
	last, hidden, err := ts.lastTime(s)
	if err == nil && hidden {
		last, err = ts.firstTime(segments[1:])
	}
	times := timeRange{min(first, latest), min(last, latest)}
	if err == nil && !hidden {
		s.times.Store(&times)
	}
	return times, err
}

// describeAll implements [Log.Segments].
func (ts timeSearch) describeAll(yield func(Segment, error) bool) {
	if ts.closed.Load() {
		yield(Segment{}, ts.errClosed())
		return
	}
	for segments := ts.segments.all(); len(segments) > 0; segments = segments[1:] {
		info := ts.segments.describe(segments[0])
		if info.FileBytes == 0 && info.Offsets.Len() == 0 {
			continue
		}
		times, err := ts.timesOf(segments)
		if segments[0].base < ts.segments.all()[0].base {
			continue // trimmed meanwhile
		}
		info.FirstTime, info.LastTime = times.first, times.last
		if !yield(info, err) || err != nil {
			return
		}
	}
}
