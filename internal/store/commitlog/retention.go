package commitlog

import (
	"cmp"
	"fmt"
	"iter"
	"slices"

	"github.com/reel/reel/wire"
)

// Segment describes a segment that has at least one batch.
type Segment struct {
	Offsets wire.Range
	Bytes   int64
	// FirstTime and LastTime are append times. One that damage hides is given as
	// the next that is known.
	FirstTime, LastTime int64
	// Sealed says that it gets no more batches, and can be trimmed.
	Sealed bool
}

// Segments yields the segments, oldest first. It looks at each only when its
// turn comes, and holds no lock during yield. An error is the last thing yielded.
func (l *Log) Segments() iter.Seq2[Segment, error] {
	return func(yield func(Segment, error) bool) {
		if l.closed.Load() {
			yield(Segment{}, l.errClosed())
			return
		}
		for segments := l.list(); len(segments) > 0; segments = segments[1:] {
			info := l.describe(segments[0])
			if info.Bytes == 0 && info.Offsets.Len() == 0 {
				continue
			}
			times, err := l.timesOf(segments)
			if segments[0].base < l.list()[0].base {
				continue // trimmed meanwhile
			}
			info.FirstTime, info.LastTime = times.first, times.last
			if !yield(info, err) || err != nil {
				return
			}
		}
	}
}

func (l *Log) describe(s *segment) Segment {
	l.mu.Lock()
	defer l.mu.Unlock()
	end := l.tail.end
	if s.sealed() {
		end = spot{int(s.size.Load()), s.end()}
	}
	first := min(max(s.base, l.Start()), end.offset)
	return Segment{Offsets: wire.Range{First: first, End: end.offset}, Bytes: int64(end.pos), Sealed: s.sealed()}
}

// Trim raises Start, and removes the sealed segments that end by it. The caller
// must have made the new start durable in its Mark: Open takes offsets that are
// missing after Mark.Start for damage, and finishes a trim that was cut short.
// Runs that are pinned stay valid.
func (l *Log) Trim(start wire.Offset) error {
	trimmed, err := l.advance(start)
	for _, s := range trimmed {
		l.pool.retire(s)
		err = cmp.Or(err, l.pool.remove(s.path(indexSuffix), s.path(logSuffix)))
	}
	if err != nil {
		return fmt.Errorf("trim log %q: %w", l.dir, err)
	}
	return nil
}

// advance raises the start, and returns the segments that it leaves behind.
func (l *Log) advance(start wire.Offset) ([]*segment, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closing {
		return nil, wire.ErrClosed
	}
	if synced := l.tail.synced.offset; start > synced {
		return nil, fmt.Errorf("offset %d is %w: the log is synced up to %d", start, wire.ErrOutOfRange, synced)
	}
	l.start.Store(uint64(max(start, l.Start())))
	segments := l.list()
	n := slices.IndexFunc(segments, func(s *segment) bool { return s.end() > start })
	kept := segments[n:]
	l.segments.Store(&kept)
	return segments[:n], nil
}
