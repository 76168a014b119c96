package cursor

import (
	"math/bits"

	"github.com/reel/reel/wire"
)

// Cursor is what a subscription has acknowledged: everything below a floor, and
// any offsets above it. The zero Cursor has acknowledged nothing.
type Cursor struct {
	floor wire.Offset // never acked itself
	above Set
}

// Floor returns the lowest offset that is not acked.
func (c *Cursor) Floor() wire.Offset { return c.floor }

// Above returns the acked offsets above the floor, for saving. To restore a cursor,
// load them into the Above of a zero Cursor, and then call AckBelow with the floor.
func (c *Cursor) Above() *Set { return &c.above }

// Len returns the number of acked offsets, those below the floor included.
func (c *Cursor) Len() uint64 { return uint64(c.floor) + c.above.n }

// Bits returns the acked bits of the word that holds o.
func (c *Cursor) Bits(o wire.Offset) uint64 { return WordOf(o).below(c.floor) | c.above.Bits(o) }

// AckWord acks w's offsets.
func (c *Cursor) AckWord(w Word) {
	w = w.And(^w.below(c.floor))
	if w.Bits == 0 {
		return
	}
	// Acks in order only move the floor, and leave no chunk to be saved.
	if r := w.FirstRange(); r.First == c.floor {
		c.floor = r.End
		w = w.And(^w.below(r.End))
		c.above.RemoveWord(Word{w.Base, w.below(r.End)})
	}
	c.above.AddWord(w)
	c.advanceFloor()
}

// Ack acks the offsets of r.
func (c *Cursor) Ack(r wire.Range) {
	if r.First <= c.floor {
		c.AckBelow(r.End)
	} else {
		c.above.Add(r)
	}
}

// AckBelow acks every offset below end.
func (c *Cursor) AckBelow(end wire.Offset) {
	c.floor = max(c.floor, end)
	c.above.Remove(wire.Range{End: c.floor})
	c.advanceFloor()
}

// advanceFloor raises the floor over the acked offsets that it has reached.
func (c *Cursor) advanceFloor() {
	for c.above.n > 0 {
		n := bits.TrailingZeros64(^(c.above.Bits(c.floor) >> (c.floor % wordBits)))
		if n == 0 {
			return
		}
		w := WordOf(c.floor)
		c.floor += wire.Offset(n)
		c.above.RemoveWord(Word{w.Base, w.below(c.floor)})
	}
}

// Beyond returns how many offsets c has acked that other has not.
func (c *Cursor) Beyond(other *Cursor) uint64 {
	between := wire.Range{First: other.floor, End: c.floor}
	n := between.Len() - other.above.Count(between)
	for w := range c.above.Words(Everything()) {
		n += uint64(w.And(^other.Bits(w.Base)).Len())
	}
	return n
}
