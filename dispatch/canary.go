package dispatch

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/reel/reel/wire"
)

// A canary is one use of a lane: it begins when the lane is set or first served,
// and ends when the lane is promoted or retired. Two things must outlast it. Its
// messages may be replayed after the name has been reused, so each lane records the
// offsets at which its past canaries ended. And its consumers may reconnect later,
// so the endings are numbered, and a consumer's [wire.Standing] says how many of
// them it has been through.

// Lanes is what is stored about a subscription's lanes. It is a value: its
// methods return a changed copy, to be saved as JSON and then applied.
type Lanes struct {
	// named has the base lane under "".
	named map[string]laneRecord
	// routing counts the changes that can alter a message's Route.
	routing uint64
	// ended lists the latest canaries to end, and endings counts all that have.
	ended   []endedLane
	endings uint64
}

type storedLanes struct {
	Named   map[string]laneRecord `json:"named,omitempty"`
	Routing uint64                `json:"routing,omitzero"`
	Ended   []endedLane           `json:"ended,omitempty"`
	Endings uint64                `json:"endings,omitzero"`
}

// MarshalJSON returns the form in which lanes are stored.
func (ls Lanes) MarshalJSON() ([]byte, error) {
	return json.Marshal(storedLanes{ls.named, ls.routing, ls.ended, ls.endings})
}

// UnmarshalJSON reads what MarshalJSON writes.
func (ls *Lanes) UnmarshalJSON(text []byte) error {
	var s storedLanes
	err := json.Unmarshal(text, &s)
	*ls = Lanes{s.Named, s.Routing, s.Ended, s.Endings}
	return err
}

// Empty reports whether nothing is stored about any lane, the base lane included.
func (ls Lanes) Empty() bool { return len(ls.named) == 0 }

// maxEndings is how many endings are kept: of all lanes, and of each one.
const maxEndings = 64

// laneRecord is what is stored about one lane.
type laneRecord struct {
	wire.LaneOptions
	// Served says that this canary has had a consumer.
	Served bool `json:"served,omitzero"`
	// Ending says how the latest canary ended, if it has.
	Ending ending `json:"ending,omitzero"`
	// Past says how earlier canaries of this name ended, oldest first.
	Past []pastCanary `json:"past,omitempty"`
}

// pastCanary is a canary that another has followed. Its messages are those below
// Before that no earlier one covers.
type pastCanary struct {
	Before wire.Offset `json:"before"`
	Ending ending      `json:"ending"`
}

type endedLane struct {
	Name     string `json:"name"`
	Promoted bool   `json:"promoted,omitzero"`
}

// ending is how a canary ended: by promotion, or by retirement with one of the
// disposals. Its values are stored.
type ending string

const (
	endNone       ending = ""
	endPromoted   ending = "promoted"
	endBase       ending = "base"
	endDeadLetter ending = "dead-letter"
	endDiscard    ending = "discard"
)

var disposals = []ending{wire.ToBase: endBase, wire.ToDeadLetter: endDeadLetter, wire.Discard: endDiscard}

// endingAt returns how the canary that the message at o belongs to ended, and
// its place in r.Past, or -1 if no other has begun since.
func (r laneRecord) endingAt(o wire.Offset) (_ ending, past int) {
	for i, p := range r.Past {
		if o < p.Before {
			return p.Ending, i
		}
	}
	return r.Ending, -1
}

// Check returns an error if a stored filter cannot be used.
func (ls Lanes) Check() error {
	for _, r := range ls.named {
		if err := r.Validate(); err != nil {
			return err
		}
	}
	return nil
}

// Set gives a lane its options. If its canary has ended, a new one begins with
// the messages from end on. Here and in Retire and Serve, vacant is [Dispatcher.Vacant].
func (ls Lanes) Set(name string, o wire.LaneOptions, end wire.Offset, vacant func(string) bool) (Lanes, error) {
	if name == "" && o.Policy != 0 {
		return ls, fmt.Errorf("%w options: the base lane has no policy", wire.ErrInvalid)
	}
	r := ls.named[name]
	if r.Ending != endNone {
		r = laneRecord{Served: !vacant(name), Past: appendLatest(r.Past, pastCanary{end, r.Ending})}
	}
	r.LaneOptions = o
	ls.routing++
	return ls.with(name, r, vacant)
}

// Serve records that a consumer with standing s has attached to a lane, and reports
// whether that changed anything that must be saved.
func (ls Lanes) Serve(name string, s wire.Standing, vacant func(string) bool) (_ Lanes, changed bool, _ error) {
	r := ls.named[name]
	if own, _ := laneOf(name, ls.advance(name, s)); own == "" || r.Served || r.Ending != endNone {
		return ls, false, nil
	}
	r.Served = true
	ls, err := ls.with(name, r, vacant)
	return ls, err == nil, err
}

