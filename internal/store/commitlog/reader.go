package commitlog

import (
	"errors"
	"fmt"
	"math"

	"github.com/reel/reel/wire"
)

// Run is committed batches that lie end to end in one mapping. Bytes is
// read-only, and valid while the run is pinned. Touching it can fault if the
// file is truncated or the disk fails, so do that under [vfs.Guard].
type Run struct {
	Bytes   []byte
	Offsets wire.Range
	// Flags has every flag that one of the batches has.
	Flags wire.Flags
	// Gaps says that some of Offsets belong to a batch that is not data.
	Gaps bool

	view *view
}

// Release gives up one pin. It does nothing to the zero Run.
func (r Run) Release() {
	if r.view != nil {
		r.view.release()
	}
}

// Retain pins the run again, even after Release, unless its mapping is gone.
// It takes no lock.
func (r Run) Retain() bool { return r.view != nil && r.view.pin() }

// SameMapping reports whether two runs come and go together.
func (r Run) SameMapping(other Run) bool { return r.view == other.view }

func (r *Run) add(b wire.Batch) {
	r.Flags |= b.Flags()
	r.Gaps = r.Gaps || (b.Kind() != wire.KindData && b.Count() > 0)
}

// Reader reads a log. It remembers where it has been, so that reading on from
// there, or from a little before, needs no search. It holds nothing between
// calls and needs no Close. One goroutine may use it at a time.
type Reader struct {
	log     *Log
	segment *segment

	last   span    // the last batch of the latest run
	runs   [8]span // the latest runs, in a ring
	oldest uint    // in runs

	walker walker // kept for what it knows to be in memory
}

// span is a stretch of batches that a Reader has been through.
type span struct{ from, to spot }

// NewReader returns a Reader.
func (l *Log) NewReader() *Reader { return &Reader{log: l} }

// Read returns the batch that holds from, and those after it while the run ends
// before from+count and they fit in maxBytes. Both checksums of each have been
// verified. The run is pinned, and its pages are in memory.
//
// An offset outside [Start, Committed) gives [wire.ErrOutOfRange]. Damage ends a
// run, and reading it gives a [*wire.DamageError] whose Offsets.End is the next
// offset that can be read.
func (r *Reader) Read(from wire.Offset, count, maxBytes int) (run Run, err error) {
	if err := r.read(&run, from, count, maxBytes); err != nil {
		return Run{}, r.explain(from, err)
	}
	return run, nil
}

func (l *Log) checkReadable(from wire.Offset) error {
	if l.closed.Load() {
		return l.errClosed()
	}
	if held := (wire.Range{First: l.Start(), End: l.Committed()}); !held.Contains(from) {
		return fmt.Errorf("offset %d is %w: the log holds %v", from, wire.ErrOutOfRange, held)
	}
	return nil
}

func (r *Reader) read(run *Run, from wire.Offset, count, maxBytes int) error {
	l, w := r.log, &r.walker
	if err := l.checkReadable(from); err != nil {
		return err
	}
	if r.segment == nil || !r.segment.holds(from) {
		*r = Reader{log: l, segment: segmentOf(l.list(), from)}
		if r.segment == nil {
			return wire.ErrOutOfRange // trimmed just now
		}
	}
	at, err := r.approach(from)
	if err == nil {
		err = l.walk(w, r.segment)
	}
	if err != nil {
		return err
	}
	w.at = at
	var damage *wire.DamageError
	err = w.guard(func() (err error) {
		b, ok := w.take(from+1, math.MaxInt)
		if !ok {
			if b, damage, err = w.reach(from); err != nil || damage != nil {
				return err
			}
		}
		r.collect(run, b, from+wire.Offset(min(uint64(max(count, 0)), uint64(w.least-from))), maxBytes)
		return nil
	})
	if err != nil || damage != nil {
		*run = Run{}
		w.view.release()
	}
	if damage != nil {
		return damage
	}
	return err
}

