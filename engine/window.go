package engine

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/reel/reel/dispatch"
	"github.com/reel/reel/internal/env"
	"github.com/reel/reel/internal/store"
	"github.com/reel/reel/wire"
)

const (
	// A subscription keeps some windows for each consumer, up to a limit, so that
	// what one has read and checked serves the others. KeyShared consumers drift
	// apart by as much as the limit covers.
	windowsPerConsumer = 8
	maxCachedBytes     = 512 * readBytes
	// KeyShared consumers each take their own keys from a window. It widens with their
	// number, up to a limit, so that each still gets a share that is worth a call.
	keyedShareBytes     = 4 << 10
	maxKeyedWindowBytes = 16 * readBytes
	// leastWindow is how many messages are read for a consumer that wants fewer.
	leastWindow = 256
	// plainWindowBytes cuts short a window of compressed batches, unless it is wider.
	plainWindowBytes = 4 * readBytes
)

// window is a stretch of the log that has been read for dispatch. Between uses it
// pins nothing, and may find that its bytes have been unmapped.
type window struct {
	dispatch.Window
	batches []byte
	run     store.Run
	reader  store.Reader
	users   atomic.Int32 // raised under windows.mu; at 0 it may be refilled
	begun   bool         // an embedded consumer has taken from it; under Subscription.mu

	mu       sync.Mutex
	unpacker wire.Unpacker

	decoder wire.Decoder // for fill
	record  Record
}

func (w *window) release() {
	w.run.Release()
	w.users.Add(-1)
}

// decode runs f, which may touch the window's bytes, with its unpacker.
func (w *window) decode(f func(*wire.Unpacker) error) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	err := store.Guard(func() error { return f(&w.unpacker) })
	if err != nil {
		w.unpacker.Load(w.batches)
	}
	return err
}

// windows is a subscription's cache. It has a lock of its own, taken after
// Subscription.mu, so that a window serves others as soon as it has been read.
// Behind the queue for that lock, each of them would read it again.
type windows struct {
	mu     sync.Mutex
	cached []*window // with the latest read last
}

func (ws *windows) clear() {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.cached = nil
}

// find returns, in use, a window that holds from.
func (ws *windows) find(from Offset, router *dispatch.Router) *window {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for _, w := range slices.Backward(ws.cached) {
		if w.Offsets.Contains(from) && w.Router == router && w.run.Retain() {
			w.users.Add(1)
			return w
		}
	}
	return nil
}

// blank returns, in use, a window to be filled from the given offset and then added.
func (ws *windows) blank(from Offset, log store.Log, keep int) *window {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	var w *window
	i := slices.IndexFunc(ws.cached, func(w *window) bool { return w.users.Load() == 0 })
	if i >= 0 && len(ws.cached) >= keep {
		w = ws.cached[i]
		ws.cached = slices.Delete(ws.cached, i, i+1)
	} else {
		w = &window{reader: log.NewReader()}
	}
	for _, before := range ws.cached {
		if before.Offsets.End == from { // its reader is in the right place
			w.reader, before.reader = before.reader, w.reader
			break
		}
	}
	w.users.Store(1)
	w.begun = false
	return w
}

func (ws *windows) add(w *window, keep int) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for _, other := range ws.cached {
		if other.Offsets == w.Offsets && other.Router == w.Router && other.run.SharesMemory(&w.run) {
			return // two consumers read it at once
		}
	}
	if over := len(ws.cached) + 1 - keep; over > 0 {
		ws.cached = slices.Delete(ws.cached, 0, over)
	}
	ws.cached = append(ws.cached, w)
}

// window returns, in use, one that holds from. s.mu is held, but is let go while
// the log is read; the subscription may then have ended.
func (s *Subscription) window(ctx context.Context, from Offset, count int) (*window, error) {
	router := s.dispatcher.Router()
	if w := s.windows.find(from, router); w != nil {
		return w, nil
	}
	consumers, end := max(len(s.attachments), 1), s.topic.committedEnd()
	s.unlock()
	w, err := s.read(ctx, Range{First: from, End: end}, count, consumers, router)
	s.mu.Lock()
	if s.ended == nil {
		s.dispatcher.Appended(end)
	}
	if len(s.attachments) == 0 {
		s.windows.clear()
	}
	return w, err
}

