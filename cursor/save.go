package cursor

import (
	"fmt"
	"iter"
	"maps"
	"slices"

	"github.com/reel/reel/wire"
)

// dirtyChunks lists the chunks of a set that have changed since it was last saved.
type dirtyChunks struct {
	bases map[wire.Offset]struct{}
	last  wire.Offset // the base last marked: changes cluster, so this saves most map writes
}

// mark notes a change to the chunk at base. d is nil for a set that is not tracked.
func (d *dirtyChunks) mark(base wire.Offset) {
	if d != nil && (base != d.last || len(d.bases) == 0) {
		d.bases[base], d.last = struct{}{}, base
	}
}

// Track makes s remember which chunks change from now on.
func (s *Set) Track() {
	if s.dirty == nil {
		s.dirty = &dirtyChunks{bases: make(map[wire.Offset]struct{})}
	}
}

// Changed reports whether Changes would yield anything.
func (s *Set) Changed() bool { return s.dirty != nil && len(s.dirty.bases) > 0 }

// Changes yields each chunk of a tracked set that has changed since the last
// call: its first offset, and its encoding, which is empty if the chunk now is.
// The bytes are valid until the next is yielded.
func (s *Set) Changes() iter.Seq2[wire.Offset, []byte] {
	return func(yield func(wire.Offset, []byte) bool) {
		if !s.Changed() {
			return
		}
		var buf []byte
		for _, base := range slices.Sorted(maps.Keys(s.dirty.bases)) {
			buf = buf[:0]
			if i, ok := s.find(base); ok {
				buf = s.chunks[i].appendTo(buf)
			}
			if !yield(base, buf) {
				return
			}
			delete(s.dirty.bases, base)
		}
	}
}

// Load adds a chunk that Changes gave. Chunks must be loaded in rising order,
// and loading is not itself a change.
func (s *Set) Load(base wire.Offset, encoded []byte) error {
	c, err := parseChunk(base, encoded)
	if err != nil {
		return err
	}
	if n := len(s.chunks); n > 0 && s.chunks[n-1].base >= base {
		return fmt.Errorf("%w: set of offsets from %d is out of order", wire.ErrCorrupt, base)
	}
	s.chunks = append(s.chunks, c)
	s.n += c.len()
	return nil
}
