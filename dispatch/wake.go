package dispatch

import "github.com/reel/reel/wire"

// A consumer that finds nothing to take is idle or full until it is woken. New
// work wakes one idle consumer for each lane that has some, and each take wakes
// the next, so that an event costs the same however many consumers sleep.

// sleep records that c found nothing to take.
func (d *Dispatcher) sleep(c *Consumer) {
	if c.full = c.room() == 0; c.full || c.crew == nil {
		c.crew.unlink(c)
	} else if !c.idle {
		c.crew.link(c)
	}
}

func (d *Dispatcher) wake(c *Consumer) {
	c.crew.unlink(c)
	c.full = false
	d.woken = append(d.woken, c)
}

// roomChanged follows a change in what c holds, or may hold.
func (d *Dispatcher) roomChanged(c *Consumer) {
	if c.full || c.idle {
		d.sleep(c)
		if c.idle && c.queue.Len() > 0 {
			d.wake(c)
		}
	}
	d.rouse()
}

// rouse wakes an idle consumer of each crew that has work, and reports whether
// there was one. Unsorted messages are work for any one crew.
func (d *Dispatcher) rouse() bool {
	had := len(d.woken)
	for _, l := range d.lanes {
		if l.crew.firstIdle == nil {
			continue
		}
		c := d.nextInLine(&l.crew)
		if c == nil {
			continue
		}
		if _, ok := d.peek(c); ok {
			d.wake(c)
		}
	}
	return len(d.woken) > had
}

// Hungry reports whether an append could wake a consumer.
func (d *Dispatcher) Hungry() bool {
	for _, l := range d.lanes {
		if l.crew.firstIdle != nil && d.nextInLine(&l.crew) != nil {
			return !d.config.Paused
		}
	}
	return false
}

// nextInLine returns the idle member of k that should get its next message.
func (d *Dispatcher) nextInLine(k *crew) *Consumer {
	if d.ordered() {
		if k.active.idle {
			return k.active
		}
		return nil
	}
	best := k.firstIdle
	for c := best.next; k.ranked && c != nil; c = c.next {
		if c.config.Priority < best.config.Priority {
			best = c
		}
	}
	return best
}

// outranked reports whether a consumer of better priority than c wants messages.
func (d *Dispatcher) outranked(c *Consumer) bool {
	if !c.crew.ranked || d.config.Options.Mode != wire.Shared {
		return false
	}
	for _, other := range c.crew.members {
		if other.config.Priority < c.config.Priority && other.room() > 0 && (other.config.Pushed || other.asking) {
			return true
		}
	}
	return false
}

// Leave says that a pulling consumer has stopped asking without having taken
// anything. If it had been woken, another must be.
func (d *Dispatcher) Leave(c *Consumer) {
	c.crew.unlink(c)
	c.asking, c.full = false, false
	d.rouse()
}

func (k *crew) link(c *Consumer) {
	c.idle, c.prev, c.next = true, k.lastIdle, nil
	if k.lastIdle != nil {
		k.lastIdle.next = c
	} else {
		k.firstIdle = c
	}
	k.lastIdle = c
}

func (k *crew) unlink(c *Consumer) {
	if !c.idle {
		return
	}
	if c.prev != nil {
		c.prev.next = c.next
	} else {
		k.firstIdle = c.next
	}
	if c.next != nil {
		c.next.prev = c.prev
	} else {
		k.lastIdle = c.prev
	}
	c.idle, c.prev, c.next = false, nil, nil
}