// collect makes a run of b, which the walker has just passed, and what follows it.
func (r *Reader) collect(run *Run, b wire.Batch, stop wire.Offset, maxBytes int) {
	w := &r.walker
	first := spot{w.at.pos - len(b.Bytes()), b.Offsets().First}
	for run.add(b); w.at.offset < stop; run.add(b) {
		next, ok := w.take(0, max(maxBytes, 0)-(w.at.pos-first.pos))
		if !ok {
			break // the next read meets the trouble, if that is the reason
		}
		b = next
	}
	run.Bytes, run.view = w.data[first.pos:w.at.pos:w.at.pos], w.view
	run.Offsets.First, run.Offsets.End = first.offset, w.at.offset

	r.last = span{spot{w.at.pos - len(b.Bytes()), b.Offsets().First}, w.at}
	r.runs[r.oldest] = span{first, w.at}
	r.oldest = (r.oldest + 1) % uint(len(r.runs))
}

// approach returns a spot at or shortly before the batch that holds from.
func (r *Reader) approach(from wire.Offset) (spot, error) {
	if r.last.to.pos > 0 {
		if from == r.last.to.offset {
			return r.last.to, nil
		}
		if r.last.holds(from) {
			return r.last.from, nil
		}
		for _, run := range r.runs {
			switch {
			case from == run.to.offset && run.to.pos > 0:
				return run.to, nil
			case run.holds(from) && (from == run.from.offset || run.to.pos-run.from.pos <= indexInterval):
				return run.from, nil
			}
		}
	}
	if from == r.segment.base {
		return r.segment.first(), nil
	}
	return r.log.locate(r.segment, func(e entry) bool { return e.offset > from })
}

func (s span) holds(o wire.Offset) bool { return s.from.offset <= o && o < s.to.offset }

// take steps over the next batch if it is sound and committed, reaches the offset
// minEnd, and is no larger than maxBytes. It is nextChecked with no explanations,
// and hashes each byte once.
func (w *walker) take(minEnd wire.Offset, maxBytes int) (wire.Batch, bool) {
	pos := w.at.pos
	if pos+wire.HeaderBytes > len(w.data) || w.touch(pos, pos+wire.HeaderBytes) != nil {
		return wire.Batch{}, false
	}
	for unchecked := range wire.Batches(w.data[pos:]) {
		n, offsets := len(unchecked.Bytes()), unchecked.Offsets()
		if n > maxBytes || offsets.First != w.at.offset || offsets.End < minEnd || offsets.End > w.least ||
			!unchecked.SealedAt(w.segment.place(pos)) || w.touch(pos, pos+n) != nil {
			break
		}
		b, err := wire.ParseBatch(unchecked.Bytes())
		if err == nil {
			w.at.pos, w.at.offset = pos+n, offsets.End
		}
		return b, err == nil
	}
	return wire.Batch{}, false
}

// reach steps over the batch or the damage that holds an offset below w.least.
func (w *walker) reach(o wire.Offset) (b wire.Batch, damage *wire.DamageError, err error) {
	var p piece
	for err == nil && w.at.offset <= o {
		p, err = w.next()
	}
	if err == nil {
		b, err = w.check(&p)
	}
	if err == nil && p.fault != nil {
		damage = new(w.damage(&p))
	}
	return b, damage, err
}

// explain turns the error of a read into the one that its caller should see.
func (r *Reader) explain(from wire.Offset, err error) error {
	// A trim can take the file away in the middle of a read.
	if outside := r.log.checkReadable(from); outside != nil {
		return outside
	}
	damage, ok := errors.AsType[*wire.DamageError](err)
	if !ok {
		return err
	}
	damage.Offsets.First = max(damage.Offsets.First, r.log.Start())
	for {
		var run Run
		err := r.read(&run, damage.Offsets.End, 1, 0)
		run.Release()
		more, ok := errors.AsType[*wire.DamageError](err)
		if !ok {
			return damage
		}
		damage.Offsets.End = more.Offsets.End
	}
}
