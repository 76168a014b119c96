package dispatch

import (
	"cmp"
	"slices"

	"github.com/reel/reel/wire"
)

// A remote consumer prefetches many messages, since a round trip for each would be too
// slow for quick ones. But nobody knows beforehand which are quick, and slow ones must
// not wait in one consumer's queue while another has nothing to do. Shared mode
// therefore has three rules, none of which depends on how long a message takes:
//
//  1. Messages go first to the consumers with the greatest need (outneeded).
//  2. A consumer takes no more than an even part of what is there, while others have
//     nothing (evenPart).
//  3. When a consumer waits and nothing is left, those that have prefetched the most
//     are asked to give some back (Reclaim).
//
// Only its consumer knows whether a prefetched message has been begun, so the
// dispatcher asks for messages and never takes them. They come back by an ordinary
// Release, which costs no attempt and is subject to the seek fence.

// need is how badly a consumer needs messages. It is needNone outside Shared mode, and
// for a consumer that has no room or lacks its lane's best priority.
type need uint8

const (
	needNone   need = iota // it would only prefetch more
	needSoon               // it holds nothing, but its application has not asked for more
	needNow                // its application is waiting
	needLevels = iota
)

// needOf works out c's need. A consumer that cannot say when its application waits is
// taken to wait whenever it holds nothing.
func (d *Dispatcher) needOf(c *Consumer) need {
	switch {
	case !c.asking || c.room() == 0 || c.config.Priority != c.peers.bestPriority:
		return needNone
	case !c.config.Pushed || c.wants:
		return needNow
	case c.inFlight > 0:
		return needNone
	case c.config.Reclaimable:
		return needSoon
	}
	return needNow
}

// updateNeed must be called after a change in anything that needOf reads.
func (d *Dispatcher) updateNeed(c *Consumer) {
	if d.config.Options.Mode == wire.Shared && c.peers != nil {
		c.peers.setNeed(c, d.needOf(c))
	}
}

// setNeed records the need of a member, and moves it to that need's idle list.
func (lc *laneConsumers) setNeed(c *Consumer, n need) {
	if n == c.need {
		return
	}
	idle := c.idle
	lc.removeIdle(c)
	lc.inNeed[c.need]--
	lc.inNeed[n]++
	c.need = n
	if idle {
		lc.addIdle(c)
	}
}

// outneeded reports whether one of c's peers has a greater need than c.
func (c *Consumer) outneeded() bool {
	return c.need < needNow && c.peers.inNeed[needNow] > 0 || c.need < needSoon && c.peers.inNeed[needSoon] > 0
}

// evenPart returns the most messages that c may take at once, so that as many are left
// for each of its peers in need. Messages that are not sorted yet all count.
func (d *Dispatcher) evenPart(c *Consumer) int {
	takers := uint64(c.peers.inNeed[needSoon] + c.peers.inNeed[needNow])
	if takers < 2 {
		return wire.Unlimited
	}
	available := uint64(d.end-min(d.next, d.end)) + d.unsorted.Len()
	for _, l := range c.peers.lanes {
		available += l.ready.Len()
	}
	return int(min((available+takers-1)/takers, wire.Unlimited))
}

// Want says that the application behind a prefetching consumer is waiting for a message.
// That holds until the consumer's next delivery. The consumer must report its hand-overs
// first: if it still seems to have prefetched messages, they are on their way to it, and
// Want does nothing.
func (d *Dispatcher) Want(c *Consumer) {
	if c.prefetched == 0 {
		c.wants, c.overstocked = true, false
		d.roomChanged(c)
		d.considerReclaim()
	}
}

// considerReclaim must be called when a consumer may have begun to wait while another
// has prefetched messages.
func (d *Dispatcher) considerReclaim() {
	if d.reclaimables > 0 && d.consumers.len() > 1 && d.config.Options.Mode == wire.Shared {
		d.reclaimDue = true
	}
}

// ReclaimDue reports whether [Dispatcher.Reclaim] may have something to do. The caller
// should let a moment pass first, in which quick consumers use up what they have.
func (d *Dispatcher) ReclaimDue() bool { return d.reclaimDue }

// Reclaim picks the consumers that should give back prefetched messages for the sake
// of those that wait, and wakes them to call [Dispatcher.TakeReclaim].
func (d *Dispatcher) Reclaim() {
	d.reclaimDue = false
	if d.fenced || d.config.Paused {
		return
	}
	for _, l := range d.lanes {
		if l.consumers.idle[needNow].first != nil {
			d.reclaimAmong(&l.consumers)
		}
	}
}

// reclaimAmong picks one holder for each member of lc that waits, those with the most
// first, and asks for enough to leave them all even.
func (d *Dispatcher) reclaimAmong(lc *laneConsumers) {
	var holders []*Consumer
	for _, c := range lc.members.all() {
		if c.config.Reclaimable && c.prefetched > 0 && !c.reclaiming {
			holders = append(holders, c)
		}
	}
	slices.SortStableFunc(holders, func(a, b *Consumer) int { return cmp.Compare(b.prefetched, a.prefetched) })
	waiting, total := lc.inNeed[needNow], 0
	holders = holders[:min(len(holders), waiting)]
	for _, c := range holders {
		total += c.prefetched
	}
	keep := total / (len(holders) + waiting)
	for _, c := range holders {
		if c.prefetched > keep {
			c.reclaiming, c.overstocked, c.reclaim = true, true, c.prefetched-keep
			d.wake(c)
			d.reclaimDue = true // if it does not answer, the next round asks another
		}
	}
}

// TakeReclaim returns how many prefetched messages c has yet to be asked for, if any.
// It should release up to that many, and the caller then calls [Dispatcher.Reclaimed].
func (d *Dispatcher) TakeReclaim(c *Consumer) int {
	n := c.reclaim
	c.reclaim = 0
	return n
}

// Reclaimed says that c has released what it will, so that it can be asked again.
func (d *Dispatcher) Reclaimed(c *Consumer) {
	c.reclaiming = false
	d.considerReclaim()
}
