package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/reel/reel/dispatch"
	"github.com/reel/reel/internal/store"
	"github.com/reel/reel/wire"
)

// A dead letter is the original record with these headers before its own.
var originHeaders = [...]string{
	"reel-origin-topic", "reel-origin-subscription", "reel-origin-offset", "reel-attempts", "reel-reason",
}

// moveAtOnce is about how many messages share one sync on their way to or from
// a dead-letter topic.
const moveAtOnce = 1024

// letters is a dead-letter topic: a Topic, or in a cluster one on any node.
type letters interface {
	store(ctx context.Context, r Record, address store.SubscriptionID) error
	// flush commits what has been stored.
	flush(ctx context.Context) error
	extent() (offsets Range, incarnation uint64)
	scan(ctx context.Context, r Range, f func(Message) bool) error
}

func (t *Topic) flush(context.Context) error { return t.storage.Sync() }
func (t *Topic) extent() (Range, uint64)     { return t.Offsets(), t.record.Load().Incarnation }

// deadLetters opens the topic that the subscription's exhausted messages go to.
func (s *Subscription) deadLetters(ctx context.Context, create bool) (letters, error) {
	t := s.topic
	name := t.inForce(s.name, s.Options()).DeadLetter
	var o *TopicOptions
	if create {
		o = &TopicOptions{Format: t.Options().Format}
	}
	return t.openDeadLetters(ctx, name, o)
}

// deadLetterOpener opens a dead-letter topic. If that is missing, it creates it with
// the options, or gives ErrNotFound if they are nil.
type deadLetterOpener func(ctx context.Context, name string, create *TopicOptions) (letters, error)

// openDeadLetterTopic is the deadLetterOpener of local topics.
func (e *Engine) openDeadLetterTopic(ctx context.Context, name string, create *TopicOptions) (letters, error) {
	dead, err := e.LookupTopic(ctx, name)
	if errors.Is(err, ErrNotFound) && create != nil {
		return e.Topic(ctx, name, *create)
	}
	return dead, err
}

// awaitBurials is buryAll, but if there is nothing to move it does not wait for
// its turn, which a long redrive may have.
func (s *Subscription) awaitBurials(ctx context.Context) {
	s.mu.Lock()
	dying := s.dispatcher.Dying()
	s.mu.Unlock()
	if dying {
		s.buryAll(ctx)
	}
}

// buryAll moves exhausted messages to the dead-letter topic. Those that it
// cannot move stay pending, and are tried again.
func (s *Subscription) buryAll(ctx context.Context) {
	if s.moving.take(ctx) != nil {
		return
	}
	defer s.moving.release()
	var dead []dispatch.Dead
	var buried []Offset
	var epoch Epoch
	var err error
	for s.lock() == nil {
		for _, o := range buried {
			s.dispatcher.Buried(epoch, o)
		}
		if err != nil {
			s.trouble = fmt.Errorf("cannot dead-letter: %w", err)
			s.burySoon.set(retryInterval)
		} else if epoch, dead = s.dispatcher.Epoch(), s.dispatcher.NextDead(dead[:0], moveAtOnce); len(dead) == 0 {
			s.burying = false
			if len(buried) > 0 {
				s.trouble = nil
			}
		}
		if s.unlock(); err != nil || len(dead) == 0 {
			return
		}
		buried, err = s.bury(ctx, dead)
	}
}

// bury appends dead letters, and returns the offsets of those that are durable.
// One that is refused does not hold back the others.
func (s *Subscription) bury(ctx context.Context, dead []dispatch.Dead) (buried []Offset, first error) {
	ctx, cancel := s.topic.whileOpen(ctx)
	defer cancel()
	to, err := s.deadLetters(ctx, true)
	if err != nil {
		return nil, err
	}
	for len(dead) > 0 {
		run := Range{First: dead[0].Offset, End: dead[0].Offset + 1}
		for int(run.Len()) < len(dead) && dead[run.Len()].Offset == run.End {
			run.End++
		}
		err := s.topic.scan(ctx, run, func(m Message) bool {
			err := to.store(ctx, s.deadLetter(m, dead[m.Offset-run.First]), 0)
			if first = cmp.Or(first, err); err == nil {
				buried = append(buried, m.Offset)
			}
			return true
		})
		first, dead = cmp.Or(first, err), dead[run.Len():]
	}
	if err := to.flush(ctx); err != nil {
		return nil, err
	}
	return buried, first
}

