package dispatch

import (
	"slices"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/wire"
)

// KeyShared mode must keep each key's messages in order while consumers come and
// go. Each key has an owner among the consumers that serve its lane, and a message
// goes to its owner's queue unless the key is blocked.
//
// Ordinarily a key is blocked only while it changes owner: until the previous owner
// has settled the messages of that key that it holds. With StrictOrder every key is
// blocked by its oldest unacked message, so that only one is out at a time.

const (
	// lookAhead is how many messages may wait in the queues and blocks of one lane's
	// consumers. It bounds the memory spent on reading past a slow consumer or a
	// blocked key.
	lookAhead = 1 << 20
	// maxBlockedKeys bounds the keys that StrictOrder blocks ahead of their delivery.
	maxBlockedKeys = 1 << 17
	// keySlots is how finely keys are divided among owners.
	keySlots = 1 << 13
)

// laneKey is a key's hash within a lane. Order is kept for each lane by itself.
type laneKey struct {
	lane *lane
	key  uint64
}

// keyBlock holds back the messages of one key.
type keyBlock struct {
	// offset is a message that the others wait for.
	offset wire.Offset
	// inFlight counts the key's messages that previous owners still hold. StrictOrder
	// does not use it.
	inFlight int
	// holder is the previous owner that has all of those, or nil.
	holder *Consumer
	// blocked is the messages that wait, in order.
	blocked []wire.Offset
}

// keyState is the dispatcher's state for KeyShared mode.
type keyState struct {
	// inFlight has the key of each message in flight, without StrictOrder.
	inFlight inflightKeys
	// blocking has the key that each message blocks, with StrictOrder.
	blocking map[wire.Offset]laneKey
	blocks   map[laneKey]*keyBlock
	// ownersChanged says that blocks and queues are out of date, until rebalance runs.
	ownersChanged bool
}

// lookAheadSpent reports whether lc has looked as far ahead as it may.
func (d *Dispatcher) lookAheadSpent(lc *laneConsumers) bool {
	if d.config.Options.Mode != wire.KeyShared {
		return false
	}
	passed, blocks := lc.queued, 0
	for _, l := range lc.lanes {
		passed, blocks = passed+l.blocked, blocks+l.blockedKeys
	}
	return passed >= lookAhead || blocks >= maxBlockedKeys && d.config.Options.StrictOrder
}

// assignable returns the offset below which l's keyed messages may be assigned to
// owners. Messages that were assigned before and have come back always may, even
// with the look-ahead spent, since they can be what the others wait for.
func (d *Dispatcher) assignable(l *lane) wire.Offset {
	if l.keyed.Len() > 0 && d.lookAheadSpent(l.servedBy) {
		return l.assignedEnd
	}
	return d.end
}

// assignKeys moves the keyed messages of w, in the lanes that lc serves, to their
// owners' queues or behind their keys' blocks.
func (d *Dispatcher) assignKeys(lc *laneConsumers, w *Window) {
	for _, l := range lc.lanes {
		within := wire.Range{First: w.Offsets.First, End: min(w.Offsets.End, d.assignable(l))}
		for word := range l.keyed.Words(within) {
			l.assignedEnd = max(l.assignedEnd, word.Last()+1)
			for o := range l.keyed.RemoveWord(word).Offsets() {
				key := w.route(o).key
				if d.keys.admit(d, laneKey{l, key}, o) {
					owner := lc.owner(key)
					owner.queue.AddWord(cursor.WordOf(o))
					lc.queued++
					if owner.idle {
						d.wake(owner)
					}
				}
			}
		}
	}
}

// admit reports whether the message at o may go to its key's owner now. If not, the
// message comes back when its key is unblocked or its retry is due.
func (ks *keyState) admit(d *Dispatcher, lk laneKey, o wire.Offset) bool {
	strict := d.config.Options.StrictOrder
	if !strict && len(ks.blocks) == 0 {
		return true
	}
	if old, ok := ks.blocking[o]; ok && old != lk { // a new canary has moved it to a draining lane
		ks.passBlockOn(d, o)
	}
	p := ks.blocks[lk]
	switch {
	case p == nil && !strict:
		return true
	case p == nil:
		ks.block(lk, o)
		ks.blocking[o] = lk
	case !strict || p.offset != o:
		if i, found := slices.BinarySearch(p.blocked, o); !found {
			p.blocked = slices.Insert(p.blocked, i, o)
			lk.lane.blocked++
		}
		return false
	}
	return !d.progress.retrying.Contains(o)
}

