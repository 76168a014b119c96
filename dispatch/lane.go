package dispatch

import (
	"cmp"
	"maps"
	"slices"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/wire"
)

// A lane's messages do not always go to its own consumers: the base lane's take
// over when it has none, or when its canary has ended. So this file keeps two
// things apart. Each consumer belongs to one lane (joinLane), and each lane is
// served by one lane's consumers, or by none (assignLanes). canary.go has the
// stored settings from which both are derived.

// lane is the messages of one lane that wait for a consumer.
type lane struct {
	name string
	// consumers is the lane's own consumers.
	consumers laneConsumers
	// servedBy is the consumers that get its messages at present, or nil if the
	// messages are being kept. state says why.
	servedBy    *laneConsumers
	state       laneState
	vacantSince Instant // when its last consumer left, or it was loaded

	// ready and keyed are places of unacked messages: see the package comment.
	ready       cursor.Set
	keyed       cursor.Set
	assignedEnd wire.Offset // above every keyed message that has been assigned
	// blocked counts the messages that wait behind a keyBlock.
	blocked int
	// blockedKeys counts the lane's keyBlocks.
	blockedKeys int

	inFlight  int
	holder    *Consumer // of all that is in flight, in a mode with one active consumer
	fallbacks uint64    // deliveries to base consumers while falling back
}

// laneState says who gets a lane's messages, and why. Its values appear in
// [wire.LaneInfo].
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

// laneConsumers is the consumers that belong to one lane. They share the messages
// of all the lanes that they serve.
type laneConsumers struct {
	members consumerList
	lanes   []*lane // the lanes that they serve

	priorities   map[int]int // how many members have each priority
	bestPriority int

	// These are for Exclusive and Failover mode: see failover.go.
	active      *Consumer // the one that gets messages
	roleChange  roleChange
	partitioned bool // a member has said that the topic has several partitions
	partition   int

	// These have an element for each need.
	idle   [needLevels]idleList
	inNeed [needLevels]int // how many members have it, idle or not

	owners []*Consumer // by key slot, filled in on demand; one that has left counts as none
	queued int         // the messages in all the members' queues
}

// laneFor returns the lane for a message that names one, and creates it if need be.
func (d *Dispatcher) laneFor(name string) *lane {
	if name == "" {
		return d.base
	}
	if l := d.named[name]; l != nil {
		return l
	}
	if !isDraining(name) {
		if l := d.named[overflowLane]; l != nil {
			return l
		}
		if len(d.named) >= len(d.config.Lanes.named)+wire.MaxLanes {
			name = overflowLane
		}
	}
	l := d.addLane(name, 0)
	l.servedBy, l.state = d.whoServes(l, 0)
	if l.servedBy != nil {
		l.servedBy.lanes = append(l.servedBy.lanes, l)
	}
	return l
}

func (d *Dispatcher) addLane(name string, now Instant) *lane {
	l := &lane{name: name, vacantSince: now}
	if overflow := d.named[overflowLane]; overflow != nil && !isDraining(name) {
		d.rescan() // it may have some of this lane's messages
	}
	d.named[name], d.lanes = l, append(d.lanes, l)
	return l
}

func (d *Dispatcher) policyOf(l *lane) wire.LanePolicy {
	return cmp.Or(d.config.Lanes.named[l.name].Policy, d.config.Options.LanePolicy)
}

// whoServes returns who gets l's messages now, and why.
func (d *Dispatcher) whoServes(l *lane, now Instant) (*laneConsumers, laneState) {
	record := d.config.Lanes.named[l.name]
	switch {
	case l == d.base || isDraining(l.name):
		return &d.base.consumers, served
	case record.Ending == endPromoted:
		return &d.base.consumers, promoted
	case record.Ending != endNone:
		return &d.base.consumers, retired
	case l.consumers.members.len() > 0:
		return &l.consumers, served
	case d.policyOf(l) == wire.Hold:
		return nil, held
	}
	if end := l.vacantSince.add(d.config.Options.LaneGrace); record.Served && now < end {
		d.deadline = min(d.deadline, end)
		return nil, inGrace
	}
	return &d.base.consumers, fallingBack
}

