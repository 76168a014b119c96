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
)

// A message that has used up its attempts, or been rejected, moves to another topic.
// No write spans two topics, so the move has two steps: append the dead letter and
// sync it, and only then ack the original. A crash in between leaves a second copy,
// and never loses the message.

// originHeaders are the keys of the headers that a dead letter has before its own.
var originHeaders = [...]string{
	"reel-origin-topic", "reel-origin-subscription", "reel-origin-offset", "reel-attempts", "reel-reason",
}

// deadLettersPerSync is about how many messages share one sync on their way to or from
// a dead-letter topic.
const deadLettersPerSync = 1024

// deadLetterMover moves one subscription's messages to its dead-letter topic, and back.
type deadLetterMover struct {
	sub *loadedSubscription
	// mu is held for a whole move in either direction, so that no message moves twice.
	mu        ctxMutex
	timer     taskTimer // runs moveAll
	scheduled bool      // the timer is set, or its moveAll is not done; guarded by Subscription.mu
}

// openTopic opens the subscription's dead-letter topic.
func (dl *deadLetterMover) openTopic(ctx context.Context, create bool) (deadLetterTopic, error) {
	s := dl.sub
	t := s.topic
	name := t.effectiveOptions(s.name, s.options()).DeadLetter
	var o *TopicOptions
	if create {
		o = &TopicOptions{Format: t.options().Format}
	}
	return t.openDeadLetters(ctx, name, o)
}

// flush is moveAll, but if there is nothing to move it does not wait for dl.mu, which
// a long redrive may be holding.
func (dl *deadLetterMover) flush(ctx context.Context) {
	s := dl.sub
	s.mu.Lock()
	pending := s.dispatcher.Dying()
	s.mu.Unlock()
	if pending {
		dl.moveAll(ctx)
	}
}

// moveAll moves exhausted messages to the dead-letter topic. Those that it
// cannot move stay pending, and are tried again.
func (dl *deadLetterMover) moveAll(ctx context.Context) {
	s := dl.sub
	if err := dl.mu.lock(ctx); err != nil {
		return
	}
	defer dl.mu.unlock()
	var dead []dispatch.Dead
	var written []Offset
	var epoch Epoch
	var err error
	for {
		if err := s.lock(); err != nil {
			return
		}
		for _, o := range written {
			s.dispatcher.Buried(epoch, o)
		}
		if err != nil {
			s.lastError = fmt.Errorf("cannot dead-letter: %w", err)
			dl.timer.set(retryInterval)
			s.unlock()
			return
		}
		epoch, dead = s.dispatcher.Epoch(), s.dispatcher.NextDead(dead[:0], deadLettersPerSync)
		if len(dead) == 0 {
			dl.scheduled = false
			if len(written) > 0 {
				s.lastError = nil
			}
			s.unlock()
			return
		}
		s.unlock()
		written, err = dl.write(ctx, dead)
	}
}

// write appends dead letters, and returns the offsets of those that are durable.
// One that is refused does not hold back the others.
func (dl *deadLetterMover) write(ctx context.Context, dead []dispatch.Dead) (written []Offset, first error) {
	ctx, cancel := dl.sub.topic.whileOpen(ctx)
	defer cancel()
	to, err := dl.openTopic(ctx, true)
	if err != nil {
		return nil, err
	}
	for len(dead) > 0 {
		run := Range{First: dead[0].Offset, End: dead[0].Offset + 1}
		for int(run.Len()) < len(dead) && dead[run.Len()].Offset == run.End {
			run.End++
		}
		err := dl.sub.topic.scan(ctx, run, func(m Message) bool {
			err := to.store(ctx, dl.wrap(m, dead[m.Offset-run.First]))
			first = cmp.Or(first, err)
			if err == nil {
				written = append(written, m.Offset)
			}
			return true
		})
		first, dead = cmp.Or(first, err), dead[run.Len():]
	}
	if err := to.flush(ctx); err != nil {
		return nil, err
	}
	return written, first
}

// wrap returns the dead letter for m: its record with the origin headers, and no
// delay.
func (dl *deadLetterMover) wrap(m Message, d dispatch.Dead) Record {
	values := [len(originHeaders)]string{
		dl.sub.topic.name, dl.sub.name, strconv.FormatUint(uint64(m.Offset), 10), strconv.Itoa(d.Attempts), d.Reason,
	}
	headers := make([]Header, len(originHeaders), len(originHeaders)+len(m.Headers))
	for i, key := range originHeaders {
		headers[i] = Header{Key: key, Value: []byte(values[i])}
	}
	m.Headers, m.Meta.NotBefore = append(headers, m.Headers...), time.Time{}
	return m.Record
}

// Redrive appends the subscription's dead letters to its topic again, as they
// first were and with no attempts used, and returns how many. No other
// subscription delivers these copies, though Read shows them. Each dead letter
// is sent back once, unless a crash comes in the middle; the dead-letter topic
// keeps it either way.
func (sub *Subscription) Redrive(ctx context.Context) (moved int, err error) {
	return sub.current().deadLetters.redrive(ctx)
}

// redrive sends the dead letters back in parts. After each part it saves how far it
// has got, so that a later call sends none of them again.
func (dl *deadLetterMover) redrive(ctx context.Context) (moved int, err error) {
	s := dl.sub
	dl.moveAll(ctx)
	if err := dl.mu.lock(ctx); err != nil {
		return 0, err
	}
	defer dl.mu.unlock()
	if err := s.lockIntact(); err != nil {
		return 0, err
	}
	s.unlock()
	from, err := dl.openTopic(ctx, false)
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
		part := Range{First: done.End, End: min(done.End+deadLettersPerSync, all.End)}
		scanErr := from.scan(ctx, part, func(m Message) bool {
			if r, mine := dl.unwrap(m.Record); mine {
				storeErr = s.topic.reappend(ctx, r, s.id)
				if storeErr != nil {
					return false
				}
				moved++
			}
			done.End = m.Offset + 1
			return true
		})
		err = cmp.Or(storeErr, scanErr)
		if err == nil {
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

// unwrap undoes wrap, and reports whether r came from this subscription. Several
// subscriptions may share a dead-letter topic.
func (dl *deadLetterMover) unwrap(r Record) (Record, bool) {
	n := len(originHeaders)
	if len(r.Headers) < n || string(r.Headers[0].Value) != dl.sub.topic.name || string(r.Headers[1].Value) != dl.sub.name ||
		!slices.EqualFunc(r.Headers[:n], originHeaders[:], func(h Header, key string) bool { return h.Key == key }) {
		return r, false
	}
	r.Headers = r.Headers[n:]
	return r, true
}
