package sim

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/reel/reel/engine"
)

type lane struct {
	engine.LaneOptions
	known   bool // it has been set, served or retired
	served  bool // this canary has had a consumer
	vacated time.Duration
	ending  ending
	past    []canary
}

// ending is "promoted", or the name of a disposal, once a canary is over.
type ending string

const promoted ending = "promoted"

type canary struct {
	end    offset
	ending ending
}

type role string

const (
	roleOwn     role = "own"
	roleBase    role = "base"
	roleRetired role = "retired"
)

// A group is the consumers that serve a lane, and has the lane's name. These two
// groups serve no lane.
const (
	nobody       = "(nobody)"
	retiredGroup = "(retired)"
)

func (sub *subscription) lane(name string) *lane {
	if sub.lanes[name] == nil {
		sub.lanes[name] = new(lane)
	}
	return sub.lanes[name]
}

func (c *consumer) group() string {
	switch c.role {
	case roleOwn:
		return c.Lane
	case roleBase:
		return ""
	}
	return retiredGroup
}

func (sub *subscription) members(group string) (members []*consumer) {
	for _, c := range sub.consumers {
		if c.group() == group {
			members = append(members, c)
		}
	}
	return members
}

// groupChanged lets keys move, and fills the active role if it is vacant.
func (sub *subscription) groupChanged(group string) {
	maps.DeleteFunc(sub.owners, func(k ownedKey, _ *consumer) bool { return k.group == group })
	if members := sub.members(group); len(members) == 0 {
		delete(sub.active, group)
	} else if !slices.Contains(members, sub.active[group]) {
		sub.active[group] = slices.MinFunc(members, func(a, b *consumer) int { return cmp.Compare(a.Priority, b.Priority) })
	}
}

// servingGroup returns the group that gets a lane's messages now, and the lane's state.
func (sub *subscription) servingGroup(name string) (group, state string) {
	switch l := sub.lane(name); {
	case name == "" || strings.Contains(name, "#"):
		return "", "served"
	case l.ending == promoted:
		return "", "promoted"
	case l.ending != "":
		return "", "retired"
	case slices.ContainsFunc(sub.consumers, func(c *consumer) bool { return c.group() == name }):
		return name, "served"
	case cmp.Or(l.Policy, sub.options.LanePolicy, sub.sim.log.options.LanePolicy) == engine.Hold:
		return nobody, "held"
	case l.served && sub.sim.now() < l.vacated+sub.options.LaneGrace:
		return nobody, "grace"
	}
	return "", "falling back"
}

// disposition is what is to become of a message.
type disposition string

const (
	delivered    disposition = "to be delivered"
	filtered     disposition = "filtered out"
	discarded    disposition = "to be discarded"
	deadLettered disposition = "to be dead-lettered"
	foreign      disposition = "another subscription's"
)

// route returns the lane and the disposition of the message at o.
func (sub *subscription) route(o offset) (string, disposition) {
	e := &sub.sim.log.entries[o]
	if e.batch.only != nil && e.batch.only != sub {
		return "", foreign
	}
	name := e.Meta.Lane
	if name != "" {
		l := sub.lane(name)
		how := l.ending
		if i := slices.IndexFunc(l.past, func(c canary) bool { return o < c.end }); i >= 0 {
			name, how = formerLane(name, i), l.past[i].ending
		}
		switch string(how) {
		case engine.Discard.String():
			return "", discarded
		case engine.ToDeadLetter.String():
			return "", deadLettered
		}
	}
	if !sub.sim.traits.filters {
		return name, delivered
	}
	// Every filter here is "tag = VALUE".
	want, ok := strings.CutPrefix(cmp.Or(sub.lane(name).Filter, sub.lane("").Filter), "tag = ")
	if ok && !slices.ContainsFunc(e.Headers, func(h engine.Header) bool { return h.Key == "tag" && string(h.Value) == want }) {
		return name, filtered
	}
	return name, delivered
}

// formerLane names the messages of an earlier canary. They go to the base group,
// and keep their order among themselves.
func formerLane(name string, i int) string { return name + "#" + strconv.Itoa(i) }

func (sub *subscription) setLane(name string, o engine.LaneOptions) {
	l := sub.lane(name)
	if l.ending != "" {
		for _, m := range sub.pending() {
			if m.held != nil && m.held.lane == name {
				m.held.lane = formerLane(name, len(l.past))
			}
		}
		l.past = append(l.past, canary{sub.sim.log.end(), l.ending})
		l.ending, l.served = "", len(sub.members(name)) > 0
	}
	l.LaneOptions, l.known = o, true
}

func (sub *subscription) promote(name string) error {
	switch l := sub.lane(name); {
	case !l.known:
		return engine.ErrNotFound
	case l.ending == promoted:
		return nil
	case l.ending != "":
		return engine.ErrConflict
	case l.Filter != "":
		sub.lane("").Filter = l.Filter
	}
	sub.setRole("", roleRetired)
	sub.endCanary(name, promoted, roleBase)
	return nil
}

func (sub *subscription) retire(name string, to engine.Disposal) error {
	if sub.lane(name).ending == promoted {
		return engine.ErrConflict
	}
	sub.endCanary(name, ending(to.String()), roleRetired)
	return nil
}

func (sub *subscription) endCanary(name string, how ending, consumersBecome role) {
	sub.lanes[name] = &lane{known: true, ending: how, past: sub.lane(name).past}
	sub.setRole(name, consumersBecome)
}

func (sub *subscription) setRole(group string, to role) {
	for _, c := range sub.members(group) {
		c.role = to
	}
	sub.groupChanged(group)
}
