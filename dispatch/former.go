package dispatch

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/reel/reel/wire"
)

// When a lane is set anew, what is left of its last canary moves to a former
// lane, which base consumers serve. Poured into the base lane, those messages
// would lose their order with the ones in flight, and leaving those behind would
// hold up the new canary.

const formerMark = "\x01" // which no legal name has

func formerLane(name string, before wire.Offset) string {
	return formerMark + strconv.FormatUint(uint64(before), 10) + formerMark + name
}

func isFormer(name string) bool { return strings.HasPrefix(name, formerMark) }

// tidyFormer follows a rescan for new routes, when a lane has nothing but what
// is in flight and the keys that this pins. It also drops the lanes that the
// settings have forgotten to make room, or new names would pile up without limit.
func (d *Dispatcher) tidyFormer(old Lanes) {
	for _, name := range slices.Sorted(maps.Keys(old.named)) {
		if r := d.config.Lanes.named[name]; old.named[name].Ending != endNone && r.Ending == endNone && len(r.Past) > 0 {
			before := r.Past[len(r.Past)-1].Before
			d.moveFlights(d.named[name], d.laneFor(formerLane(name, before)), before)
		}
	}
	d.lanes = slices.DeleteFunc(d.lanes, func(l *lane) bool {
		_, was := old.named[l.name]
		_, is := d.config.Lanes.named[l.name]
		forgotten := was && !is && l != d.base && len(l.crew.members) == 0
		unused := (isFormer(l.name) || forgotten) && l.inFlight == 0 && l.pins == 0
		if unused {
			delete(d.named, l.name)
		}
		return unused
	})
}

func (d *Dispatcher) moveFlights(from, to *lane, before wire.Offset) {
	for _, c := range d.consumers {
		d.scratch = c.flights.extract(d.scratch[:0], wire.Range{End: before}, func(f *flight) uint64 { return bitsIf(f.lane == from) })
		for _, f := range d.scratch {
			f.lane, to.holder = to, c
			from.inFlight, to.inFlight = from.inFlight-f.Len(), to.inFlight+f.Len()
			c.flights.add(f)
		}
	}
	for o, lk := range d.keys.pinning {
		if moved := (laneKey{to, lk.key}); lk.lane == from && o < before {
			d.keys.pins[moved], d.keys.pinning[o] = d.keys.pins[lk], moved
			delete(d.keys.pins, lk)
			from.pins, to.pins = from.pins-1, to.pins+1
		}
	}
}

// shownAs returns the name under which statistics count l's messages.
func (l *lane) shownAs() string {
	switch {
	case isFormer(l.name):
		return ""
	case l.name == overflowLane:
		return "(others)"
	}
	return l.name
}
