package commitlog

import (
	"errors"
	"math"
	"sort"

	"github.com/reel/reel/wire"
)

// hotBytes is how far behind a busy writer the log is taken to be in memory.
const hotBytes = 1 << 20

// walk points w at what is committed of s. The caller releases its view.
func (l *Log) walk(w *walker, s *segment) error {
	least := l.Committed()
	committed := l.committed.position.Load() - s.position
	sealed, size := s.sealed(), int(s.size.Load())
	want := size
	if !sealed {
		size = int(min(int64(size), committed))
		want = mappingSize(size, int(l.segmentBytes.Load()))
	}
	if err := w.begin(l.pool, s, size, want, least); err != nil {
		return err
	}
	w.hot = int(min(max(l.hotFrom.Load()-s.position, committed-hotBytes, 0), maxFileBytes))
	return nil
}

// inspect runs f on a walker over s, under guard.
func (l *Log) inspect(s *segment, f func(*walker) error) error {
	var w walker
	if err := l.walk(&w, s); err != nil {
		return err
	}
	defer w.view.release()
	return w.guard(func() error { return f(&w) })
}

// activeIndex returns s's index if s is active. Otherwise s is sealed, and a
// walker made after the call sees all of it.
func (l *Log) activeIndex(s *segment) (x index, active bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.tail.segment != s {
		return nil, false
	}
	return l.tail.index, true
}

// locate returns the last indexed spot of s that comes before a target. After
// must be false for entries up to the target, and true for the rest.
func (l *Log) locate(s *segment, after func(entry) bool) (at spot, err error) {
	x, active := l.activeIndex(s)
	var w walker // inspect would put it on the heap
	if err := l.walk(&w, s); err != nil {
		return at, err
	}
	defer w.view.release()
	err = w.guard(func() (err error) {
		if !active {
			if x, err = l.sealedIndex(&w); err != nil {
				return err
			}
		}
		_, err = w.jump(x[:sort.Search(len(x), func(i int) bool { return after(x[i]) })])
		return err
	})
	return w.at, err
}

// Find returns the first offset that was appended at or after t, or else
// Committed. If damage hides the answer, it returns the start of the damage.
func (l *Log) Find(t int64) (wire.Offset, error) {
	if l.closed.Load() {
		return 0, l.errClosed()
	}
	end := l.Committed()
	segments := l.list()
	var searchErr error
	n := sort.Search(len(segments), func(i int) bool {
		first, err := l.firstTime(segments[i:])
		searchErr = errors.Join(searchErr, err)
		return first >= t
	})
	if searchErr != nil || n == 0 {
		return l.Start(), searchErr
	}

	// The answer is the end of the last batch that is older than t.
	s := segments[n-1]
	at, err := l.locate(s, func(e entry) bool { return e.time >= t })
	if err != nil {
		return 0, err
	}
	found := at.offset
	err = l.inspect(s, func(w *walker) error {
		for w.at = at; w.more(); {
			p, err := w.next()
			if err != nil || (p.fault == nil && p.stamp.Time >= t) {
				return err
			}
			if p.fault == nil {
				found = p.to.offset
			}
		}
		return nil
	})
	return max(min(found, end), l.Start()), err
}

// timeRange holds the append times of a segment's first and last batches.
type timeRange struct{ first, last int64 }

// firstTime returns the append time of the first committed batch in segments
// whose header is sound, or math.MaxInt64 if there is none.
func (l *Log) firstTime(segments []*segment) (int64, error) {
	for _, s := range segments {
		if times := s.times.Load(); times != nil {
			return times.first, nil
		}
		var p piece
		found := false
		err := l.inspect(s, func(w *walker) (err error) {
			for err == nil && !found && w.more() {
				p, err = w.next()
				found = p.fault == nil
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
// sound, or math.MinInt64, and whether damage follows that batch.
func (l *Log) lastTime(s *segment) (last int64, hidden bool, err error) {
	at, err := l.locate(s, func(entry) bool { return false })
	if err != nil {
		return 0, false, err
	}
	last, hidden = math.MinInt64, true
	err = l.inspect(s, func(w *walker) error {
		for w.at = at; w.more(); {
			p, err := w.next()
			if err != nil {
				return err
			}
			if hidden = p.fault != nil; !hidden {
				last = p.stamp.Time
			}
		}
		return nil
	})
	return last, hidden, err
}

// timesOf returns the times of segments[0], which has a batch. A time that
// damage hides is taken from what follows, so that nothing looks older than it is.
func (l *Log) timesOf(segments []*segment) (timeRange, error) {
	s := segments[0]
	if times := s.times.Load(); times != nil {
		return *times, nil
	}
	latest := l.Mark().Time
	first, err := l.firstTime(segments)
	if err != nil || !s.sealed() {
		return timeRange{min(first, latest), latest}, err
	}
	last, hidden, err := l.lastTime(s)
	if err == nil && hidden {
		last, err = l.firstTime(segments[1:])
	}
	times := timeRange{min(first, latest), min(last, latest)}
	if err == nil && !hidden {
		s.times.Store(&times)
	}
	return times, err
}