// read returns, in use, a window on the start of backlog. No lock is held.
func (s *Subscription) read(ctx context.Context, backlog Range, count, consumers int, router *dispatch.Router) (*window, error) {
	size := readBytes
	if consumers > 1 && router.Needs(wire.FlagKeys) { // only some of what is read will be for this consumer
		size = min(max(consumers*keyedShareBytes, readBytes), maxKeyedWindowBytes)
		if count = min(count, size/consumers+1) * consumers; backlog.Len() > leastWindow {
			// Let the others take their part of the last window while it is at hand. One
			// that ran far ahead would leave each of them to read everything again.
			runtime.Gosched()
			if w := s.windows.find(backlog.First, router); w != nil {
				return w, nil
			}
		}
	}
	keep := min(windowsPerConsumer*consumers, maxCachedBytes/size)
	w := s.windows.blank(backlog.First, s.topic.storage, keep)
	s.topic.tasks.gates.New(env.Read).Pass()
	if err := w.fill(ctx, backlog.First, int(min(uint64(max(count, leastWindow)), backlog.Len())), size, router, uint64(s.id)); err != nil {
		return nil, err
	}
	s.windows.add(w, keep)
	return w, nil
}

// fill reads about count messages or size bytes, and leaves them pinned.
func (w *window) fill(ctx context.Context, from Offset, count, size int, router *dispatch.Router, subscription uint64) (err error) {
	if w.run, err = w.reader.Read(ctx, from, count, size); err != nil {
		return err
	}
	w.Window = dispatch.Window{Offsets: w.run.Offsets, Router: router, Ends: w.Ends[:0], Routes: w.Routes[:0], Void: w.Void[:0]}
	if err := store.Guard(func() error { return w.survey(from, max(size, plainWindowBytes), subscription) }); err != nil {
		w.run.Release()
		return err
	}
	w.unpacker.Load(w.batches)
	return nil
}

// survey notes what dispatch needs to know of each batch, so that dispatch,
// which holds a lock, never touches a mapping.
func (w *window) survey(from Offset, plainBytes int, subscription uint64) error {
	routed, length := w.Router.Needs(w.run.Flags), 0
	for b := range wire.Batches(w.run.Bytes) {
		// A gap may cover far too many offsets to route, so it is a window of its own.
		gap := b.Kind() != wire.KindData && b.Count() > 0
		if gap && length > 0 {
			break
		}
		if b.Flags()&wire.FlagAddressed != 0 {
			x, err := b.Extensions()
			if err != nil {
				return err
			}
			if x.Address != subscription {
				w.Void = append(w.Void, b.Offsets())
			}
		} else if gap {
			w.Void = append(w.Void, b.Offsets())
		}
		if routed && !gap {
			if err := w.route(b); err != nil {
				return err
			}
		}
		length += len(b.Bytes())
		w.Ends = append(w.Ends, b.Offsets().End)
		if w.Bytes += max(len(b.Bytes()), b.PlainBytes()); gap || w.Bytes >= plainBytes && b.Offsets().End > from {
			break
		}
	}
	w.Offsets.End, w.batches = w.Ends[len(w.Ends)-1], w.run.Bytes[:length]
	return nil
}

func (w *window) route(b wire.Batch) error {
	if b.Kind() != wire.KindData || !w.Router.Needs(b.Flags()) {
		w.AddRoutes(dispatch.Route{}, b.Count())
		return nil
	}
	err := w.decoder.Reset(b)
	for err == nil && w.decoder.More() {
		o := w.decoder.Offset()
		var n int
		if n, err = w.decoder.NextAlike(&w.record); err == nil {
			w.AddRoutes(w.Router.Route(o, &w.record), n)
		}
	}
	return err
}
