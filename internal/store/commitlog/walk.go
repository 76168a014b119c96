package commitlog

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"math"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

// A segment may be damaged anywhere, and its mapping may fault or wait for the disk.
// The walker hides all three from its callers: it presents a segment as a series of
// extents, each a batch or a stretch of damage, and it faults pages in by system call
// before they are touched, since a goroutine that waits in a page fault stalls the Go
// scheduler.

// Reading ahead starts small, for a reader that wants one batch, and doubles
// while the reading is sequential.
const (
	minReadAhead = 32 << 10
	maxReadAhead = 2 << 20
)

// walker steps through a segment's batches and the damage between them. Reads,
// searches, recovery and repair all see a segment through it, so they agree.
// Its methods touch the mapping, and must run under guard.
type walker struct {
	pool    *Pool
	segment *segment
	view    *view // pinned during a walk
	data    []byte
	at      boundary
	// The segment's offsets are known to end between these two. If the file runs out
	// before endAtLeast, the rest is damage. A batch past endAtMost is misplaced.
	endAtLeast, endAtMost wire.Offset
	// watcher is told of the damage that the walker meets. It may be nil.
	watcher *segmentList
	// salvage makes bytes that the disk cannot read damage to step over, and not an error.
	salvage bool

	warm window // what this walker has populated
	hot  int    // bytes from here on were written so lately that they need no populating
	// Reading ahead has failed somewhere before this position, so it is not tried again there.
	noReadAheadTo int
}

// window is a range of a mapping that has been faulted in.
type window struct{ from, to int }

// extent is a batch, or a stretch of damage.
type extent struct {
	from, to   boundary
	hasHeader  bool       // it is one batch, whose header is valid
	stamp      wire.Stamp // if it has a header
	corruption error      // nil for a batch
}

func (p *extent) offsets() wire.Range { return wire.Range{First: p.from.offset, End: p.to.offset} }

var (
	errMisplaced  = fmt.Errorf("%w: batch belongs somewhere else", wire.ErrCorrupt)
	errShort      = fmt.Errorf("%w: file ends early, or the next one is missing", wire.ErrCorrupt)
	errUnreadable = fmt.Errorf("%w: the disk cannot read a sector", wire.ErrCorrupt)
	errMissing    = fmt.Errorf("%w: file is missing", wire.ErrCorrupt)
)

// begin points w at the first size bytes of s, whose offsets are known to reach
// endAtLeast. If it has to map the file, it maps want bytes.
func (w *walker) begin(p *Pool, s *segment, size, want int, endAtLeast wire.Offset) error {
	v, err := p.view(s, size, want)
	if err != nil {
		return err
	}
	w.beginView(p, v, size, endAtLeast)
	return nil
}

// beginView is begin for a view that the caller has pinned.
func (w *walker) beginView(p *Pool, v *view, size int, endAtLeast wire.Offset) {
	s := v.segment
	if v != w.view {
		w.pool, w.segment, w.view, w.warm, w.noReadAheadTo = p, s, v, window{}, 0
	}
	w.data, w.at = v.bytes[:min(size, len(v.bytes))], s.first()
	w.endAtMost = s.end()
	w.endAtLeast, w.hot = min(endAtLeast, w.endAtMost), math.MaxInt
}