// block blocks a key behind the message at o.
func (ks *keyState) block(lk laneKey, o wire.Offset) *keyBlock {
	if ks.blocks == nil {
		ks.blocks, ks.blocking = make(map[laneKey]*keyBlock), make(map[wire.Offset]laneKey)
	}
	p := &keyBlock{offset: o}
	ks.blocks[lk] = p
	lk.lane.blockedKeys++
	return p
}

// unblock removes a block, and sends the messages behind it to be sorted again.
func (ks *keyState) unblock(d *Dispatcher, lk laneKey, p *keyBlock) {
	for _, o := range p.blocked {
		w := cursor.WordOf(o)
		d.makeDeliverable(w.And(^d.unavailable(w.Base)))
	}
	lk.lane.blocked -= len(p.blocked)
	lk.lane.blockedKeys--
	delete(ks.blocks, lk)
}

// passBlockOn ends the StrictOrder block by the message at o, if there is one. The key's
// next available message becomes deliverable, and blocks the rest in turn.
func (ks *keyState) passBlockOn(d *Dispatcher, o wire.Offset) {
	lk, ok := ks.blocking[o]
	if !ok {
		return
	}
	delete(ks.blocking, o)
	p := ks.blocks[lk]
	for len(p.blocked) > 0 {
		p.offset, p.blocked = p.blocked[0], p.blocked[1:]
		lk.lane.blocked--
		if w := cursor.WordOf(p.offset); w.Bits&d.unavailable(w.Base) == 0 {
			ks.blocking[p.offset] = lk
			d.makeDeliverable(w)
			return
		}
	}
	ks.unblock(d, lk, p)
}

// delivered records the keys of messages of w that have been put in flight.
func (ks *keyState) delivered(d *Dispatcher, w *Window, word cursor.Word) {
	if word.Bits != 0 && !d.config.Options.StrictOrder {
		ks.inFlight.add(w, word)
	}
}

// leftFlight forgets the keys of f's messages, and unblocks each key of which a
// previous owner now holds nothing.
func (ks *keyState) leftFlight(d *Dispatcher, f *inflightWord) {
	if len(ks.blocks) > 0 && !ks.ownersChanged && !d.config.Options.StrictOrder {
		for o := range f.Offsets() {
			lk := laneKey{f.lane, ks.inFlight.key(o)}
			if p := ks.blocks[lk]; p != nil {
				p.inFlight--
				if p.inFlight == 0 {
					ks.unblock(d, lk, p)
				}
			}
		}
	}
	ks.inFlight.remove(f.Word)
}

// acked passes on the blocks by w's messages, which have been acked.
func (ks *keyState) acked(d *Dispatcher, w cursor.Word) {
	if len(ks.blocking) > 0 {
		for o := range w.Offsets() {
			ks.passBlockOn(d, o)
		}
	}
}

// ackedRange is acked for a range. The range may be huge, so it walks the range or
// the blocks, whichever is smaller.
func (ks *keyState) ackedRange(d *Dispatcher, r wire.Range) {
	if r.Len() <= uint64(len(ks.blocking)) {
		for w := range cursor.Words(r) {
			ks.acked(d, w)
		}
		return
	}
	for o := range ks.blocking {
		if r.Contains(o) {
			ks.passBlockOn(d, o)
		}
	}
}

// rescan forgets all that sorting from the floor will find again.
func (ks *keyState) rescan(d *Dispatcher) {
	for _, l := range d.lanes {
		l.blocked = 0
	}
	for lk, p := range ks.blocks {
		p.blocked = nil
		if !d.config.Options.StrictOrder || !d.inFlight.Contains(p.offset) && !d.pendingDeadLetters.Contains(p.offset) {
			delete(ks.blocking, p.offset)
			ks.unblock(d, lk, p)
		}
	}
	ks.ownersChanged = true
}

