package commitlog

import (
	"fmt"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

// A relaxed write makes no system call: it is a copy into a shared mapping of the active
// segment. A page fault would cost more than all the writes that fill the page, so pages
// are populated (faulted in for writing) ahead of the writer, in the background if the
// log is busy.

const (
	// A log that needs less than this populated is too slow to be worth a goroutine.
	minPopulateAhead   = 128 << 10
	populateChunk      = 1 << 20
	minBackgroundUnmap = 4 << 20 // unmapping takes time for every page
)

// mappedWriter keeps a relaxed log's active segment mapped for writing.
//
// Its fields and those of its mappings are guarded by mu. Every method needs mu held,
// and releases it around system calls.
type mappedWriter struct {
	*shared
	active  *activeSegment
	current *writableMapping // nil in a durable log, and in one at rest
}

// writableMapping is one mapping of the active segment. It is replaced when the file
// outgrows it.
type writableMapping struct {
	mapping vfs.Mapping
	size    int
	overCap bool // the pool has no room for it, so it is synced and closed after one write

	populated, target int  // pages are populated up to one position, and wanted up to the other
	populating        bool // a goroutine is populating it, and will close it if it is retired
	retired           bool

	scratch [512]byte
}

// write stores the batch p, stamped, at pos. The caller's bytes must not change, so the
// header is stamped in scratch. A small batch goes there whole, and takes one write.
func (m *writableMapping) write(pos int, p []byte, stamp wire.Stamp, place uint64) error {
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

// prepare makes the active segment writable up to end, which is allocated, and
// populates half of the ahead bytes that follow.
func (w *mappedWriter) prepare(end, ahead int) error {
	if w.current == nil || w.current.size < w.active.allocated {
		if err := w.remap(); err != nil {
			return err
		}
	}
	m := w.current
	m.target = min(end+ahead/2, w.active.allocated)
	switch {
	case m.populating: // that goroutine will see the new target
	case ahead < minPopulateAhead || w.pool.Inline:
		w.populate(m)
	default:
		m.populating = true
		w.spawn(func() {
			w.populate(m)
			m.populating = false
			if m.retired {
				w.closeMapping(m)
			}
		})
	}
	return nil
}

// remap replaces the current mapping, if any, with one that covers the whole file.
func (w *mappedWriter) remap() error {
	w.unmap()
	a := w.active
	m := &writableMapping{size: mappingSize(a.allocated, int(w.segmentBytes.Load())), populated: a.end.pos}
	file := a.file
	var err error
	w.unlocked(func() {
		m.overCap = !w.pool.addWriter()
		err = w.pool.withFile(file, func(f vfs.File) (err error) {
			m.mapping, err = f.Map(m.size, true)
			return err
		})
	})
	if err != nil {
		w.pool.removeWriter()
		return fmt.Errorf("log %q: %w", w.dir, err)
	}
	w.current = m
	return nil
}

// populate faults m's pages in, up to its target.
func (w *mappedWriter) populate(m *writableMapping) {
	for !m.retired {
		from := max(m.populated, w.active.end.pos)
		n := min(m.target-from, populateChunk)
		if n <= 0 {
			return
		}
		m.populated = from + n
		// A page that cannot be populated faults when it is written, which reports it.
		w.unlocked(func() { _ = m.mapping.Populate(from, n) })
	}
}

// wantedBack reports whether there is a mapping that the pool is too short of mappings
// to let the log keep.
func (w *mappedWriter) wantedBack() bool {
	return w.current != nil && (w.current.overCap || w.pool.mappingsScarce())
}

// unmap gives up the current mapping, if any.
func (w *mappedWriter) unmap() {
	m := w.current
	if m == nil {
		return
	}
	w.current, m.retired = nil, true
	switch {
	case m.populating: // that goroutine will close it
	case m.populated >= minBackgroundUnmap && !m.overCap && !w.pool.Inline && !w.closing:
		w.spawn(func() { w.closeMapping(m) })
	default:
		w.background++ // closeMapping releases mu, and Close must not finish meanwhile
		w.closeMapping(m)
		w.background--
		w.changed.Broadcast()
	}
}

func (w *mappedWriter) closeMapping(m *writableMapping) {
	var err error
	w.unlocked(func() {
		err = m.mapping.Close()
		w.pool.removeWriter()
	})
	// Some systems write pages back as they unmap them, and report a failure only then.
	if err != nil && w.active.synced != w.active.end {
		_ = w.fail(err) // callers look at Err
	}
}
