package dispatch

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/reel/reel/wire"
)

// A lane's name can be used for a new canary while messages of the last one are
// still unacked. Those belong to the base consumers by then. Left in the lane, they
// would hold up the new canary; merged into the base lane, they would lose their
// order with the ones in flight. So they move to a draining lane, which has an
// internal name, is served by the base consumers, and is dropped once it is unused.

// drainingMark starts the name of a draining lane. No legal name has it.
const drainingMark = "\x01" // which no legal name has

// drainingLane returns the name of the draining lane for the messages of lane name
// below the offset before.
func drainingLane(name string, before wire.Offset) string {
	return drainingMark + strconv.FormatUint(uint64(before), 10) + drainingMark + name
}

func isDraining(name string) bool { return strings.HasPrefix(name, drainingMark) }

// pruneLanes brings the list of lanes up to date after a change of routing from
// old. It must follow a rescan, when a lane has nothing but its messages in flight
// and the keys that they block.
//
// For each lane with a new canary, it moves those to a draining lane. It then drops
// the unused draining lanes, and the lanes that the settings have forgotten, or new
// names would pile up without limit.
func (d *Dispatcher) pruneLanes(old Lanes) {
	for _, name := range slices.Sorted(maps.Keys(old.named)) {
		if r := d.config.Lanes.named[name]; old.named[name].Ending != endNone && r.Ending == endNone && len(r.Past) > 0 {
			before := r.Past[len(r.Past)-1].Before
			d.moveInFlight(d.named[name], d.laneFor(drainingLane(name, before)), before)
		}
	}
	d.lanes = slices.DeleteFunc(d.lanes, func(l *lane) bool {
		_, was := old.named[l.name]
		_, is := d.config.Lanes.named[l.name]
		forgotten := was && !is && l != d.base && l.consumers.members.len() == 0
		unused := (isDraining(l.name) || forgotten) && l.inFlight == 0 && l.blockedKeys == 0
		if unused {
			delete(d.named, l.name)
		}
		return unused
	})
}

// moveInFlight moves the messages in flight below before, and their StrictOrder
// blocks, from one lane to another.
func (d *Dispatcher) moveInFlight(from, to *lane, before wire.Offset) {
	for _, c := range d.consumers.all() {
		d.scratch = c.unsettled.extract(d.scratch[:0], wire.Range{End: before}, func(f *inflightWord) uint64 { return bitsIf(f.lane == from) })
		for _, f := range d.scratch {
			f.lane, to.holder = to, c
			from.inFlight, to.inFlight = from.inFlight-f.Len(), to.inFlight+f.Len()
			c.unsettled.add(f)
		}
	}
	for o, lk := range d.keys.blocking {
		if moved := (laneKey{to, lk.key}); lk.lane == from && o < before {
			d.keys.blocks[moved], d.keys.blocking[o] = d.keys.blocks[lk], moved
			delete(d.keys.blocks, lk)
			from.blockedKeys, to.blockedKeys = from.blockedKeys-1, to.blockedKeys+1
		}
	}
}

// statsName returns the name under which statistics count l's messages.
func (l *lane) statsName() string {
	switch {
	case isDraining(l.name):
		return ""
	case l.name == overflowLane:
		return "(others)"
	}
	return l.name
}
