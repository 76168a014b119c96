package dispatch

import (
	"slices"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/wire"
)

// In KeyShared mode each key has an owner among the consumers that serve its
// lane, and a message goes to its owner's queue unless the key is pinned.
//
// Ordinarily a key is pinned only while it changes owner: until the last owner
// has settled what it holds of it. With StrictOrder every key is pinned by its
// oldest unacked message.

const (
	// lookAhead is how many messages a crew may pass over for consumers that have
	// no room and keys that are pinned.
	lookAhead = 1 << 20
	// maxPins bounds the keys that are pinned ahead of their delivery.
	maxPins = 1 << 17
	// keySlots is how finely keys are divided among owners.
	keySlots = 1 << 13
)

type laneKey struct {
	lane *lane
	key  uint64
}

type pin struct {
	offset wire.Offset   // a message in the way
	holds  int           // how many are, without StrictOrder
	parked []wire.Offset // in order
}

type keyState struct {
	inFlight flyingKeys              // without StrictOrder
	pinning  map[wire.Offset]laneKey // with it
	pins     map[laneKey]*pin
	stale    bool // owners have changed since pins and queues were made
}

// overBudget reports whether k has looked as far ahead as it may.
func (d *Dispatcher) overBudget(k *crew) bool {
	if d.config.Options.Mode != wire.KeyShared {
		return false
	}
	passed, pins := k.queued, 0
	for _, l := range k.lanes {
		passed, pins = passed+l.parked, pins+l.pins
	}
	return passed >= lookAhead || pins >= maxPins && d.config.Options.StrictOrder
}

// assignable returns the offset below which l's keyed messages may be assigned.
// Those that come back always may, since they can be what the others wait for.
func (d *Dispatcher) assignable(l *lane) wire.Offset {
	if l.keyed.Len() > 0 && d.overBudget(l.servers) {
		return l.frontier
	}
	return d.end
}

// assign moves the keyed messages of w that k serves to queues or pins.
func (d *Dispatcher) assign(k *crew, w *Window) {
	for _, l := range k.lanes {
		within := wire.Range{First: w.Offsets.First, End: min(w.Offsets.End, d.assignable(l))}
		for word := range l.keyed.Words(within) {
			l.frontier = max(l.frontier, word.Last()+1)
			for o := range l.keyed.RemoveWord(word).Offsets() {
				key := w.route(o).key
				if d.keys.admit(d, laneKey{l, key}, o) {
					owner := k.owner(key)
					owner.queue.AddWord(cursor.WordOf(o))
					if k.queued++; owner.idle {
						d.wake(owner)
					}
				}
			}
		}
	}
}

// admit reports whether the message at o may go to its key's owner now, and
// otherwise arranges for it to come back.
func (ks *keyState) admit(d *Dispatcher, lk laneKey, o wire.Offset) bool {
	strict := d.config.Options.StrictOrder
	if !strict && len(ks.pins) == 0 {
		return true
	}
	if old, ok := ks.pinning[o]; ok && old != lk { // its lane was set anew
		ks.passOn(d, o)
	}
	p := ks.pins[lk]
	switch {
	case p == nil && !strict:
		return true
	case p == nil:
		ks.pin(lk, o)
		ks.pinning[o] = lk
	case !strict || p.offset != o:
		if i, found := slices.BinarySearch(p.parked, o); !found {
			p.parked = slices.Insert(p.parked, i, o)
			lk.lane.parked++
		}
		return false
	}
	return !d.progress.retrying.Contains(o)
}

func (ks *keyState) pin(lk laneKey, o wire.Offset) *pin {
	if ks.pins == nil {
		ks.pins, ks.pinning = make(map[laneKey]*pin), make(map[wire.Offset]laneKey)
	}
	p := &pin{offset: o}
	ks.pins[lk] = p
	lk.lane.pins++
	return p
}

// unpin removes a pin, and sends what it parked to be sorted again.
func (ks *keyState) unpin(d *Dispatcher, lk laneKey, p *pin) {
	for _, o := range p.parked {
		w := cursor.WordOf(o)
		d.giveBack(w.And(^d.unavailable(w.Base)))
	}
	lk.lane.parked -= len(p.parked)
	lk.lane.pins--
	delete(ks.pins, lk)
}

