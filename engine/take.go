package engine

import (
	"context"
	"errors"

	"github.com/reel/reel/dispatch"
	"github.com/reel/reel/internal/env"
	"github.com/reel/reel/wire"
)

// haul is messages that have been put in flight, with the window that holds them.
type haul struct {
	dispatch.Taken
	window *window // in use, unless nil
}

// errAgain says that there is nothing to return yet, and no reason to wait.
var errAgain = errors.New("look again")

// readError is trouble that ends when a read at the same offset succeeds.
type readError struct {
	error
	at Offset
}

// take puts up to most messages in flight to c, appending their spans to spans.
// If there are none it returns no window, and c is woken when there may be.
//
// s.mu is held, but may be let go meanwhile. The caller's proceed says whether
// it still makes sense to go on after that; if not, take gives errAgain.
func (s *Subscription) take(ctx context.Context, c *dispatch.Consumer, most int, spans []Span, proceed func() bool) (haul, error) {
	d := s.dispatcher
	from, room, ok := d.Peek(c)
	if !ok {
		return haul{}, nil
	}
	epoch := d.Epoch()
	w, err := s.window(ctx, from, min(most, room))
	if overtaken := d.Epoch() != epoch || !proceed(); overtaken || err != nil {
		if w != nil {
			w.release()
		}
		if overtaken || from < d.Progress().Floor() { // as when it was evicted under the read
			return haul{}, errAgain
		}
		s.trouble = readError{err, from}
		return haul{}, err
	}
	if failed, ok := s.trouble.(readError); ok && w.Offsets.Contains(failed.at) { //nolint:errorlint // never wrapped
		s.trouble = nil
	}
	h := haul{d.Take(c, &w.Window, most, spans, s.instant()), w}
	if len(h.Spans) == 0 {
		w.release()
		s.unlock() // a long stretch with nothing for c must not hold up the others
		s.mu.Lock()
		return haul{}, errAgain
	}
	return h, nil
}

// saveFirst makes a haul safe to pass on. No lock is held.
func (s *Subscription) saveFirst(h *haul) error {
	s.topic.tasks.gates.New(env.Handover).Pass()
	if !h.SaveFirst {
		return nil
	}
	if err := s.enter(context.Background()); err != nil {
		return err
	}
	defer s.topic.saving.release()
	return s.topic.save(nil)
}

// putBack releases a haul that could not be passed on because of err.
func (s *Subscription) putBack(c *dispatch.Consumer, h *haul, err error) {
	if s.lock() != nil {
		return
	}
	defer s.unlock()
	s.trouble = err
	for _, span := range h.Spans {
		if s.dispatcher.Epoch() == h.Epoch {
			s.dispatcher.Release(c, h.Pass, span.Range)
		}
	}
}

// sortAll finds the lane of every unacked message, which dispatch does only as
// far as consumers need.
func (s *Subscription) sortAll(ctx context.Context) error {
	for end := s.topic.committedEnd(); ctx.Err() == nil; {
		if err := s.lock(); err != nil {
			return err
		}
		from, ok := s.dispatcher.Unsorted(end)
		if !ok {
			s.unlock()
			return nil
		}
		w, err := s.window(ctx, from, wire.Unlimited)
		if err == nil {
			if s.ended == nil {
				s.dispatcher.Sort(&w.Window)
			}
			w.release()
		} else if from < s.dispatcher.Progress().Floor() {
			err = nil
		}
		if s.unlock(); err != nil {
			return err
		}
	}
	return ctx.Err()
}
