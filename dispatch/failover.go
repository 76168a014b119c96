package dispatch

import (
	"slices"
	"time"

	"github.com/reel/reel/wire"
)

// In Failover mode the first consumer to arrive would be the active one on every
// partition of a topic, and the rest would do nothing. The partitions' dispatchers do not
// know of each other, so each applies the same rule: of n consumers in order of name,
// partition p belongs to the one at p mod n.
//
// To keep the log's order, the role moves only when the active consumer holds nothing,
// and its deliveries stop so that it comes to that. But a consumer may need more messages
// before it acks those that it has. So if it stops making progress its deliveries go on,
// and the role moves whenever it next holds nothing.

// roleTimeout is how long deliveries stay stopped for an active consumer that should give
// up its role, and settles nothing.
const roleTimeout = 10 * time.Second

// roleChange is a move of the active role that has yet to happen.
type roleChange struct {
	to *Consumer
	// stoppedUntil is when to look at the active consumer's progress, and inFlight is what
	// it held at the last look. stoppedUntil is zero once its deliveries have gone on.
	stoppedUntil Instant
	inFlight     int
}

// chooseActive gives lc an active consumer if it has none, and on a partitioned topic
// begins to move the role to the consumer that should have it.
func (d *Dispatcher) chooseActive(lc *laneConsumers, now Instant) {
	lc.roleChange = roleChange{}
	if !d.ordered() || lc.members.len() == 0 {
		return
	}
	spread := lc.partitioned && d.config.Options.Mode == wire.Failover
	switch {
	case lc.active != nil && spread:
		lc.roleChange.to = lc.dueActive(lc.active.config.Priority)
		if lc.roleChange.to != lc.active {
			d.stopActive(lc, now)
		}
		d.moveRole(lc)
	case lc.active != nil:
		return
	case spread:
		lc.active = lc.dueActive(lc.bestPriority)
	default:
		members := lc.members.all()
		lc.active = members[slices.IndexFunc(members, func(c *Consumer) bool { return c.config.Priority == lc.bestPriority })]
	}
	d.wake(lc.active)
}

// dueActive returns the member, among those of a priority, to which the partition belongs.
func (lc *laneConsumers) dueActive(priority int) *Consumer {
	candidates := lc.members.withPriority(priority)
	return candidates[lc.partition%len(candidates)]
}

// stopActive stops deliveries to lc's active consumer for roleTimeout.
func (d *Dispatcher) stopActive(lc *laneConsumers, now Instant) {
	lc.roleChange.stoppedUntil, lc.roleChange.inFlight = now.add(roleTimeout), lc.active.inFlight
	d.deadline = min(d.deadline, lc.roleChange.stoppedUntil)
}

// moveRole completes lc's change of role, if it has one and the active consumer holds
// nothing. lc may be nil.
func (d *Dispatcher) moveRole(lc *laneConsumers) {
	if lc == nil || lc.roleChange.to == nil || lc.active.inFlight > 0 && lc.roleChange.to != lc.active {
		return
	}
	d.wake(lc.active) // so that it hears of its new role
	lc.active, lc.roleChange = lc.roleChange.to, roleChange{}
	d.wake(lc.active)
}

// checkRoleChange lets deliveries go on to an active consumer that has been stopped, and
// has settled nothing for roleTimeout.
func (d *Dispatcher) checkRoleChange(lc *laneConsumers, now Instant) {
	d.moveRole(lc)
	switch change := &lc.roleChange; {
	case change.stoppedUntil == 0:
	case now < change.stoppedUntil:
		d.deadline = min(d.deadline, change.stoppedUntil)
	case lc.active.inFlight < change.inFlight:
		d.stopActive(lc, now)
	default:
		change.stoppedUntil = 0
		d.wake(lc.active)
	}
}
