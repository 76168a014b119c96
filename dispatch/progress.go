package dispatch

import (
	"fmt"
	"iter"
	"slices"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/wire"
)

// Progress is the part of a subscription that is saved, and that a seek replaces.
type Progress struct {
	acked    cursor.Cursor
	retrying cursor.Set
	failures cursor.Counts
	// handed is what applications hold, kept only while attempts are limited. If
	// it is found at a start, the process died with it.
	handed   cursor.Set
	reach    wire.Offset
	evicted  wire.Range
	lastHead Head // as of the last call of Changes
}

// Head is the part of a Progress that is not in chunks.
type Head struct {
	Floor wire.Offset
	// Reach is above every message that may have been handed over, while attempts
	// are limited. A clean stop saves zero.
	Reach wire.Offset
	// Evicted is a loss that no consumer has been told of.
	Evicted wire.Range
}

// Chunk is a piece of one of a Progress's sets. No Data means an empty piece.
type Chunk struct {
	Set  uint8
	Base wire.Offset
	Data []byte
}

// The numbers of the sets are part of the disk format.
const (
	// SetAcked is the number of the set of acks above the floor.
	SetAcked = iota
	setRetrying
	setHanded
	setFailures // and the digits after it
)

// NewProgress returns that of a subscription that begins at floor.
func NewProgress(floor wire.Offset) *Progress {
	p := new(Progress)
	p.acked.AckBelow(floor)
	p.lastHead = p.Head()
	p.acked.Above().Track()
	p.retrying.Track()
	p.handed.Track()
	return p
}

// LoadProgress returns what was saved as h and the chunks that scan gives, in order.
func LoadProgress(h Head, scan func(load func(Chunk) error) error) (*Progress, error) {
	p := NewProgress(0)
	err := scan(func(c Chunk) error {
		if c.Set >= setFailures+cursor.CountPlanes {
			return fmt.Errorf("%w: unknown set %d in a cursor", wire.ErrCorrupt, c.Set)
		}
		return p.set(c.Set).Load(c.Base, c.Data)
	})
	if err != nil {
		return nil, err
	}
	p.acked.AckBelow(h.Floor)
	p.reach, p.evicted = h.Reach, h.Evicted
	p.lastHead = h
	return p, nil
}

func (p *Progress) set(id uint8) *cursor.Set {
	switch id {
	case SetAcked:
		return p.acked.Above()
	case setRetrying:
		return &p.retrying
	case setHanded:
		return &p.handed
	}
	return p.failures.Plane(int(id - setFailures))
}

// OnlyAcks returns a Progress with p's acks and nothing else, none of it saved yet.
func (p *Progress) OnlyAcks() *Progress {
	q := NewProgress(p.acked.Floor())
	for w := range p.acked.Above().Words(cursor.Everything()) {
		q.acked.AckWord(w)
	}
	return q
}

// Floor returns the lowest unacked offset.
func (p *Progress) Floor() wire.Offset { return p.acked.Floor() }

// Head returns the part of p that is saved whole.
func (p *Progress) Head() Head { return Head{p.acked.Floor(), p.reach, p.evicted} }

// Changes yields the chunks that have changed since the last call. Each one's
// Data is valid until the next is yielded.
func (p *Progress) Changes() iter.Seq[Chunk] {
	return func(yield func(Chunk) bool) {
		p.lastHead = p.Head()
		for id := range uint8(setFailures + len(p.failures.Planes())) {
			for base, data := range p.set(id).Changes() {
				if !yield(Chunk{id, base, data}) {
					return
				}
			}
		}
	}
}

// Compare returns how many messages going from p to next replays, and how many it skips.
func (p *Progress) Compare(next *Progress) (replayed, skipped uint64) {
	return p.acked.Beyond(&next.acked), next.acked.Beyond(&p.acked)
}

// Changed reports whether there is anything to save since the last call of Changes.
func (p *Progress) Changed() bool {
	return p.Head() != p.lastHead || p.acked.Above().Changed() || p.retrying.Changed() || p.handed.Changed() ||
		slices.ContainsFunc(p.failures.Planes(), (*cursor.Set).Changed)
}

// Saved says that h is now durable.
func (d *Dispatcher) Saved(h Head) { d.savedReach = h.Reach }

// Stop detaches every consumer at no cost to what it holds, for a clean shutdown.
// A seek that is waiting for one of them still names it.
func (d *Dispatcher) Stop(now Instant) {
	for len(d.consumers) > 0 {
		c := d.consumers[len(d.consumers)-1]
		if d.Detach(c, now); c.config.Pushed {
			d.ghosts = append(d.ghosts, &Ghost{c.Name(), c.confirmed, Never})
		}
	}
	if d.suspect.Len() == 0 {
		d.progress.reach = 0
	}
}

// begin starts an epoch from p, with nothing in flight.
func (d *Dispatcher) begin(epoch wire.Epoch, p *Progress, waiting *cursor.Set) {
	d.epoch, d.progress, d.savedReach = epoch, p, p.reach
	d.waiting, d.held, d.dying, d.suspect = cursor.Set{}, cursor.Set{}, cursor.Set{}, cursor.Set{}
	d.retries, d.dead, d.keys = nil, nil, keyState{}
	for w := range waiting.Words(wire.Range{First: p.Floor(), End: cursor.Everything().End}) {
		d.waiting.AddWord(w.And(^(p.acked.Bits(w.Base) | p.retrying.Bits(w.Base))))
	}
	for w := range cursor.Words(wire.Range{First: p.Floor(), End: min(p.reach, d.end)}) {
		d.suspect.AddWord(w.And(^p.acked.Bits(w.Base)))
	}
	for w := range p.handed.Words(cursor.Everything()) {
		p.failures.Increment(p.handed.RemoveWord(w))
	}
	d.rescan()
	d.condemnExhausted()
}
