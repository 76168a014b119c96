package commitlog

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"strings"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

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
	at      spot
	// The segment's offsets end somewhere from least to most.
	least, most wire.Offset

	warm window
	hot  int // bytes from here on are in memory for sure
}

// window is a range of a mapping that has been faulted in.
type window struct{ from, to int }

// piece is a batch, or a stretch of damage.
type piece struct {
	from, to spot
	stamp    wire.Stamp // if it has a sound header
	fault    error      // nil for a batch
}

func (p *piece) offsets() wire.Range { return wire.Range{First: p.from.offset, End: p.to.offset} }

var (
	errMisplaced = fmt.Errorf("%w: batch belongs somewhere else", wire.ErrCorrupt)
	errShort     = fmt.Errorf("%w: file ends early, or the next one is missing", wire.ErrCorrupt)
	errMissing   = fmt.Errorf("%w: file is missing", wire.ErrCorrupt)
)

// begin points w at the first size bytes of s, whose offsets reach at least
// least. If it has to map the file, it maps want bytes.
func (w *walker) begin(p *Pool, s *segment, size, want int, least wire.Offset) error {
	v, err := p.view(s, size, want)
	if err != nil {
		return err
	}
	if v != w.view {
		w.pool, w.segment, w.view, w.warm = p, s, v, window{}
	}
	w.data, w.at = v.bytes[:min(size, len(v.bytes))], s.first()
	w.most = s.end()
	w.least, w.hot = min(least, w.most), math.MaxInt
	return nil
}

// walkFile returns a walker over all of s, which nobody is writing.
func (p *Pool) walkFile(s *segment, least wire.Offset) (*walker, error) {
	size := s.size.Load()
	if s.sealed() {
		least = s.end()
	} else if info, err := p.fs.Stat(s.path(logSuffix)); err == nil {
		size = min(size, info.Size())
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	w := new(walker)
	return w, w.begin(p, s, int(size), int(size), least)
}

// close ends a walk of a segment that nobody else is reading.
func (w *walker) close() {
	w.view.release()
	w.pool.forget(w.segment)
}

// guard runs f, which touches the mapping, and names the file in its errors.
// After one, the next walker looks at the file afresh: it may have shrunk.
func (w *walker) guard(f func() error) error {
	if err := vfs.Guard(f); err != nil {
		w.pool.forget(w.segment)
		return fmt.Errorf("segment %q, near byte %d: %w", w.segment.path(logSuffix), w.at.pos, err)
	}
	return nil
}

func (w *walker) more() bool { return w.at.pos < len(w.data) || w.at.offset < w.least }

// touch makes sure that reading data[from:to] will not wait for the disk.
func (w *walker) touch(from, to int) error {
	if from >= w.hot || (from >= w.warm.from && to <= w.warm.to) {
		return nil
	}
	return w.populate(from, to)
}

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
	to = min(max(to, from+ahead), len(w.data))
	if err := w.view.mapping.Populate(from, to-from); err != nil {
		return err
	}
	w.warm = window{max(w.warm.from, from-2*maxReadAhead), to}
	return nil
}

// header parses the header at pos, which has been touched.
func (w *walker) header(pos int) (h wire.Batch, length int, err error) {
	if len(w.data)-pos < wire.HeaderBytes {
		if w.view.missing {
			return h, 0, errMissing
		}
		return h, 0, errShort
	}
	h, length, err = wire.ParseHeader(w.data[pos:])
	if err == nil && (!h.SealedAt(w.segment.place(pos)) || h.Offsets().End > w.most) {
		err = errMisplaced
	}
	return h, length, err
}

// next steps over one piece. It checks a batch's header but not its body.
func (w *walker) next() (piece, error) {
	p := piece{from: w.at}
	if err := w.touch(w.at.pos, w.at.pos+wire.HeaderBytes); err != nil {
		return p, err
	}
	h, length, err := w.header(w.at.pos)
	switch {
	case errors.Is(err, wire.ErrUnsupported):
		return p, err // a later release wrote it, so it is neither torn nor damaged
	case err == nil && h.Offsets().First == w.at.offset:
		p.stamp = h.Stamp()
		p.to = spot{w.at.pos + length, h.Offsets().End}
		if p.to.pos > len(w.data) {
			p.fault = errShort
		}
	default:
		if p.fault = err; err == nil {
			p.fault = errMisplaced
		}
		if p.to, err = w.resync(); err != nil {
			return p, err
		}
	}
	w.at = p.to
	return p, nil
}

// nextChecked is next, and checks a batch's body too.
func (w *walker) nextChecked() (piece, error) {
	p, err := w.next()
	if err == nil {
		_, err = w.check(&p)
	}
	return p, err
}

// check returns p's batch, or else gives p a fault.
func (w *walker) check(p *piece) (b wire.Batch, err error) {
	if p.fault != nil {
		return b, nil
	}
	if err := w.touch(p.from.pos, p.to.pos); err != nil {
		return b, err
	}
	b, p.fault = wire.ParseBatch(w.bytes(p))
	return b, nil
}

// bytes returns as much of p as the file has.
func (w *walker) bytes(p *piece) []byte {
	return w.data[min(p.from.pos, len(w.data)):min(p.to.pos, len(w.data))]
}

// headerStart is the first byte of every header, which is its version.
var headerStart = wire.NewBatch(wire.KindData, 0, nil).Bytes()[0]

// resync finds the next sound header, or else the end of the segment. A batch
// that is quoted inside another cannot pass for one, since its seal is wrong.
func (w *walker) resync() (spot, error) {
	const atLength = 4 // a cheap look at the length spares most candidates their checksum
	for pos := w.at.pos; pos+wire.HeaderBytes <= len(w.data); {
		stop := min(pos+minReadAhead, len(w.data)-wire.HeaderBytes+1)
		if err := w.touch(pos, stop+wire.HeaderBytes); err != nil {
			return spot{}, err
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
				return spot{pos, h.Offsets().First}, nil
			}
		}
	}
	return spot{max(w.at.pos, len(w.data)), max(w.at.offset, w.least)}, nil
}

func (w *walker) damage(p *piece) wire.DamageError {
	return wire.DamageError{
		File:    w.segment.path(logSuffix),
		Offsets: p.offsets(),
		At:      int64(p.from.pos),
		Reason:  strings.TrimPrefix(p.fault.Error(), wire.ErrCorrupt.Error()+": "),
	}
}
