package commitlog

import (
	"cmp"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"sort"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

// A replicated log is also a Raft log: each batch is an entry, and has its term
// and index in its header. Indexes never go down, so the index of offsets finds
// entries too. Batches from before the log was replicated have index 0.
//
// Such a log is written with Put and Sync, and trimmed with Hide and Drop. What
// is synced may yet be cut off, so readers by offset see only what Expose allows.

// Put queues a batch as an entry. The batch keeps its offsets and its time. It is
// durable after the next Sync.
func (l *Log) Put(b wire.Batch, term, index uint64) error {
	p, t, stamp := b.Bytes(), &l.tail, b.Stamp()
	l.mu.Lock()
	defer l.mu.Unlock()
	if stamp.First != t.end.offset {
		return fmt.Errorf("%w: entry %d begins at offset %d, and log %q ends at %d", wire.ErrCorrupt, index, stamp.First, l.dir, t.end.offset)
	}
	if !l.ready(len(p)) {
		if err := l.prepare(len(p)); err != nil {
			return err
		}
	}
	stamp.Term, stamp.Index, stamp.Synced = term, index, uint32(t.synced.pos)
	l.enqueue(p, stamp)
	l.extend(len(p), b.Count(), stamp.Time)
	return nil
}

// CheckRoom gives [wire.ErrFull] if n more bytes would eat into the disk's
// reserve. Put itself goes on through half of the reserve, since the entries that
// free space must get past those before them.
func (l *Log) CheckRoom(n int) error {
	_, err := l.pool.grant(filepath.Dir(l.dir), n, n)
	return err
}

// Expose raises Committed to end, which must be synced.
func (l *Log) Expose(end wire.Offset) { l.committed.offset.Store(uint64(end)) }

// Hide raises Start, and removes nothing.
func (l *Log) Hide(start wire.Offset) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.start.Store(uint64(max(start, l.Start())))
}

// Entries calls f with each synced batch whose index is at least from, until f
// returns false. The bytes are checked, and valid only during the call. Damage
// gives a [*wire.DamageError].
func (l *Log) Entries(from uint64, f func(wire.Batch) (more bool)) error {
	return l.entries(from, func(_ *segment, p *piece, b wire.Batch) bool { return p.stamp.Index < from || f(b) })
}

// Last returns the stamp of the last synced batch, or zero if there is none.
func (l *Log) Last() (last wire.Stamp, err error) {
	err = l.entries(math.MaxUint64, func(_ *segment, p *piece, _ wire.Batch) bool {
		last = p.stamp
		return true
	})
	return last, err
}

// entries walks on from a batch shortly before an index. It checks and gives the
// body only from that index on.
func (l *Log) entries(from uint64, f func(*segment, *piece, wire.Batch) bool) error {
	if l.closed.Load() {
		return l.errClosed()
	}
	segments := l.list()
	var failure error
	n := sort.Search(len(segments), func(i int) bool {
		index, err := l.indexAt(segments[i], 0)
		failure = cmp.Or(failure, err)
		return index >= from
	})
	segments = segments[max(n-1, 0):]
	at, err := l.locate(segments[0], func(e entry) bool {
		index, err := l.indexAt(segments[0], e.pos)
		failure = cmp.Or(failure, err)
		return index >= from
	})
	if err = cmp.Or(failure, err); err != nil {
		return err
	}
	more := true
	for i := 0; more && err == nil && i < len(segments); i++ {
		err = l.inspect(segments[i], func(w *walker) error {
			if i == 0 {
				w.at = at
			}
			for more && w.more() {
				p, err := w.next()
				var b wire.Batch
				if err == nil && p.stamp.Index >= from {
					b, err = w.check(&p)
				}
				if err != nil {
					return err
				} else if p.fault != nil {
					return new(w.damage(&p))
				}
				more = f(w.segment, &p, b)
			}
			return nil
		})
	}
	return err
}

// indexAt returns the index of the batch at pos. Where there is no sound one it
// returns the largest, so that a search begins earlier, and walks into the damage.
func (l *Log) indexAt(s *segment, pos int) (index uint64, err error) {
	index = math.MaxUint64
	err = l.inspect(s, func(w *walker) error {
		if pos >= len(w.data) {
			return nil
		} else if err := w.touch(pos, pos+wire.HeaderBytes); err != nil {
			return err
		}
		if h, _, err := w.header(pos); err == nil {
			index = h.Stamp().Index
		}
		return nil
	})
	return index, err
}

// Cut closes the log, and durably removes the entries from an index on. None of
// them may have been exposed. A crash leaves some of them, but never a hole.
func (l *Log) Cut(index uint64) error {
	var in *segment
	var pos int
	err := l.Sync()
	if err == nil {
		err = l.entries(index, func(s *segment, p *piece, _ wire.Batch) bool {
			if p.stamp.Index >= index {
				in, pos = s, p.from.pos
			}
			return in == nil
		})
	}
	if err = cmp.Or(err, l.Close()); err != nil || in == nil {
		return err
	}
	for _, s := range slices.Backward(l.list()) {
		// The index goes first, or it could vouch for what is written in its place.
		if err := cmp.Or(l.pool.remove(s.path(indexSuffix)), l.pool.syncDir(l.dir)); err != nil {
			return err
		}
		if s == in {
			break
		}
		if err := l.pool.remove(s.path(logSuffix)); err != nil {
			return err
		}
	}
	return l.pool.withOpen(in.path(logSuffix), os.O_RDWR, func(f vfs.File) error {
		return cmp.Or(f.Truncate(int64(pos)), f.Sync())
	})
}

// Spent finds the oldest sealed segments that end by start and have no entry past
// an index. It returns how many they are, the offset at which they end, and the
// stamp of their last batch.
func (l *Log) Spent(start wire.Offset, through uint64) (n int, end wire.Offset, last wire.Stamp, err error) {
	for _, s := range l.list() {
		if s.end() > start {
			break
		}
		at, err := l.locate(s, func(entry) bool { return false })
		stamp := last
		if err == nil {
			err = l.inspect(s, func(w *walker) error {
				for w.at = at; w.more(); {
					p, err := w.next()
					if err != nil {
						return err
					} else if p.fault == nil {
						stamp = p.stamp
					}
				}
				return nil
			})
		}
		if err != nil || stamp.Index > through {
			return n, end, last, err
		}
		n, end, last = n+1, s.end(), stamp
	}
	return n, end, last, nil
}

// Drop removes the n segments that Spent counted. The caller must have made their
// end durable as its Mark's Start.
func (l *Log) Drop(n int) (err error) {
	l.mu.Lock()
	segments := l.list()
	l.segments.Store(new(segments[n:]))
	l.mu.Unlock()
	for _, s := range segments[:n] {
		l.pool.retire(s)
		err = cmp.Or(err, l.pool.remove(s.path(indexSuffix), s.path(logSuffix)))
	}
	return err
}
