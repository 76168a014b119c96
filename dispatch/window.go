package dispatch

import (
	"slices"

	"github.com/cespare/xxhash/v2"

	"github.com/reel/reel/wire"
)

// Window is what dispatch needs to know of a stretch of whole batches.
type Window struct {
	Offsets wire.Range
	// Bytes is the size of the records, uncompressed.
	Bytes int
	// Ends has the end of each batch.
	Ends []wire.Offset
	// Router is the one that was asked for Routes. There is one of those for each run
	// that was given to AddRoutes, or none if the Router does not need them.
	Router *Router
	Routes []Route
	// Void is offsets that are not for this subscription, and are acked unseen.
	Void []wire.Range
}

var toBase Route

func (w *Window) route(o wire.Offset) *Route {
	if len(w.Routes) == 0 {
		return &toBase
	}
	// Every run has an offset, so if there are as many runs, there is no search.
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
	if r.end = uint32(n); len(w.Routes) > 0 {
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
	lane string
	key  uint64 // its hash, never zero, if the mode cares and it has one
	fate fate
	end  uint32 // of its run, counted from the start of the window
}

type fate uint8

const (
	deliver  fate = iota
	filtered      // acked unseen, but only once its lane is served: the filter may yet change
	discard
	bury
)

// Router makes Routes from the metadata of records. It never changes, so it can
// be used without the Dispatcher's lock; new settings make a new one.
type Router struct {
	keyed   bool
	lanes   map[string]laneRecord
	former  map[string][]string // a lane for each of a record's past canaries
	filters map[string]*wire.Filter
}

// newRouter takes a filter that no longer parses for one that passes everything.
// The engine refuses to load such settings.
func newRouter(c Config) *Router {
	r := &Router{
		keyed: c.Options.Mode == wire.KeyShared, lanes: c.Lanes.named,
		former: map[string][]string{}, filters: map[string]*wire.Filter{},
	}
	for name, l := range r.lanes {
		for _, p := range l.Past {
			r.former[name] = append(r.former[name], formerLane(name, p.Before))
		}
		if l.Filter != "" {
			r.filters[name], _ = wire.ParseFilter(l.Filter)
		}
	}
	return r
}

// Router returns the one that windows must be made with.
func (d *Dispatcher) Router() *Router { return d.router }

// Needs reports whether the records of batches with these flags need Routes.
func (r *Router) Needs(flags wire.Flags) bool {
	return flags&wire.FlagLanes != 0 || r.keyed && flags&wire.FlagKeys != 0 || len(r.filters) > 0
}

// Route returns the route of the record at o. It does not touch the value, and is
// the same for every offset of a batch, since canaries end between batches.
func (r *Router) Route(o wire.Offset, record *wire.Record) Route {
	route := Route{lane: record.Meta.Lane}
	if route.lane != "" {
		switch ending, past := r.lanes[route.lane].endingAt(o); {
		case ending == endDiscard:
			return Route{fate: discard}
		case ending == endDeadLetter:
			return Route{lane: route.lane, fate: bury}
		case past >= 0:
			route.lane = r.former[route.lane][past]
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
			route.fate = filtered
		}
	}
	return route
}
