package dispatch

import (
	"slices"
	"time"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/wire"
)

// Fence stops dispatch for a seek. Acks still count until the seek is applied.
func (d *Dispatcher) Fence() { d.fenced = true }

// Seek begins the epoch of r, which has been committed, from p. It forgets what
// was in flight or awaiting a retry, and owes every consumer the reset.
func (d *Dispatcher) Seek(r wire.Reset, p *Progress, waiting *cursor.Set) {
	for _, c := range d.consumers {
		c.restart()
		c.reset, c.evicted = c.reset.Then(r), wire.Range{}
		if !c.config.Pushed {
			c.confirmed = r.Epoch // it has no queue of its own to empty
		}
	}
	for _, l := range d.lanes {
		l.inFlight, l.pins = 0, 0
	}
	d.begin(r.Epoch, p, waiting)
}

// Unfence lets dispatch go on, whether or not there was a seek.
func (d *Dispatcher) Unfence() {
	d.fenced = false
	for _, c := range d.consumers {
		d.wake(c)
	}
}

// TakeReset returns the reset that c is owed, if any. It must be passed on
// before any message that c takes afterwards.
func (d *Dispatcher) TakeReset(c *Consumer) (wire.Reset, bool) {
	r := c.reset
	c.reset = wire.Reset{}
	return r, r.Epoch != 0
}

// ReturnReset puts back a reset that could not be passed on.
func (d *Dispatcher) ReturnReset(c *Consumer, r wire.Reset) { c.reset = r.Then(c.reset) }

// Confirm says that c will hand out nothing from before epoch e. Only the
// engine issues epochs, so one that has not begun confirms nothing.
func (d *Dispatcher) Confirm(c *Consumer, e wire.Epoch) {
	if e <= d.epoch {
		c.confirmed = max(c.confirmed, e)
	}
}

// Ghost is a lost consumer that may be handing out what it had prefetched.
type Ghost struct {
	name      string
	confirmed wire.Epoch
	until     Instant
}

// Lose detaches a consumer that has vanished. What its application held costs an
// attempt, and seeks cannot count on it until its lease ends.
func (d *Dispatcher) Lose(c *Consumer, lease time.Duration, now Instant) *Ghost {
	for _, f := range d.takeBack(c, cursor.Everything(), inPass(wire.AnyPass)) {
		if d.config.Options.MaxAttempts > 0 {
			d.suspect.AddWord(f.Word) // seen or not: the report may have died with it
		}
		if f.seen {
			d.fail(f.Word, 0, "its consumer was lost")
		} else {
			d.requeue(f.Word)
		}
	}
	d.Detach(c, now)
	g := &Ghost{c.Name(), c.confirmed, now.add(lease)}
	d.ghosts = append(slices.DeleteFunc(d.ghosts, func(g *Ghost) bool { return g.until <= now }), g)
	return g
}

// Dismiss ends a ghost's lease early.
func (g *Ghost) Dismiss() { g.until = 0 }

// Unconfirmed names the consumers that may still hand out messages from before
// epoch e, and returns when the first of their leases ends.
func (d *Dispatcher) Unconfirmed(e wire.Epoch, now Instant) (names []string, next Instant) {
	for _, c := range d.consumers {
		if c.confirmed < e {
			names = append(names, c.Name())
		}
	}
	next = Never
	for _, g := range d.ghosts {
		if g.confirmed < e && now < g.until {
			names, next = append(names, g.name), min(next, g.until)
		}
	}
	return names, next
}
