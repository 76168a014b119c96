package commitlog

import (
	"cmp"
	"fmt"
	"math"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

const (
	pageBytes = 4 << 10
	// Space is allocated ahead in proportion to what the log has written since it
	// last rested, so a quiet log stays small.
	maxAllocateAhead = 8 << 20
)

// writer is the state of the goroutine that calls Write and Roll.
type writer struct {
	// preparing says that it is doing I/O without Log.mu. The tail's segment, file
	// and size, and the mapping, are then its own.
	preparing    bool
	room         int  // a write that ends by here needs no preparing
	burst        int  // bytes written since the log last rested
	resting      bool // Rest was called after the last write
	firstSeen    bool // the active segment was begun by this Log, at the time firstAt
	firstAt      int64
	mapped       *mappedWriter // nil in a durable log, and in one at rest
	syncingEarly bool
	background   int // goroutines that Close must wait for
}

// Write stamps a copy of b and gives it the next offsets. Its append time is now,
// or the latest so far if that is later.
//
// In a relaxed log the batch is committed on return. In a durable one it is
// queued, and gets committed whether or not anybody waits; Write blocks while
// the queue is full. An error means that nothing was stored. [wire.ErrFull],
// for a disk that is down to its reserve, does not fail the log.
func (l *Log) Write(b wire.Batch, now int64) (first wire.Offset, err error) {
	p, t := b.Bytes(), &l.tail
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.ready(len(p)) {
		if err := l.prepare(len(p)); err != nil {
			return 0, err
		}
	}

	at := t.end
	stamp := wire.Stamp{First: at.offset, Time: max(now, l.time), Synced: uint32(t.synced.pos)}
	if !l.relaxed {
		l.enqueue(p, stamp)
	} else if err := l.mapped.write(at.pos, p, stamp, t.place(at.pos)); err != nil {
		return 0, l.fail(err)
	}
	l.extend(len(p), b.Count(), stamp.Time)

	if l.awaited() {
		l.kick()
	} else if !l.relaxed {
		l.kickUnlessWaitFollows()
	}
	if l.relaxed && l.mapped.borrowed {
		_ = l.sync() // the batch is committed, so a failure is for Err to report
	}
	return at.offset, nil
}

// extend moves the end of the log past a batch that has been stored or queued.
func (l *Log) extend(bytes, count int, time int64) {
	t := &l.tail
	if t.end.pos == 0 {
		l.firstSeen, l.firstAt = true, time
	}
	t.index.note(t.end, time)
	t.end = spot{t.end.pos + bytes, t.end.offset + wire.Offset(count)}
	l.time, l.resting = time, false
	l.burst = min(l.burst+bytes, MaxSegmentBytes)
	l.written.set(t.segment, t.end)
}

// ready reports whether a batch of n bytes can be written at once.
func (l *Log) ready(n int) bool {
	end := l.tail.end.pos + n
	return end <= l.room && int64(end) <= l.segmentBytes.Load() && len(l.queue) < maxQueueBytes &&
		n >= wire.HeaderBytes && !l.closing && l.failure.Load() == nil
}

func (l *Log) checkWritable() error {
	if l.closing {
		return l.errClosed()
	}
	return l.Err()
}

// prepare does whatever I/O must come before a write of n bytes.
func (l *Log) prepare(n int) error {
	if n < wire.HeaderBytes || n > wire.MaxBatchBytes {
		return fmt.Errorf("%w batch of %d bytes", wire.ErrInvalid, n)
	}
	return l.asWriter(func() error {
		t := &l.tail
		if err := l.awaitQueue(); err != nil {
			return err
		}
		if t.end.pos > 0 && int64(t.end.pos+n) > l.segmentBytes.Load() {
			if err := l.roll(); err != nil {
				return err
			}
		}
		end := t.end.pos + n
		if err := l.secure(end); err != nil {
			return err
		}
		if l.room = t.allocated; l.relaxed {
			l.room = 0
			return l.prepareMapping(end)
		}
		return nil
	})
}

// asWriter runs f, which may let go of l.mu, while Close and Rest keep away.
func (l *Log) asWriter(f func() error) error {
	if err := l.checkWritable(); err != nil {
		return err
	}
	l.preparing = true
	err := f()
	l.preparing = false
	l.changed.Broadcast()
	return cmp.Or(err, l.Err())
}

// ahead returns how far past its end the active segment should be made ready.
func (l *Log) ahead() int { return min(l.burst/2, maxAllocateAhead) }

// secure gives the active segment a file with space up to end, and more if the
// disk can spare it.
func (l *Log) secure(end int) error {
	t := &l.tail
	limit := max(end, int(l.segmentBytes.Load()))
	if t.allocated >= min(end+l.ahead()/2, limit) {
		return nil
	}
	want := min((end+l.ahead()+pageBytes-1)&^(pageBytes-1), limit)

	// A file that recovery had no reason to sync may have been cut by an earlier
	// one that was killed. The cut must be durable before anything follows it.
	if l.unsettled {
		if err := l.settle(); err != nil {
			return err
		}
	}
	file, size := t.file, t.allocated
	var err error
	l.unlocked(func() { file, size, err = l.allocate(file, size, end, want) })
	if t.file == nil && file != nil {
		t.file, t.unlisted = file, true
	}
	t.allocated = size
	switch {
	case err == nil || size >= end:
		return nil
	case vfs.IsFull(err):
		return fmt.Errorf("log %q: disk is %w: %w", l.dir, wire.ErrFull, err)
	}
	return fmt.Errorf("log %q: %w", l.dir, err)
}

// allocate grows the active segment's file, which is nil if it has to be
// created, from size to between need and want. It returns the file and its
// size even beside an error.
func (l *Log) allocate(file *handle, size, need, want int) (*handle, int, error) {
	if file == nil {
		if err := l.pool.mkdir(l.dir); err != nil {
			return nil, size, err
		}
	}
	n, err := l.pool.grantKeeping(l.dir, max(need-size, 1), want-size, l.replicated)
	if err != nil {
		return file, size, err
	}
	if file == nil {
		path := l.tail.path(logSuffix)
		if err := l.pool.create(path, 0); err != nil {
			return nil, size, err
		}
		file = &handle{path: path}
	}
	if err := l.pool.withFile(file, func(f vfs.File) error { return f.Allocate(int64(size), int64(n)) }); err != nil {
		return file, size, err
	}
	return file, size + n, nil
}

// Roll seals the active segment if it has a batch, so that it can be trimmed.
// It syncs the log, and needs no free space: the next write creates the next file.
func (l *Log) Roll() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.asWriter(func() error {
		if l.tail.end.pos == 0 {
			return nil
		}
		return l.roll()
	})
}

