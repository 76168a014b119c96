package dispatch

import (
	"cmp"
	"maps"
	"slices"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/wire"
)

// lane is the messages of one lane that wait for a consumer.
type lane struct {
	name    string
	crew    crew  // its own consumers
	servers *crew // those that get its messages now, if any do
	state   laneState
	vacated Instant // when its last consumer left, or it was loaded

	ready, keyed cursor.Set
	frontier     wire.Offset // above every keyed message that has been assigned
	parked, pins int

	inFlight  int
	holder    *Consumer // of all that is in flight, in a mode with one active consumer
	fallbacks uint64
}

type laneState string

const (
	served      laneState = "served"
	held        laneState = "held"
	inGrace     laneState = "grace"
	fallingBack laneState = "falling back"
	promoted    laneState = "promoted"
	retired     laneState = "retired"
)

// overflowLane holds the messages of all the lanes that nobody has set or
// served, once there are too many to keep apart. It is not a legal name.
const overflowLane = "\x00"

// crew is the consumers of one lane.
type crew struct {
	members []*Consumer // in order of arrival
	lanes   []*lane     // that it serves
	active  *Consumer
	ranked  bool // not all members have the same priority

	firstIdle, lastIdle *Consumer

	owners []*Consumer // by key slot, filled in on demand
	queued int
}

// laneFor returns the lane for a message.
func (d *Dispatcher) laneFor(name string) *lane {
	if name == "" {
		return d.base
	}
	if l := d.named[name]; l != nil {
		return l
	}
	if !isFormer(name) {
		if l := d.named[overflowLane]; l != nil {
			return l
		}
		if len(d.named) >= len(d.config.Lanes.named)+wire.MaxLanes {
			name = overflowLane
		}
	}
	l := d.addLane(name, 0)
	if l.servers, l.state = d.serversOf(l, 0); l.servers != nil {
		l.servers.lanes = append(l.servers.lanes, l)
	}
	return l
}

func (d *Dispatcher) addLane(name string, now Instant) *lane {
	l := &lane{name: name, vacated: now}
	if overflow := d.named[overflowLane]; overflow != nil && !isFormer(name) {
		d.rescan() // it may have some of this lane's messages
	}
	d.named[name], d.lanes = l, append(d.lanes, l)
	return l
}

func (d *Dispatcher) policyOf(l *lane) wire.LanePolicy {
	return cmp.Or(d.config.Lanes.named[l.name].Policy, d.config.Options.LanePolicy)
}

// serversOf returns who gets l's messages now, and why.
func (d *Dispatcher) serversOf(l *lane, now Instant) (*crew, laneState) {
	record := d.config.Lanes.named[l.name]
	switch {
	case l == d.base || isFormer(l.name):
		return &d.base.crew, served
	case record.Ending == endPromoted:
		return &d.base.crew, promoted
	case record.Ending != endNone:
		return &d.base.crew, retired
	case len(l.crew.members) > 0:
		return &l.crew, served
	case d.policyOf(l) == wire.Hold:
		return nil, held
	}
	if end := l.vacated.add(d.config.Options.LaneGrace); record.Served && now < end {
		d.deadline = min(d.deadline, end)
		return nil, inGrace
	}
	return &d.base.crew, fallingBack
}

// regroup brings lanes and crews in line with the settings and the time.
func (d *Dispatcher) regroup(now Instant) {
	for _, name := range slices.Sorted(maps.Keys(d.config.Lanes.named)) {
		if name != "" && d.named[name] == nil {
			d.addLane(name, now)
		}
	}
	// The active consumer of a lane that is promoted keeps its role.
	leaders := slices.DeleteFunc(slices.Clone(d.consumers), func(c *Consumer) bool { return c.crew == nil || c.crew.active != c })
	for _, c := range d.consumers {
		d.enlist(c, now)
	}
	for _, c := range leaders {
		if c.crew != nil {
			c.crew.active = c
		}
	}
	d.reassign(now)
	for _, c := range d.consumers {
		if c.idle && c.queue.Len() > 0 { // as after a pause
			d.wake(c)
		}
	}
}

// reassign decides anew which crew serves each lane.
func (d *Dispatcher) reassign(now Instant) {
	for _, l := range d.lanes {
		l.crew.lanes = l.crew.lanes[:0]
	}
	for _, l := range d.lanes {
		old := l.servers
		if l.servers, l.state = d.serversOf(l, now); l.servers != nil {
			l.servers.lanes = append(l.servers.lanes, l)
		}
		d.keys.stale = d.keys.stale || l.servers != old
	}
	d.rouse()
}

// enlist puts c in the crew that its standing calls for.
func (d *Dispatcher) enlist(c *Consumer, now Instant) {
	c.standing = d.config.Lanes.advance(c.config.Lane, c.standing)
	var k *crew
	switch name, serves := homeOf(c.config.Lane, c.standing); {
	case serves && name == "":
		k = &d.base.crew
	case serves && d.named[name] == nil:
		k = &d.addLane(name, now).crew
	case serves:
		k = &d.named[name].crew
	}
	if k == c.crew {
		return
	}
	d.dismiss(c, now)
	if c.crew = k; k != nil {
		k.members = append(k.members, c)
		d.crewChanged(k)
	}
	d.wake(c)
}

// dismiss takes c out of its crew.
func (d *Dispatcher) dismiss(c *Consumer, now Instant) {
	k := c.crew
	if k == nil {
		return
	}
	d.emptyQueue(c)
	k.unlink(c)
	k.members = slices.DeleteFunc(k.members, func(other *Consumer) bool { return other == c })
	if c.crew = nil; k.active == c {
		k.active = nil
	}
	if l := d.named[c.config.Lane]; l != nil && k == &l.crew {
		l.vacated = now
	}
	d.crewChanged(k)
}

func (d *Dispatcher) crewChanged(k *crew) {
	k.owners, d.keys.stale = nil, true
	if len(k.members) == 0 {
		return
	}
	best := slices.MinFunc(k.members, func(a, b *Consumer) int { return cmp.Compare(a.config.Priority, b.config.Priority) })
	k.ranked = slices.ContainsFunc(k.members, func(c *Consumer) bool { return c.config.Priority != best.config.Priority })
	if k.active == nil {
		k.active = best
		d.wake(best)
	}
}

// Vacant reports whether a lane has no consumers, and is not waiting for any.
func (d *Dispatcher) Vacant(name string) bool {
	l := d.named[name]
	return l == nil || len(l.crew.members) == 0 && l.state != inGrace
}
