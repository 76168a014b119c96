package cursor

import (
	"cmp"
	"iter"
	"math"
	"slices"

	"github.com/reel/reel/wire"
)

// Everything is the range of all offsets that a log can reach.
func Everything() wire.Range { return wire.Range{End: math.MaxUint64} }

// Set is a set of offsets. The zero Set is empty, and must not be copied once used.
type Set struct {
	chunks []chunk // in order, none empty
	n      uint64
	// spare is the memory of the last chunk to be dropped. A set that gains offsets at
	// one end and loses them at the other reuses it, and allocates nothing.
	spare []uint64
	dirty *dirtyChunks // nil unless the set is tracked
}

// Len returns the number of offsets in s.
func (s *Set) Len() uint64 { return s.n }

// find returns where the chunk for o is, or would be.
func (s *Set) find(o wire.Offset) (int, bool) {
	base := chunkBase(o)
	if len(s.chunks) == 0 || base < s.chunks[0].base {
		return 0, false
	}
	// Chunks are mostly consecutive, so the distance from the first is a good guess.
	guess := int(min(uint64(base-s.chunks[0].base)/chunkOffsets, uint64(len(s.chunks)-1)))
	if s.chunks[guess].base == base {
		return guess, true
	}
	return slices.BinarySearchFunc(s.chunks[:guess+1], base, func(c chunk, base wire.Offset) int {
		return cmp.Compare(c.base, base)
	})
}

// Bits returns the bits of the word that holds o.
func (s *Set) Bits(o wire.Offset) uint64 {
	if s.n == 0 {
		return 0
	}
	return s.bits(o)
}

// bits is the slow path of Bits, kept apart so that the test for an empty set is
// inlined.
func (s *Set) bits(o wire.Offset) uint64 {
	if i, ok := s.find(o); ok {
		return s.chunks[i].word(o)
	}
	return 0
}

// Contains reports whether o is in s.
func (s *Set) Contains(o wire.Offset) bool { return s.Bits(o)&WordOf(o).Bits != 0 }

// AddWord adds w's offsets, and returns those that were new.
func (s *Set) AddWord(w Word) Word {
	if w.Bits == 0 {
		return w
	}
	i, ok := s.find(w.Base)
	if !ok {
		s.chunks = slices.Insert(s.chunks, i, chunk{base: chunkBase(w.Base), words: s.spare})
		s.spare = nil
	}
	c := &s.chunks[i]
	old := c.word(w.Base)
	w = w.And(^old)
	if w.Bits != 0 {
		c.setWord(w.Base, old|w.Bits)
		s.n += uint64(w.Len())
		s.dirty.mark(c.base)
	}
	return w
}

// RemoveWord removes w's offsets, and returns those that were there.
func (s *Set) RemoveWord(w Word) Word {
	if s.n == 0 {
		return Word{Base: w.Base}
	}
	return s.removeWord(w)
}

// removeWord is the slow path of RemoveWord, kept apart as bits is.
func (s *Set) removeWord(w Word) Word {
	i, ok := s.find(w.Base)
	if !ok {
		return w.And(0)
	}
	c := &s.chunks[i]
	old := c.word(w.Base)
	w = w.And(old)
	if w.Bits != 0 {
		c.setWord(w.Base, old&^w.Bits)
		s.n -= uint64(w.Len())
		s.dirty.mark(c.base)
		if c.full|c.mixed == 0 {
			s.dropChunk(i)
		}
	}
	return w
}

// dropChunk removes the empty chunk at index i. It drops the first of many by
// reslicing, to avoid moving the rest; with few it moves them, to keep the slice's
// capacity.
func (s *Set) dropChunk(i int) {
	const cheapToMove = 16
	s.spare = s.chunks[i].words
	if i == 0 && len(s.chunks) > cheapToMove {
		s.chunks[0] = chunk{}
		s.chunks = s.chunks[1:]
	} else {
		s.chunks = slices.Delete(s.chunks, i, i+1)
	}
}

// Add adds the offsets of r.
func (s *Set) Add(r wire.Range) {
	for w := range Words(r) {
		s.AddWord(w)
	}
}

// Remove removes the offsets of r. Its cost depends on how many it removes, not on
// the length of r.
func (s *Set) Remove(r wire.Range) {
	for w := range s.Words(r) {
		s.RemoveWord(w)
	}
}

// MoveTo moves all of s's offsets to dst.
func (s *Set) MoveTo(dst *Set) {
	for w := range s.Words(Everything()) {
		dst.AddWord(s.RemoveWord(w))
	}
}

// next returns the first word that has an offset at or after from, with any offsets
// before from cleared.
func (s *Set) next(from wire.Offset) (Word, bool) {
	for i, _ := s.find(from); i < len(s.chunks); i++ {
		if w, ok := s.chunks[i].next(from); ok {
			return w, true
		}
	}
	return Word{}, false
}

// First returns the lowest offset in s, and false if s is empty.
func (s *Set) First() (wire.Offset, bool) {
	if s.n == 0 {
		return 0, false
	}
	w, _ := s.chunks[0].next(0)
	return w.First(), true
}

// Words yields the words of s that have offsets in r, cut to r. The set may be
// changed meanwhile.
func (s *Set) Words(r wire.Range) iter.Seq[Word] {
	return func(yield func(Word) bool) {
		for from := r.First; from < r.End; {
			w, _ := s.next(from)
			w = w.Within(r)
			if w.Bits == 0 || !yield(w) {
				return
			}
			from = w.Last() + 1
		}
	}
}

// Count returns the number of s's offsets that are in r.
func (s *Set) Count(r wire.Range) uint64 {
	if r.Len() == 0 {
		return 0
	}
	// The ranges asked about cover most of the set, so count what is outside.
	n := s.n
	for _, outside := range [...]wire.Range{{End: r.First}, {First: r.End, End: Everything().End}} {
		for w := range s.Words(outside) {
			n -= uint64(w.Len())
		}
	}
	return n
}
