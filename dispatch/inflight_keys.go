package dispatch

import (
	"iter"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/wire"
)

// maxSpareKeyWords bounds what inflightKeys keeps for reuse, to 128 KiB.
const maxSpareKeyWords = 256

// inflightKeys remembers the key of each message in flight, so that a change of
// owners can tell which keys to block without reading the log. It keeps them by the
// word, since a map entry for each message would cost more than the rest of a
// delivery.
type inflightKeys struct {
	words map[wire.Offset]*keyWord // by Base
	spare []*keyWord
}

// keyWord has the key hashes of the messages of one word.
type keyWord struct {
	cursor.Word // which of the keys are set
	keys        [64]uint64
}

// add takes the keys of word's messages from w.
func (ik *inflightKeys) add(w *Window, word cursor.Word) {
	kw := ik.words[word.Base]
	if kw == nil {
		if n := len(ik.spare); n > 0 {
			kw, ik.spare = ik.spare[n-1], ik.spare[:n-1]
		} else {
			kw = new(keyWord)
		}
		if ik.words == nil {
			ik.words = make(map[wire.Offset]*keyWord)
		}
		ik.words[word.Base], kw.Base = kw, word.Base
	}
	kw.Bits |= word.Bits
	for o := range word.Offsets() {
		kw.keys[o-word.Base] = w.route(o).key
	}
}

func (ik *inflightKeys) remove(word cursor.Word) {
	if len(ik.words) == 0 {
		return
	}
	kw := ik.words[word.Base]
	if kw == nil {
		return
	}
	kw.Bits &^= word.Bits
	if kw.Bits == 0 {
		delete(ik.words, word.Base)
		if len(ik.spare) < maxSpareKeyWords {
			ik.spare = append(ik.spare, kw)
		}
	}
}

// key returns the key hash of the message at o, or 0 if none is recorded.
func (ik *inflightKeys) key(o wire.Offset) uint64 {
	word := cursor.WordOf(o)
	if kw := ik.words[word.Base]; kw != nil && kw.Bits&word.Bits != 0 {
		return kw.keys[o-word.Base]
	}
	return 0
}

// all yields each message's offset and key, in no order.
func (ik *inflightKeys) all() iter.Seq2[wire.Offset, uint64] {
	return func(yield func(wire.Offset, uint64) bool) {
		for _, kw := range ik.words {
			for o := range kw.Offsets() {
				if !yield(o, kw.keys[o-kw.Base]) {
					return
				}
			}
		}
	}
}