// walkFile returns a walker over all of s, which nobody is writing.
func (p *Pool) walkFile(s *segment, endAtLeast wire.Offset) (*walker, error) {
	size := s.size.Load()
	if s.sealed() {
		endAtLeast = s.end()
	} else if info, err := p.fs.Stat(s.path(logSuffix)); err == nil {
		size = min(size, info.Size())
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	w := new(walker)
	return w, w.begin(p, s, int(size), int(size), endAtLeast)
}

// close ends a walk of a segment that nobody else is reading.
func (w *walker) close() {
	w.view.release()
	w.pool.dropView(w.segment)
}

// guard runs f, which touches the mapping, and names the file in its errors.
// After one, the next walker looks at the file afresh: it may have shrunk.
func (w *walker) guard(f func() error) error {
	if err := vfs.Guard(f); err != nil {
		w.pool.dropView(w.segment)
		if w.watcher != nil {
			w.watcher.reportUnreadable(w.segment, w.at, w.endAtLeast, err)
		}
		return fmt.Errorf("segment %q, near byte %d: %w", w.segment.path(logSuffix), w.at.pos, err)
	}
	return nil
}

// more reports whether there are bytes, or offsets, that the walker has yet to pass.
func (w *walker) more() bool { return w.at.pos < len(w.data) || w.at.offset < w.endAtLeast }

// prefault makes sure that reading data[from:to] will not wait for the disk.
func (w *walker) prefault(from, to int) error {
	if from >= w.hot || (from >= w.warm.from && to <= w.warm.to) {
		return nil
	}
	return w.populate(from, to)
}

// populate is the slow path of prefault. It reads ahead by as much as was read in
// sequence so far.
func (w *walker) populate(from, to int) error {
	if from >= w.warm.from && from <= w.warm.to {
		from = w.warm.to
	} else {
		w.warm = window{from, from}
	}
	if from >= min(to, len(w.data)) {
		return nil
	}
	ahead := min(max(w.warm.to-w.warm.from, minReadAhead), maxReadAhead)
	if from < w.noReadAheadTo {
		ahead = 0
	}
	needed := min(to, len(w.data))
	to = min(max(to, from+ahead), len(w.data))
	err := w.view.mapping.Populate(from, to-from)
	if err != nil && isUnreadable(err) {
		// The bad sector may lie beyond what is needed.
		w.noReadAheadTo, to = max(w.noReadAheadTo, to), needed
		err = w.view.mapping.Populate(from, to-from)
	}
	if err != nil {
		return err
	}
	w.warm = window{max(w.warm.from, from-2*maxReadAhead), to}
	return nil
}

// asDamage returns the corruption that an error of prefault stands for, or else the error
// if the walk has to stop.
func (w *walker) asDamage(err error) (corruption, stop error) {
	if w.salvage && isUnreadable(err) {
		return fmt.Errorf("%w: %w", errUnreadable, err), nil
	}
	return nil, err
}

// header parses the header at pos, which has been prefaulted, and checks that it
// belongs there.
func (w *walker) header(pos int) (h wire.Batch, length int, err error) {
	if len(w.data)-pos < wire.HeaderBytes {
		return h, 0, w.endOfFile()
	}
	h, length, err = wire.ParseHeader(w.data[pos:])
	if err == nil && (!h.SealedAt(w.segment.place(pos)) || h.Offsets().End > w.endAtMost) {
		err = errMisplaced
	}
	return h, length, err
}

// endOfFile returns the reason why the file has no more bytes.
func (w *walker) endOfFile() error {
	if w.view.missing {
		return errMissing
	}
	return errShort
}

// next steps over one extent. It checks a batch's header but not its body.
func (w *walker) next() (extent, error) {
	p := extent{from: w.at}
	if err := w.prefault(w.at.pos, w.at.pos+wire.HeaderBytes); err != nil {
		p.corruption, err = w.asDamage(err)
		if err == nil {
			err = w.skipDamage(&p)
		}
		return p, err
	}
	h, length, err := w.header(w.at.pos)
	switch {
	case errors.Is(err, wire.ErrUnsupported):
		return p, err // a later release wrote it, so it is neither torn nor damaged
	case err == nil && h.Offsets().First == w.at.offset:
		p.hasHeader, p.stamp = true, h.Stamp()
		p.to = boundary{w.at.pos + length, h.Offsets().End}
		if p.to.pos > len(w.data) {
			p.corruption = errShort
			w.met(&p)
		}
		w.at = p.to
		return p, nil
	}
	p.corruption = cmp.Or(err, errMisplaced)
	err = w.skipDamage(&p)
	return p, err
}

// skipDamage steps over p, which has no valid header, and sets its end.
func (w *walker) skipDamage(p *extent) (err error) {
	p.to, err = w.resync(p)
	if err == nil {
		w.at = p.to
		w.met(p)
	}
	return err
}

// nextChecked is next, and checks a batch's body too.
func (w *walker) nextChecked() (extent, error) {
	p, err := w.next()
	if err == nil {
		_, err = w.check(&p)
	}
	return p, err
}

// check verifies p's body, and returns its batch or else sets p.corruption. An error
// means that the bytes could not be read.
func (w *walker) check(p *extent) (b wire.Batch, err error) {
	if p.corruption != nil {
		return b, nil
	}
	if err := w.prefault(p.from.pos, p.to.pos); err != nil {
		p.corruption, err = w.asDamage(err)
		return b, err
	}
	b, p.corruption = wire.ParseBatch(w.bytes(p))
	if p.corruption != nil {
		w.met(p)
	}
	return b, nil
}

// bytes returns as much of p as the file has.
func (w *walker) bytes(p *extent) []byte {
	return w.data[min(p.from.pos, len(w.data)):min(p.to.pos, len(w.data))]
}

// headerStart is the first byte of every header, which is its version.
var headerStart = wire.NewBatch(wire.KindData, 0, nil).Bytes()[0]

// resync finds the next valid header, or else the end of the segment. A batch
// that is quoted inside another cannot pass for one, since its seal is wrong. If it
// passes an unreadable page, that becomes the corruption of p.
func (w *walker) resync(p *extent) (boundary, error) {
	const atLength = 4 // a cheap look at the length spares most candidates their checksum
	for pos := w.at.pos; pos+wire.HeaderBytes <= len(w.data); {
		// Take the headers that lie within this page, or else one that reaches into the next.
		nextPage := (pos + pageBytes) &^ (pageBytes - 1)
		stop := max(min(nextPage, len(w.data))-wire.HeaderBytes, pos) + 1
		if err := w.prefault(pos, stop-1+wire.HeaderBytes); err != nil {
			p.corruption, err = w.asDamage(err)
			if err != nil {
				return boundary{}, err
			}
			pos = nextPage
			continue
		}
		for ; pos < stop; pos++ {
			skip := bytes.IndexByte(w.data[pos:stop], headerStart)
			if skip < 0 {
				pos = stop
				break
			}
			pos += skip
			if n := binary.LittleEndian.Uint32(w.data[pos+atLength:]); n < wire.HeaderBytes || n > wire.MaxBatchBytes {
				continue
			}
			if h, _, err := w.header(pos); err == nil && h.Offsets().First >= w.at.offset {
				return boundary{pos, h.Offsets().First}, nil
			}
		}
	}
	return boundary{max(w.at.pos, len(w.data)), max(w.at.offset, w.endAtLeast)}, nil
}
