package dispatch

import (
	"slices"

	"github.com/cespare/xxhash/v2"

	"github.com/reel/reel/wire"
)

// Window is what the dispatcher needs to know about a stretch of whole batches of
// the log. The caller makes one from what it has read, and gives it to
// [Dispatcher.Take] or [Dispatcher.Sort].
type Window struct {
	// Offsets is the range that the batches cover.
	Offsets wire.Range
	// Bytes is the size of the records, uncompressed.
	Bytes int
	// Ends has the end offset of each batch, in order.
	Ends []wire.Offset
	// Router is what [Dispatcher.Router] returned before the read. A window whose
	// Router has since been replaced is ignored.
	Router *Router
	// Routes has an entry for each run of offsets that was given to AddRoutes, and the
	// runs cover all of Offsets. It may be empty if [Router.Needs] is false for every
	// batch: all messages then go to the base lane.
	Routes []Route
	// Void lists offsets that are not for this subscription, and are acked unseen.
	Void []wire.Range
}

// toBase is the route of every message in a window that has no Routes.
var toBase Route

// route returns the route of the message at o.
func (w *Window) route(o wire.Offset) *Route {
	if len(w.Routes) == 0 {
		return &toBase
	}
	// Every run has at least one offset, which bounds the search from both sides. When
	// each has exactly one, as is usual with keys, the bounds meet at once.
	at, last := int(o-w.Offsets.First), len(w.Routes)-1
	lo, hi := max(at-(int(w.Routes[last].end)-len(w.Routes)), 0), min(at, last)
	for lo < hi {
		if mid := (lo + hi) / 2; int(w.Routes[mid].end) <= at {
			lo = mid + 1
		} else {
			hi = mid
		}
	}
	return &w.Routes[lo]
}

// AddRoutes gives the next n offsets the same route.
func (w *Window) AddRoutes(r Route, n int) {
	r.end = uint32(n)
	if len(w.Routes) > 0 {
		r.end += w.Routes[len(w.Routes)-1].end
	}
	if n > 0 {
		w.Routes = append(w.Routes, r)
	}
}

// batchEnd returns the end of the batch that holds o.
func (w *Window) batchEnd(o wire.Offset) wire.Offset {
	i, _ := slices.BinarySearch(w.Ends, o+1)
	return w.Ends[i]
}

// Route is where one message should go. The zero Route is any base consumer.
type Route struct {
	lane   string
	key    uint64 // the key's hash in KeyShared mode; zero means no key
	action action
	end    uint32 // of its run, counted from the start of the window
}

// action is what to do with a message once it is sorted.
type action uint8

const (
	actionDeliver    action = iota
	actionFilter            // ack it unseen, but only once its lane is served: the filter may yet change
	actionDiscard           // ack it unseen now, since its lane was retired with Discard
	actionDeadLetter        // its lane was retired with ToDeadLetter
)

// Router makes Routes from the metadata of records. It never changes, so it can
// be used without the Dispatcher's lock; new settings make a new one.
type Router struct {
	keyed    bool
	lanes    map[string]laneRecord
	draining map[string][]string // by lane, the draining lane for each entry of laneRecord.Past
	filters  map[string]*wire.Filter
}

// newRouter returns the Router for c. A filter that does not parse passes
// everything, but the engine refuses to load settings that have one.
func newRouter(c Config) *Router {
	r := &Router{
		keyed: c.Options.Mode == wire.KeyShared, lanes: c.Lanes.named,
		draining: map[string][]string{}, filters: map[string]*wire.Filter{},
	}
	for name, l := range r.lanes {
		for _, p := range l.Past {
			r.draining[name] = append(r.draining[name], drainingLane(name, p.Before))
		}
		if l.Filter != "" {
			r.filters[name], _ = wire.ParseFilter(l.Filter)
		}
	}
	return r
}

// Router returns the Router with which windows must be made at present.
func (d *Dispatcher) Router() *Router { return d.router }

// Needs reports whether the records of batches with these flags need Routes.
func (r *Router) Needs(flags wire.Flags) bool {
	return flags&wire.FlagLanes != 0 || r.keyed && flags&wire.FlagKeys != 0 || len(r.filters) > 0
}

// Route returns the route of the record at o. It does not read the record's value.
// Records of one batch that differ only in their values have the same route, since
// a canary never ends in the middle of a batch.
func (r *Router) Route(o wire.Offset, record *wire.Record) Route {
	route := Route{lane: record.Meta.Lane}
	if route.lane != "" {
		switch ending, past := r.lanes[route.lane].endingAt(o); {
		case ending == endDiscard:
			return Route{action: actionDiscard}
		case ending == endDeadLetter:
			return Route{lane: route.lane, action: actionDeadLetter}
		case past >= 0:
			route.lane = r.draining[route.lane][past]
		}
	}
	if r.keyed && len(record.Key) > 0 {
		route.key = max(xxhash.Sum64(record.Key), 1)
	}
	if len(r.filters) > 0 {
		filter, own := r.filters[route.lane]
		if !own {
			filter = r.filters[""]
		}
		if !filter.Match(record.Headers) {
			route.action = actionFilter
		}
	}
	return route
}
