package dispatch

import (
	"fmt"
	"slices"
)

// Endings lists the latest promotions and retirements of a subscription's lanes, which
// are what a [wire.Standing] refers to. It is opaque, but can be sent as JSON.
type Endings struct {
	lanes Lanes // has only endings
}

// MarshalJSON returns the form in which endings are sent.
func (e Endings) MarshalJSON() ([]byte, error) { return e.lanes.MarshalJSON() }

// UnmarshalJSON reads what MarshalJSON writes.
func (e *Endings) UnmarshalJSON(text []byte) error { return e.lanes.UnmarshalJSON(text) }

// Endings returns the endings of ls.
func (ls Lanes) Endings() Endings { return Endings{Lanes{ended: ls.ended, endings: ls.endings}} }

// WithEndings replaces the endings of ls. It changes no lane.
func (ls Lanes) WithEndings(e Endings) Lanes {
	ls.ended, ls.endings = e.lanes.ended, e.lanes.endings
	return ls
}

// Warning returns [wire.ConsumerInfo.Warning] for c. A consumer that was promoted and
// then restarted has lost its standing, and still names its lane. That is harmless until
// the lane is set again: it then joins the new canary, and the base lane has nobody.
func (d *Dispatcher) Warning(c *Consumer) string {
	if c.peers == nil || c.peers == &d.base.consumers || d.base.consumers.members.len() > 0 {
		return ""
	}
	if !slices.Contains(d.config.Lanes.ended, endedLane{c.config.Lane, true}) {
		return ""
	}
	return fmt.Sprintf("lane %q was promoted and has been set again, so this consumer serves the new canary, "+
		"and the base lane has no consumer; if it runs the promoted version, start it with no lane", c.config.Lane)
}
