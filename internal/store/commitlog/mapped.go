package commitlog

import (
	"fmt"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

const (
	// A log that needs less than this made ready is too slow to be worth a goroutine.
	minPopulateAhead   = 128 << 10
	populateChunk      = 1 << 20
	minEarlySync       = 1 << 20
	minBackgroundUnmap = 4 << 20 // unmapping takes time for every page
)

// mappedWriter is a relaxed log's writable mapping of its active segment.
type mappedWriter struct {
	mapping  vfs.Mapping
	size     int
	borrowed bool // the pool has no room for it, so it goes after one write

	// Pages are made writable ahead of the writer, since a fault for each would
	// cost more than the writes that fill it.
	populated, target int
	populating        bool // a goroutine is at it, and closes the mapping if that is retired
	retired           bool

	scratch [512]byte
}

// write stores p, stamped, at pos.
func (m *mappedWriter) write(pos int, p []byte, stamp wire.Stamp, place uint64) error {
	head := m.scratch[:]
	if len(p) > len(head) {
		head = head[:wire.HeaderBytes]
		if err := m.mapping.Write(pos+len(head), p[len(head):]); err != nil {
			return err
		}
	}
	head = head[:copy(head, p)]
	stamp.Put(head, place)
	return m.mapping.Write(pos, head)
}

// prepareMapping makes the active segment writable up to end, which is allocated.
func (l *Log) prepareMapping(end int) error {
	t := &l.tail
	if l.mapped == nil || l.mapped.size < t.allocated {
		l.unmapWriter()
		m := &mappedWriter{size: mappingSize(t.allocated, int(l.segmentBytes.Load())), populated: t.end.pos}
		file := t.file
		var err error
		l.unlocked(func() {
			m.borrowed = !l.pool.addWriter()
			err = l.pool.withFile(file, func(f vfs.File) (err error) {
				m.mapping, err = f.Map(m.size, true)
				return err
			})
		})
		if err != nil {
			l.pool.removeWriter()
			return fmt.Errorf("log %q: %w", l.dir, err)
		}
		l.mapped = m
	}

	m, ahead := l.mapped, l.ahead()
	m.target = min(end+ahead/2, t.allocated)
	l.room = min(end+max(ahead/8, pageBytes), t.allocated)
	switch {
	case m.populating:
	case ahead < minPopulateAhead || l.pool.Inline:
		l.populate(m)
	default:
		m.populating = true
		l.spawn(func() {
			l.populate(m)
			if m.populating = false; m.retired {
				l.closeMapping(m)
			}
		})
	}
	l.syncEarly()
	return nil
}

// spawn runs f on another goroutine, with l.mu held.
func (l *Log) spawn(f func()) {
	l.background++
	go func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		f()
		l.background--
		l.changed.Broadcast()
	}()
}

// syncEarly starts a sync once more is unsynced than the segment has room left
// for. The backlog halves as the end comes near, so the write that has to seal
// the segment finds little to wait for.
func (l *Log) syncEarly() {
	t := &l.tail
	left := max(int(l.segmentBytes.Load())-t.end.pos, minEarlySync)
	if t.end.pos-t.synced.pos < left || l.syncing || l.syncingEarly || l.pool.Inline {
		return
	}
	l.syncingEarly = true
	l.spawn(func() {
		_ = l.sync() // a failure fails the log
		l.syncingEarly = false
	})
}

func (l *Log) populate(m *mappedWriter) {
	for !m.retired {
		from := max(m.populated, l.tail.end.pos)
		n := min(m.target-from, populateChunk)
		if n <= 0 {
			return
		}
		m.populated = from + n
		// A page that cannot be made ready faults when it is written, which reports it.
		l.unlocked(func() { _ = m.mapping.Populate(from, n) })
	}
}

// unmapWriter gives up the writable mapping, if any. It may let go of l.mu.
func (l *Log) unmapWriter() {
	m := l.mapped
	if m == nil {
		return
	}
	l.mapped, l.room, m.retired = nil, 0, true
	switch {
	case m.populating:
	case m.populated >= minBackgroundUnmap && !m.borrowed && !l.pool.Inline && !l.closing:
		l.spawn(func() { l.closeMapping(m) })
	default:
		l.background++
		l.closeMapping(m)
		l.background--
		l.changed.Broadcast()
	}
}

func (l *Log) closeMapping(m *mappedWriter) {
	var err error
	l.unlocked(func() {
		err = m.mapping.Close()
		l.pool.removeWriter()
	})
	// Some systems write pages back as they unmap them, and report a failure only then.
	if err != nil && l.tail.synced != l.tail.end {
		_ = l.fail(err) // callers look at Err
	}
}
