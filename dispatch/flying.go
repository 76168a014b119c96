package dispatch

import (
	"iter"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/wire"
)

// maxSpareKeyWords bounds what flyingKeys keeps for reuse, to 128 KiB.
const maxSpareKeyWords = 256

// flyingKeys is the keys of messages that are in flight. It keeps them by the
// word, since a map entry for each would cost more than the rest of a delivery.
type flyingKeys struct {
	words map[wire.Offset]*keyWord // by Base
	spare []*keyWord
}

type keyWord struct {
	cursor.Word // which of the keys are set
	keys        [64]uint64
}

// add takes the keys of word's messages from w.
func (fk *flyingKeys) add(w *Window, word cursor.Word) {
	kw := fk.words[word.Base]
	if kw == nil {
		if n := len(fk.spare); n > 0 {
			kw, fk.spare = fk.spare[n-1], fk.spare[:n-1]
		} else {
			kw = new(keyWord)
		}
		if fk.words == nil {
			fk.words = make(map[wire.Offset]*keyWord)
		}
		fk.words[word.Base], kw.Base = kw, word.Base
	}
	kw.Bits |= word.Bits
	for o := range word.Offsets() {
		kw.keys[o-word.Base] = w.route(o).key
	}
}

func (fk *flyingKeys) remove(word cursor.Word) {
	if len(fk.words) == 0 {
		return
	}
	kw := fk.words[word.Base]
	if kw == nil {
		return
	}
	if kw.Bits &^= word.Bits; kw.Bits == 0 {
		delete(fk.words, word.Base)
		if len(fk.spare) < maxSpareKeyWords {
			fk.spare = append(fk.spare, kw)
		}
	}
}

// key returns that of the message at o, or 0.
func (fk *flyingKeys) key(o wire.Offset) uint64 {
	word := cursor.WordOf(o)
	if kw := fk.words[word.Base]; kw != nil && kw.Bits&word.Bits != 0 {
		return kw.keys[o-word.Base]
	}
	return 0
}

// all yields each message's offset and key, in no order.
func (fk *flyingKeys) all() iter.Seq2[wire.Offset, uint64] {
	return func(yield func(wire.Offset, uint64) bool) {
		for _, kw := range fk.words {
			for o := range kw.Offsets() {
				if !yield(o, kw.keys[o-kw.Base]) {
					return
				}
			}
		}
	}
}