// rebalance brings queues and blocks up to date after a change of owners: it
// empties the queues, and blocks each key that is in flight to a consumer that is
// not its owner. It is put off until somebody wants a message, so that many
// consumers joining at once pay for it once.
func (ks *keyState) rebalance(d *Dispatcher) {
	if !ks.ownersChanged {
		return
	}
	ks.ownersChanged = false
	if d.config.Options.Mode != wire.KeyShared {
		return
	}
	for _, c := range d.consumers.all() {
		d.emptyQueue(c)
		c.awaited = nil
	}
	if d.config.Options.StrictOrder {
		return
	}
	for lk, p := range ks.blocks {
		ks.unblock(d, lk, p)
	}
	for _, c := range d.consumers.all() {
		for _, f := range c.unsettled.all() {
			for o := range f.Offsets() {
				lk := laneKey{f.lane, ks.inFlight.key(o)}
				if lk.key != 0 {
					ks.blockUnlessOwner(c, lk, o)
				}
			}
		}
	}
}

// blockUnlessOwner blocks a key behind the message at o, which holder has in flight,
// unless holder owns the key.
func (ks *keyState) blockUnlessOwner(holder *Consumer, lk laneKey, o wire.Offset) {
	owner := lk.lane.servedBy.owner(lk.key)
	if owner == holder {
		return
	}
	p := ks.blocks[lk]
	if p == nil {
		p = ks.block(lk, o)
		p.holder = holder
		if owner != nil {
			owner.awaited = append(owner.awaited, lk)
		}
	}
	if p.holder != holder {
		p.holder = nil
	}
	p.inFlight++
}

// joined gives c, which is new in lc, the key slots that it wins.
func (ks *keyState) joined(lc *laneConsumers, c *Consumer) {
	ks.ownersChanged = true
	for slot, owner := range lc.owners {
		if owner == nil || owner.peers != lc {
			lc.owners[slot] = nil
		} else if c.weight(uint64(slot)) >= owner.weight(uint64(slot)) {
			lc.owners[slot] = c
		}
	}
}

// left passes on the keys of c, which has left lc. No other key changes its owner, so if
// c holds nothing, no new block is needed and a rebalance can be spared. That keeps the
// cost of leaving apart from the number of consumers.
func (ks *keyState) left(d *Dispatcher, lc *laneConsumers, c *Consumer) {
	awaited := c.awaited
	c.awaited = nil
	if lc.members.len() == 0 {
		lc.owners = nil
	}
	if ks.ownersChanged || c.inFlight > 0 || lc.members.len() == 0 {
		ks.ownersChanged = true
		return
	}
	for _, lk := range awaited {
		p := ks.blocks[lk]
		if p == nil {
			continue
		}
		if owner := lc.owner(lk.key); owner == p.holder {
			ks.unblock(d, lk, p)
		} else {
			owner.awaited = append(owner.awaited, lk)
		}
	}
}

// emptyQueue sends the messages in c's queue to be sorted again.
func (d *Dispatcher) emptyQueue(c *Consumer) {
	if c.queue.Len() > 0 {
		c.peers.queued -= int(c.queue.Len())
		c.queue.MoveTo(&d.unsorted)
	}
}

// owner returns the member that gets the messages of a key, or nil if there is no
// member. It picks by rendezvous hashing, so that a consumer that comes or goes
// moves only its own share of the keys.
func (lc *laneConsumers) owner(key uint64) *Consumer {
	if lc == nil || lc.members.len() == 0 {
		return nil
	}
	if lc.members.len() == 1 {
		return lc.members.all()[0]
	}
	if lc.owners == nil {
		lc.owners = make([]*Consumer, keySlots)
	}
	// The low bits chose the partition, so here they may all be the same.
	slot := key >> 32 % keySlots
	if known := lc.owners[slot]; known == nil || known.peers != lc {
		var best uint64
		for _, c := range lc.members.items { // with some that have left, since all would cost a pass of its own
			if weight := c.weight(slot); weight >= best && c.peers == lc {
				lc.owners[slot], best = c, weight
			}
		}
	}
	return lc.owners[slot]
}

// weight is c's claim to a key slot. The member with the highest owns the slot.
func (c *Consumer) weight(slot uint64) uint64 { return splitMix64(c.id*keySlots + slot) }

// splitMix64 is the output function of the SplitMix64 generator.
func splitMix64(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
