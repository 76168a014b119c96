package commitlog

import (
	"cmp"
	"math"
	"sort"

	"github.com/reel/reel/wire"
)

// Raft asks for entries by their Raft index, which a segment's index does not record.
// But Raft indexes never go down along the log, so a binary search can go over the same
// index entries, and read the Raft index from the header that each one points to.

// noIndex stands for the index of a batch that is missing or cannot be read.
const noIndex = math.MaxUint64

// raftSearch finds the batches of a replicated log by their Raft index. It has no state
// of its own, and its callers do not hold mu.
type raftSearch struct{ *locator }

// entries calls f with each synced batch, beginning shortly before the Raft index from,
// until f returns false. For batches before from, f gets only the extent and a zero
// Batch, since their bodies are not checked.
func (rs raftSearch) entries(from uint64, f func(*segment, *extent, wire.Batch) bool) error {
	if rs.closed.Load() {
		return rs.errClosed()
	}
	segments := rs.segments.all()
	var failure error
	n := sort.Search(len(segments), func(i int) bool {
		index, err := rs.indexAt(segments[i], 0)
		failure = cmp.Or(failure, err)
		return index >= from
	})
	segments = segments[max(n-1, 0):]
	at, err := rs.locate(segments[0], func(e indexEntry) bool {
		index, err := rs.indexAt(segments[0], e.pos)
		failure = cmp.Or(failure, err)
		return index >= from
	})
	err = cmp.Or(failure, err)
	if err != nil {
		return err
	}
	more := true
	for i := 0; more && err == nil && i < len(segments); i++ {
		var end boundary // stays zero for the active segment, which ends where its batches do
		if s := segments[i]; s.sealed() {
			end = boundary{int(s.size.Load()), s.end()}
		}
		err = rs.inspect(segments[i], func(w *walker) error {
			if i == 0 {
				w.at = at
			}
			for more {
				p, ok, err := w.nextBefore(end)
				if !ok {
					return err
				}
				var b wire.Batch
				if p.stamp.Index >= from {
					b, err = w.check(&p)
				}
				if err != nil {
					return err
				} else if p.corruption != nil {
					return new(w.damage(&p))
				}
				more = f(w.segment, &p, b)
			}
			return nil
		})
	}
	return err
}

// indexAt returns the Raft index of the batch at pos. If there is no valid header there
// it returns the largest index, so that a search begins earlier, walks into the damage
// and reports it.
func (rs raftSearch) indexAt(s *segment, pos int) (index uint64, err error) {
	index = noIndex
	err = rs.inspect(s, func(w *walker) error {
		if pos >= len(w.data) {
			return nil
		} else if err := w.prefault(pos, pos+wire.HeaderBytes); err != nil {
			return err
		}
		if h, _, err := w.header(pos); err == nil {
			index = h.Stamp().Index
		}
		return nil
	})
	return index, err
}

// removable implements [Log.Spent].
func (rs raftSearch) removable(start wire.Offset, through uint64) (n int, end wire.Offset, last wire.Stamp, err error) {
	for _, s := range rs.segments.all() {
		if s.end() > start {
			break
		}
		stamp := last
		err := rs.walkEnd(s, func(p extent) {
			if p.corruption == nil {
				stamp = p.stamp
			}
		})
		if err != nil || stamp.Index > through {
			return n, end, last, err
		}
		n, end, last = n+1, s.end(), stamp
	}
	return n, end, last, nil
}
