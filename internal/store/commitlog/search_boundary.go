package commitlog

import (
	"cmp"
	"fmt"
	"sort"

	"github.com/reel/reel/wire"
)

// Boundary is a place between batches that means the same on every replica. An offset
// alone would not do, since many batches cover none. Nor would a Raft index, which is 0
// in gap batches and in those from before the log was replicated.
//
// A batch is after a Boundary if it begins at or after Offset, and either has an index
// above Index, or has index 0 and covers some offsets.
type Boundary struct {
	Offset wire.Offset `json:"offset"`
	Index  uint64      `json:"index"`
}

// Next returns the boundary after batch, which follows b.
func (b Boundary) Next(batch wire.Batch) Boundary {
	return Boundary{batch.Offsets().End, max(b.Index, batch.Stamp().Index)}
}

// precedes reports whether a batch with these offsets and this index is after b.
func (b Boundary) precedes(offsets wire.Range, index uint64) bool {
	return offsets.First >= b.Offset && (index > b.Index || (index == 0 && offsets.Len() > 0))
}

// reaches reports whether nothing after b can lie before a batch that begins at first and
// has this index.
func (b Boundary) reaches(first wire.Offset, index uint64) bool {
	if first != b.Offset {
		return first < b.Offset
	}
	return index == b.Index || (index > 0 && index-1 <= b.Index)
}

// BatchesAfter calls f with each synced batch after b, in order, until f returns false.
// It does not matter whether they are exposed or hidden. The bytes are checked, and valid
// only during the call.
//
// Damage that may hold a batch after b gives a [*wire.DamageError] once it is reached. An
// offset before the first file, or a segment that is dropped meanwhile, gives
// [wire.ErrOutOfRange]. Dropped entries that covered no offsets are not noticed, so a
// caller that needs them checks the first index.
func (l *Log) BatchesAfter(b Boundary, f func(wire.Batch) (more bool)) error {
	if l.closed.Load() {
		return l.errClosed()
	}
	bs := boundarySearch{locator: &l.locator, log: l.segments.synced(), after: b, yield: f}
	if base := bs.log.list[0].base; b.Offset < base {
		return fmt.Errorf("offset %d is %w: log %q has files from %d on", b.Offset, wire.ErrOutOfRange, l.dir, base)
	}
	return bs.run()
}

// boundarySearch is one call of [Log.BatchesAfter].
type boundarySearch struct {
	*locator
	log   syncedLog
	after Boundary
	yield func(wire.Batch) bool

	stopped bool // yield has returned false
	// suspect is damage that ends at the boundary's offset. It may hide entries after the
	// boundary that cover no offsets, which only the next header can rule out.
	suspect *wire.DamageError
}

func (bs *boundarySearch) run() error {
	list := bs.log.list
	n := sort.Search(len(list), func(i int) bool { return bs.tooLate(list[i], list[i].first()) })
	list = list[max(n-1, 0):]
	for i, s := range list {
		at := s.first()
		var err error
		if i == 0 {
			at, err = bs.locate(s, func(e indexEntry) bool { return bs.tooLate(s, e.boundary) })
		}
		if err == nil {
			err = bs.walkFrom(s, at)
		}
		if (err != nil || bs.suspect != nil) && bs.closed.Load() {
			return bs.errClosed()
		}
		if (err != nil || bs.suspect != nil) && s.dropped.Load() {
			return fmt.Errorf("offset %d is %w: log %q has dropped it", at.offset, wire.ErrOutOfRange, bs.dir)
		}
		if err != nil || bs.stopped {
			return err
		}
	}
	if bs.suspect != nil {
		return bs.suspect
	}
	return nil
}

// tooLate reports whether a walk that began at a place in s might miss a batch. A header
// that cannot be read makes the walk begin earlier, and meet the trouble if it matters.
func (bs *boundarySearch) tooLate(s *segment, at boundary) bool {
	if at.offset != bs.after.Offset {
		return at.offset > bs.after.Offset
	}
	index, err := raftSearch{bs.locator}.indexAt(s, at.pos)
	return err != nil || index == 0 || index == noIndex || at.pos >= bs.log.end(s).pos || !bs.after.reaches(at.offset, index)
}

// walkFrom visits the extents of s from at on.
func (bs *boundarySearch) walkFrom(s *segment, at boundary) error {
	end := bs.log.end(s)
	return bs.inspect(s, func(w *walker) error {
		w.at, w.data, w.endAtLeast = at, w.data[:min(len(w.data), end.pos)], end.offset
		for !bs.stopped {
			p, ok, err := w.nextBefore(end)
			if !ok {
				return err
			}
			if err := bs.visit(w, &p); err != nil {
				return err
			}
		}
		return nil
	})
}

// visit yields p if it is a batch after the boundary, and returns it if it is damage there.
func (bs *boundarySearch) visit(w *walker, p *extent) error {
	if !p.hasHeader {
		switch {
		case p.to.offset > bs.after.Offset:
			return cmp.Or(bs.suspect, new(w.damage(p)))
		case p.to.offset == bs.after.Offset && bs.suspect == nil:
			bs.suspect = new(w.damage(p))
		}
		return nil
	}
	if bs.suspect != nil && !bs.after.reaches(p.from.offset, p.stamp.Index) {
		return bs.suspect
	}
	bs.suspect = nil
	if !bs.after.precedes(p.offsets(), p.stamp.Index) {
		return nil
	}
	b, err := w.check(p)
	if err != nil {
		return err
	} else if p.corruption != nil {
		return new(w.damage(p))
	}
	bs.stopped = !bs.yield(b)
	return nil
}