// passOn gives the strict pin of the message at o, if it has one, to the next in line.
func (ks *keyState) passOn(d *Dispatcher, o wire.Offset) {
	lk, ok := ks.pinning[o]
	if !ok {
		return
	}
	delete(ks.pinning, o)
	p := ks.pins[lk]
	for len(p.parked) > 0 {
		p.offset, p.parked = p.parked[0], p.parked[1:]
		lk.lane.parked--
		if w := cursor.WordOf(p.offset); w.Bits&d.unavailable(w.Base) == 0 {
			ks.pinning[p.offset] = lk
			d.giveBack(w)
			return
		}
	}
	ks.unpin(d, lk, p)
}

// launched follows the delivery of keyed messages of w.
func (ks *keyState) launched(d *Dispatcher, w *Window, word cursor.Word) {
	if word.Bits != 0 && !d.config.Options.StrictOrder {
		ks.inFlight.add(w, word)
	}
}

func (ks *keyState) landed(d *Dispatcher, f *flight) {
	if len(ks.pins) > 0 && !ks.stale && !d.config.Options.StrictOrder {
		for o := range f.Offsets() {
			lk := laneKey{f.lane, ks.inFlight.key(o)}
			if p := ks.pins[lk]; p != nil {
				if p.holds--; p.holds == 0 {
					ks.unpin(d, lk, p)
				}
			}
		}
	}
	ks.inFlight.remove(f.Word)
}

// done follows the ack of w's messages.
func (ks *keyState) done(d *Dispatcher, w cursor.Word) {
	if len(ks.pinning) > 0 {
		for o := range w.Offsets() {
			ks.passOn(d, o)
		}
	}
}

// finished follows the ack of r's messages, which may be very many.
func (ks *keyState) finished(d *Dispatcher, r wire.Range) {
	if r.Len() <= uint64(len(ks.pinning)) {
		for w := range cursor.Words(r) {
			ks.done(d, w)
		}
		return
	}
	for o := range ks.pinning {
		if r.Contains(o) {
			ks.passOn(d, o)
		}
	}
}

// rescan forgets all that sorting from the floor will find again.
func (ks *keyState) rescan(d *Dispatcher) {
	for _, l := range d.lanes {
		l.parked = 0
	}
	for lk, p := range ks.pins {
		p.parked = nil
		if !d.config.Options.StrictOrder || !d.held.Contains(p.offset) && !d.dying.Contains(p.offset) {
			delete(ks.pinning, p.offset)
			ks.unpin(d, lk, p)
		}
	}
	ks.stale = true
}

// rebalance follows a change of owners. It is put off until somebody wants a
// message, so that many consumers joining at once pay for it once.
func (ks *keyState) rebalance(d *Dispatcher) {
	if !ks.stale {
		return
	}
	ks.stale = false
	if d.config.Options.Mode != wire.KeyShared {
		return
	}
	for _, c := range d.consumers {
		d.emptyQueue(c)
	}
	if d.config.Options.StrictOrder {
		return
	}
	for lk, p := range ks.pins {
		ks.unpin(d, lk, p)
	}
	for _, c := range d.consumers {
		for _, f := range c.flights.all() {
			for o := range f.Offsets() {
				lk := laneKey{f.lane, ks.inFlight.key(o)}
				if lk.key == 0 || f.lane.servers.owner(lk.key) == c {
					continue
				}
				p := ks.pins[lk]
				if p == nil {
					p = ks.pin(lk, o)
				}
				p.holds++
			}
		}
	}
}

func (d *Dispatcher) emptyQueue(c *Consumer) {
	if c.queue.Len() > 0 {
		c.crew.queued -= int(c.queue.Len())
		c.queue.MoveTo(&d.unsorted)
	}
}

// owner picks by rendezvous hashing, so that a consumer that comes or goes
// moves only its own share of the keys.
func (k *crew) owner(key uint64) *Consumer {
	if k == nil || len(k.members) == 0 {
		return nil
	}
	if len(k.members) == 1 {
		return k.members[0]
	}
	if k.owners == nil {
		k.owners = make([]*Consumer, keySlots)
	}
	// The low bits chose the partition, so here they may all be the same.
	slot := key >> 32 % keySlots
	if k.owners[slot] == nil {
		var best uint64
		for _, c := range k.members {
			if weight := mix(c.id*keySlots + slot); weight >= best {
				k.owners[slot], best = c, weight
			}
		}
	}
	return k.owners[slot]
}

// mix is the output function of the SplitMix64 generator.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