// roll seals the active segment. Syncing it before its successor exists is what
// lets recovery look at the last segment alone.
func (l *Log) roll() error {
	if err := l.finishSegment(); err != nil {
		return err
	}
	old := l.tail.file
	if l.firstSeen {
		l.tail.times.Store(&timeRange{l.firstAt, l.time})
	}
	l.startSegment(l.tail.end)
	l.unlocked(func() { l.pool.closeFile(old) })
	return nil
}

// startSegment seals the active segment at end, and starts one with no file.
func (l *Log) startSegment(end spot) {
	next := freshSegment(l.dir, end.offset, l.tail.position+int64(end.pos))
	l.tail.sealBefore(next)
	segments := append(l.list(), next) // readers never look past their own length
	l.segments.Store(&segments)
	l.tail = tail{segment: next, end: next.first(), synced: next.first()}
	l.room, l.unsettled = 0, false
}

// finishSegment syncs the active segment, gives back its unused space and saves
// its index. Nobody else is using its file by the time that it returns.
func (l *Log) finishSegment() error {
	err := l.sync()
	l.takeDisk()
	defer l.leaveDisk()
	l.room = 0
	l.unmapWriter()
	if err != nil {
		return err
	}
	t := l.tail
	l.unlocked(func() {
		if t.allocated > t.end.pos {
			// This need not be durable, or even succeed: only zeros follow the end.
			_ = l.pool.withFile(t.file, func(f vfs.File) error { return f.Truncate(int64(t.end.pos)) })
		}
		l.saveCheckpoint(t.segment, t.index, checkpoint{t.saved.written, math.MaxInt}, 1)
	})
	l.tail.allocated = t.end.pos
	return nil
}