// whileOpen returns a context that also ends when the topic does, for a task of
// the topic's that waits on something else.
func (t *Topic) whileOpen(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(t.life, cancel)
	return ctx, func() {
		stop()
		cancel()
	}
}

func (s *Subscription) deadLetter(m Message, d dispatch.Dead) Record {
	values := [len(originHeaders)]string{
		s.topic.name, s.name, strconv.FormatUint(uint64(m.Offset), 10), strconv.Itoa(d.Attempts), d.Reason,
	}
	headers := make([]Header, len(originHeaders), len(originHeaders)+len(m.Headers))
	for i, key := range originHeaders {
		headers[i] = Header{Key: key, Value: []byte(values[i])}
	}
	m.Headers, m.Meta.NotBefore = append(headers, m.Headers...), time.Time{}
	return m.Record
}

// store queues a record that has been stored before, and so needs no lifting.
// With an address, only that subscription delivers it.
func (t *Topic) store(ctx context.Context, r Record, address store.SubscriptionID) error {
	a := appenders.Get().(*appender)
	defer a.release()
	if err := a.rebuild(r, address); err != nil {
		return err
	}
	_, _, err := t.write(ctx, a, a.builder.Unstamped(), t.engine.now())
	return err
}

// rebuild makes a batch of a record that has been stored before.
func (a *appender) rebuild(r Record, address store.SubscriptionID) error {
	o := wire.BatchOptions{Address: uint64(address)}
	o.Headers, r.Headers = wire.FitHeaders(r.Headers, &r.Meta)
	return errors.Join(a.builder.Reset(o), a.builder.Add(&r))
}

// Redrive appends the subscription's dead letters to its topic again, as they
// first were and with no attempts used, and returns how many. No other
// subscription delivers these copies, though Read shows them. Each dead letter
// is sent back once, unless a crash comes in the middle; the dead-letter topic
// keeps it either way.
func (s *Subscription) Redrive(ctx context.Context) (moved int, err error) {
	s.buryAll(ctx)
	if err := s.moving.take(ctx); err != nil {
		return 0, err
	}
	defer s.moving.release()
	if err := s.lockSound(); err != nil {
		return 0, err
	}
	s.unlock()
	from, err := s.deadLetters(ctx, false)
	if errors.Is(err, ErrNotFound) {
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	all, incarnation := from.extent()
	done := store.Redriven{Incarnation: incarnation}
	if before := s.record.Load().Redriven; before.Incarnation == done.Incarnation {
		done = before
	}
	for done.End = max(done.End, all.First); done.End < all.End && err == nil; {
		var storeErr error
		part := Range{First: done.End, End: min(done.End+moveAtOnce, all.End)}
		scanErr := from.scan(ctx, part, func(m Message) bool {
			if r, mine := s.original(m.Record); mine {
				if storeErr = s.topic.store(ctx, r, s.id); storeErr != nil {
					return false
				}
				moved++
			}
			done.End = m.Offset + 1
			return true
		})
		if err = cmp.Or(storeErr, scanErr); err == nil {
			done.End = part.End
		}
		// Whatever stopped it, what has been sent back must be remembered.
		err = cmp.Or(err, s.update(context.WithoutCancel(ctx), func(r *store.SubscriptionRecord) error {
			r.Redriven = done
			return nil
		}))
	}
	return moved, err
}

// original undoes deadLetter, if r is one of this subscription's.
func (s *Subscription) original(r Record) (Record, bool) {
	n := len(originHeaders)
	if len(r.Headers) < n || string(r.Headers[0].Value) != s.topic.name || string(r.Headers[1].Value) != s.name ||
		!slices.EqualFunc(r.Headers[:n], originHeaders[:], func(h Header, key string) bool { return h.Key == key }) {
		return r, false
	}
	r.Headers = r.Headers[n:]
	return r, true
}