// reconcileLanes works out again, from the settings and the time, which lane each
// consumer belongs to and who serves each lane.
func (d *Dispatcher) reconcileLanes(now Instant) {
	for _, name := range slices.Sorted(maps.Keys(d.config.Lanes.named)) {
		if name != "" && d.named[name] == nil {
			d.addLane(name, now)
		}
	}
	// The active consumer of a lane that is promoted keeps its role.
	actives := slices.DeleteFunc(slices.Clone(d.consumers.all()), func(c *Consumer) bool { return c.peers == nil || c.peers.active != c })
	for _, c := range d.consumers.all() {
		d.joinLane(c, now)
	}
	for _, c := range actives {
		if c.peers != nil && c.peers.active != c {
			c.peers.active = c
			d.chooseActive(c.peers, now)
		}
	}
	d.assignLanes(now)
	for _, c := range d.consumers.all() {
		if c.idle && c.queue.Len() > 0 { // as after a pause
			d.wake(c)
		}
	}
}

// assignLanes works out again which consumers serve each lane.
func (d *Dispatcher) assignLanes(now Instant) {
	for _, l := range d.lanes {
		l.consumers.lanes = l.consumers.lanes[:0]
	}
	for _, l := range d.lanes {
		old := l.servedBy
		l.servedBy, l.state = d.whoServes(l, now)
		if l.servedBy != nil {
			l.servedBy.lanes = append(l.servedBy.lanes, l)
		}
		d.keys.ownersChanged = d.keys.ownersChanged || l.servedBy != old
	}
	d.considerReclaim()
	d.wakeIdle()
}

// joinLane brings c's standing up to date, and moves c to the lane that it then
// belongs to, or to none if it is retired.
func (d *Dispatcher) joinLane(c *Consumer, now Instant) {
	c.standing = d.config.Lanes.advance(c.config.Lane, c.standing)
	var lc *laneConsumers
	switch name, serves := laneOf(c.config.Lane, c.standing); {
	case serves && name == "":
		lc = &d.base.consumers
	case serves && d.named[name] == nil:
		lc = &d.addLane(name, now).consumers
	case serves:
		lc = &d.named[name].consumers
	}
	if lc == c.peers {
		return
	}
	d.leaveLane(c, now)
	c.peers = lc
	if lc != nil {
		lc.members.add(c)
		lc.inNeed[needNone]++
		if c.config.Partitions > 1 {
			lc.partitioned, lc.partition = true, c.config.Partition
		}
		d.countPriority(lc, c, +1)
		d.keys.joined(lc, c)
		d.chooseActive(lc, now)
	}
	d.wake(c)
}

// leaveLane takes c out of its lane's consumers.
func (d *Dispatcher) leaveLane(c *Consumer, now Instant) {
	lc := c.peers
	if lc == nil {
		return
	}
	d.emptyQueue(c)
	lc.removeIdle(c)
	lc.members.remove(c)
	lc.inNeed[c.need]--
	c.peers, c.need = nil, needNone
	if lc.active == c {
		lc.active = nil
	}
	if l := d.named[c.config.Lane]; l != nil && lc == &l.consumers {
		l.vacantSince = now
	}
	d.countPriority(lc, c, -1)
	d.keys.left(d, lc, c)
	d.chooseActive(lc, now)
}

// countPriority records that c has joined lc, with a change of +1, or left it, with -1.
func (d *Dispatcher) countPriority(lc *laneConsumers, c *Consumer, change int) {
	if lc.priorities == nil {
		lc.priorities = make(map[int]int)
	}
	priority, best := c.config.Priority, lc.bestPriority
	lc.priorities[priority] += change
	if lc.priorities[priority] == 0 {
		delete(lc.priorities, priority)
	}
	switch {
	case lc.members.len() == 0:
		return
	case lc.priorities[best] == 0:
		lc.bestPriority = slices.Min(slices.Collect(maps.Keys(lc.priorities)))
	case priority < best:
		lc.bestPriority = priority
	default:
		return
	}
	for _, member := range lc.members.all() {
		d.updateNeed(member)
	}
}

// mixedPriorities reports whether some members have a better priority than others.
func (lc *laneConsumers) mixedPriorities() bool { return len(lc.priorities) > 1 }

// Vacant reports whether a lane has no consumers, and is not waiting for any.
func (d *Dispatcher) Vacant(name string) bool {
	l := d.named[name]
	return l == nil || l.consumers.members.len() == 0 && l.state != inGrace
}
