package dispatch

import "github.com/reel/reel/wire"

// Waking every waiting consumer for each new message would make an append cost more
// the more consumers there are. So a consumer that finds nothing to take is marked
// idle, or full if it has no room. New work wakes one idle consumer for each lane
// that has some, and each Take wakes the next while work remains.

// markWaiting records that c found nothing to take.
func (d *Dispatcher) markWaiting(c *Consumer) {
	c.full = c.room() == 0
	if c.full || c.peers == nil {
		c.peers.removeIdle(c)
	} else if !c.idle {
		c.peers.addIdle(c)
	}
}

// wake lists c for Woken.
func (d *Dispatcher) wake(c *Consumer) {
	c.peers.removeIdle(c)
	c.full = false
	d.woken = append(d.woken, c)
}

// roomChanged must be called after a change in what c holds, or may hold. It moves
// a waiting c between full and idle, and wakes whoever can now take a message.
func (d *Dispatcher) roomChanged(c *Consumer) {
	had := c.need
	d.updateNeed(c)
	if c.need == needNow && had != needNow {
		d.considerReclaim()
	}
	d.moveRole(c.peers)
	if c.full || c.idle {
		d.markWaiting(c)
		if c.idle && c.queue.Len() > 0 {
			d.wake(c)
		}
	}
	d.wakeIdle()
}

// wakeIdle wakes one idle consumer of each lane that has work for it, and reports
// whether it woke any. An unsorted message counts as work for every lane, since its
// own is not known yet.
func (d *Dispatcher) wakeIdle() bool {
	had := len(d.woken)
	for _, l := range d.lanes {
		c := d.nextInLine(&l.consumers)
		if c == nil {
			continue
		}
		if _, ok := d.firstCandidate(c); ok {
			d.wake(c)
		}
	}
	return len(d.woken) > had
}

// Hungry reports whether some consumer is waiting for messages and has room for
// them, so that an append could wake it.
func (d *Dispatcher) Hungry() bool {
	for _, l := range d.lanes {
		if d.nextInLine(&l.consumers) != nil {
			return !d.config.Paused
		}
	}
	return false
}

// nextInLine returns the idle member of lc that should get its next message, if there is
// one: the active one, or else the longest idle of the best priority and greatest need.
func (d *Dispatcher) nextInLine(lc *laneConsumers) *Consumer {
	if d.ordered() {
		if lc.active != nil && lc.active.idle {
			return lc.active
		}
		return nil
	}
	for n := needNow; n > needNone; n-- { // only those of the best priority have a need
		if c := lc.idle[n].first; c != nil {
			return c
		}
	}
	best := lc.idle[needNone].first
	for c := best; c != nil && best.config.Priority != lc.bestPriority; c = c.next {
		if c.config.Priority < best.config.Priority {
			best = c
		}
	}
	return best
}

// outranked reports whether a consumer of better priority than c wants messages.
func (d *Dispatcher) outranked(c *Consumer) bool {
	if c.config.Priority == c.peers.bestPriority || d.config.Options.Mode != wire.Shared {
		return false
	}
	for _, other := range c.peers.members.all() {
		if other.config.Priority < c.config.Priority && other.room() > 0 && (other.config.Pushed || other.asking) {
			return true
		}
	}
	return false
}

// Leave says that a consumer that is not pushed has stopped waiting without having
// taken anything, as when its receive call is cancelled. If it had been woken for a
// message, another consumer is woken in its place.
func (d *Dispatcher) Leave(c *Consumer) {
	c.peers.removeIdle(c)
	c.asking, c.full = false, false
	d.updateNeed(c)
	d.wakeIdle()
}

// idleList is idle consumers, linked by their prev and next, longest idle first.
type idleList struct{ first, last *Consumer }

// addIdle puts c at the end of the idle list for its need.
func (lc *laneConsumers) addIdle(c *Consumer) {
	list := &lc.idle[c.need]
	c.idle, c.prev, c.next = true, list.last, nil
	if list.last != nil {
		list.last.next = c
	} else {
		list.first = c
	}
	list.last = c
}

// removeIdle takes c out of its idle list, if it is there. lc may be nil if it is
// not.
func (lc *laneConsumers) removeIdle(c *Consumer) {
	if !c.idle {
		return
	}
	list := &lc.idle[c.need]
	if c.prev != nil {
		c.prev.next = c.next
	} else {
		list.first = c.next
	}
	if c.next != nil {
		c.next.prev = c.prev
	} else {
		list.last = c.prev
	}
	c.idle, c.prev, c.next = false, nil, nil
}