// Promote makes a lane's consumers the base ones, and its filter theirs.
func (ls Lanes) Promote(name string) (Lanes, error) {
	r, ok := ls.named[name]
	switch {
	case !ok:
		return ls, fmt.Errorf("lane %q %w: it has not been set, and has never had a consumer", name, wire.ErrNotFound)
	case r.Ending == endPromoted:
		return ls, nil
	case r.Ending != endNone:
		return ls, fmt.Errorf("%w: lane %q has been retired", wire.ErrConflict, name)
	}
	ls.named = maps.Clone(ls.named)
	if r.Filter != "" {
		ls.named[""] = laneRecord{LaneOptions: wire.LaneOptions{Filter: r.Filter}}
	}
	ls.named[name] = laneRecord{Ending: endPromoted, Past: r.Past}
	return ls.end(endedLane{name, true}), nil
}

// Retire ends a lane's canary, and says what becomes of its messages.
func (ls Lanes) Retire(name string, to wire.Disposal, vacant func(string) bool) (Lanes, error) {
	if int(to) >= len(disposals) {
		return ls, fmt.Errorf("%w disposal %d", wire.ErrInvalid, to)
	}
	r := ls.named[name]
	if r.Ending == endPromoted {
		return ls, fmt.Errorf("%w: lane %q has been promoted, and its messages are the base lane's", wire.ErrConflict, name)
	}
	ls, err := ls.with(name, laneRecord{Ending: disposals[to], Past: r.Past}, vacant)
	if err != nil {
		return ls, err
	}
	return ls.end(endedLane{name, false}), nil
}

// end records the end of a canary, for standings to catch up with.
func (ls Lanes) end(e endedLane) Lanes {
	ls.ended = appendLatest(ls.ended, e)
	ls.endings++
	ls.routing++
	return ls
}

// appendLatest returns a copy of list with item added, less the oldest entries
// beyond maxEndings.
func appendLatest[T pastCanary | endedLane](list []T, item T) []T {
	return append(slices.Clone(list[max(len(list)+1-maxEndings, 0):]), item)
}

// with stores a record. At the limit it makes room by forgetting a lane that is
// no longer in use, and has no options or disposal of its own.
func (ls Lanes) with(name string, r laneRecord, vacant func(string) bool) (Lanes, error) {
	named := make(map[string]laneRecord, len(ls.named)+1)
	maps.Copy(named, ls.named)
	named[name] = r
	if _, base := named[""]; len(named) > wire.MaxLanes+1 || len(named) > wire.MaxLanes && !base {
		names := slices.Sorted(maps.Keys(ls.named))
		i := slices.IndexFunc(names, func(other string) bool {
			old := named[other]
			return other != "" && other != name && vacant(other) &&
				old.LaneOptions == wire.LaneOptions{} && old.Ending != endDeadLetter && old.Ending != endDiscard
		})
		if i < 0 {
			return ls, fmt.Errorf("%w: lane %q is over the limit of %d lanes; retire one", wire.ErrTooLarge, name, wire.MaxLanes)
		}
		delete(named, names[i])
		ls.routing++
	}
	ls.named = named
	return ls, nil
}

// A [wire.Standing] has this layout:
//
//	bits 63-2  how many endings, of all lanes, the role takes into account
//	bits  1-0  the role, or 0 for a new consumer
const (
	roleOwn     = 1 + iota // it serves the lane that it asked for
	roleBase               // it serves the base lane
	roleRetired            // it gets no more messages
	roleBits    = 2
	roleMask    = 1<<roleBits - 1
)

// advance returns the present standing of a consumer that asked for a lane and last
// had standing s, by applying the endings that it has missed. One that has missed
// more than are kept is treated as new.
func (ls Lanes) advance(lane string, s wire.Standing) wire.Standing {
	role, missed := s&roleMask, ls.endings-uint64(s>>roleBits)
	if role == 0 || missed > uint64(len(ls.ended)) || role == roleOwn && lane == "" {
		role, missed = roleOwn, 0
		if lane == "" || ls.named[lane].Ending == endPromoted {
			role = roleBase
		}
	}
	for _, e := range ls.ended[uint64(len(ls.ended))-missed:] {
		switch mine := role == roleOwn && e.Name == lane; {
		case mine && e.Promoted:
			role = roleBase
		case mine, role == roleBase && e.Promoted:
			role = roleRetired
		}
	}
	return wire.Standing(ls.endings)<<roleBits | role
}

// laneOf returns the name of the lane that a consumer belongs to, given the lane
// that it asked for and its standing. serves is false if it is retired.
func laneOf(lane string, s wire.Standing) (name string, serves bool) {
	if s&roleMask == roleOwn {
		return lane, true
	}
	return "", s&roleMask == roleBase
}
