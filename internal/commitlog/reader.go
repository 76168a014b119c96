package commitlog

import (
	"errors"
	"fmt"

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

func (r *Run) add(b wire.Batch) {
	r.Offsets.End = b.Offsets().End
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
	oldest int     // in runs

	warmView *view // not pinned
	warm     window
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
func (r *Reader) Read(from wire.Offset, count, maxBytes int) (Run, error) {
	run, err := r.read(from, count, maxBytes)
	if err != nil {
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

func (r *Reader) read(from wire.Offset, count, maxBytes int) (Run, error) {
	l := r.log
	if err := l.checkReadable(from); err != nil {
		return Run{}, err
	}
	if r.segment == nil || !r.segment.holds(from) {
		*r = Reader{log: l, segment: segmentOf(l.list(), from)}
		if r.segment == nil {
			return Run{}, wire.ErrOutOfRange // trimmed just now
		}
	}
	at, err := r.approach(from)
	if err != nil {
		return Run{}, err
	}
	w, err := l.walk(r.segment)
	if err != nil {
		return Run{}, err
	}
	if w.at = at; w.view == r.warmView {
		w.warm = r.warm
	}

	var run Run
	var first piece
	err = w.guard(func() error {
		b, err := w.reach(from, &first)
		if err != nil || first.fault != nil {
			return err
		}
		run.Offsets.First = first.from.offset
		run.add(b)
		stop := from + wire.Offset(min(uint64(max(count, 0)), uint64(w.least-from)))
		last := w.extend(&run, first.from, stop, maxBytes)
		r.remember(first.from, last, w.at)
		return nil
	})
	r.warmView, r.warm = w.view, w.warm
	if err == nil && first.fault == nil {
		run.Bytes, run.view = w.data[first.from.pos:w.at.pos:w.at.pos], w.view
		return run, nil
	}
	w.view.release()
	if err != nil {
		return Run{}, err
	}
	damage := w.damage(&first)
	return Run{}, &damage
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

func (r *Reader) remember(first, last, end spot) {
	r.last = span{last, end}
	r.runs[r.oldest] = span{first, end}
	r.oldest = (r.oldest + 1) % len(r.runs)
}

// reach steps over the piece that holds an offset below w.least, and checks it.
func (w *walker) reach(o wire.Offset, p *piece) (b wire.Batch, err error) {
	for w.at.offset <= o {
		if *p, err = w.next(); err != nil {
			return b, err
		}
	}
	return w.check(p)
}

// extend adds sound batches to a run that began at first, and returns where its
// last batch begins. It stops quietly at any trouble, which the next read meets.
func (w *walker) extend(run *Run, first spot, stop wire.Offset, maxBytes int) (last spot) {
	last = first
	if w.at.offset >= stop || w.touch(w.at.pos, w.at.pos+wire.HeaderBytes) != nil {
		return last
	}
	for unchecked := range wire.Batches(w.data[w.at.pos:]) {
		end := w.at.pos + len(unchecked.Bytes())
		if end-first.pos > maxBytes || w.touch(w.at.pos, min(end+wire.HeaderBytes, len(w.data))) != nil {
			break
		}
		b, err := wire.ParseBatch(unchecked.Bytes())
		if err != nil || !b.SealedAt(w.segment.place(w.at.pos)) {
			break
		}
		offsets := b.Offsets()
		if offsets.First != w.at.offset || offsets.End > w.least {
			break
		}
		run.add(b)
		if last, w.at = w.at, (spot{end, offsets.End}); offsets.End >= stop {
			break
		}
	}
	return last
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
		run, err := r.read(damage.Offsets.End, 1, 0)
		run.Release()
		more, ok := errors.AsType[*wire.DamageError](err)
		if !ok {
			return damage
		}
		damage.Offsets.End = more.Offsets.End
	}
}
