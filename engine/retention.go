package engine

import (
	"context"
	"fmt"
	"time"

	"github.com/reel/reel/wire"
)

// saveAndTrim saves, and removes what the topic's limits ask for if it is to
// hold need bytes more. t.saving is held.
//
// The new start is committed with the cursors that allow it, and only then is a
// file unlinked.
func (t *Topic) saveAndTrim(need int64) error {
	end := t.committedEnd()
	start, planErr := t.planTrim(need)
	for _, s := range t.subscriptions() {
		s.evict(start)
	}
	if err := t.saveFrom(start, nil); err != nil {
		return err
	}
	if t.planIsStale(end) {
		t.touch()
	}
	if start > t.storage.Start() {
		if err := t.storage.Trim(start); err != nil {
			return err
		}
	}
	return planErr
}

// planIsStale reports whether an ack or an append has come since a trim was
// planned for a log that ended at end. The save that followed may have taken it
// in, and then nothing else would have retention look again.
func (t *Topic) planIsStale(end Offset) bool {
	hold := t.heldBy.Load()
	return hold != nil && t.slowest().Offset != hold.Offset || t.Options().MaxAge > 0 && t.committedEnd() != end
}

// planTrim returns where the log should start. After an error, that is as far
// as it could tell.
func (t *Topic) planTrim(need int64) (Offset, error) {
	o, start := t.Options(), t.mark.Start
	var hold *wire.RetentionHold
	defer func() { t.heldBy.Store(hold) }()
	if o.MaxBytes == 0 && o.MaxAge == 0 {
		return start, nil
	}
	if t.engine.keepAll.Load() {
		t.trimSoon.set(time.Second)
		return start, nil
	}
	now, slowest, size := t.engine.now(), t.slowest(), t.storage.Bytes()+need
	t.noteEarlyStamps(now, o.MaxAge)
	for unit, err := range t.storage.TrimUnits(t.life) {
		if err != nil || unit.Offsets.Len() == 0 && !unit.Sealed {
			return start, err
		}
		tooBig := o.MaxBytes > 0 && size > o.MaxBytes
		if expiry := t.expiry(unit.Offsets.End, unit.LastTime); !tooBig && now < expiry {
			t.trimSoon.setWall(expiry, now)
			if !unit.Sealed && now >= t.expiry(unit.Offsets.First+1, unit.FirstTime) {
				_, err = t.seal() // or a trickle would keep it young for ever
			}
			return start, err
		}
		if slowest != nil && slowest.Offset < unit.Offsets.End && (!tooBig || !t.mayEvict(slowest)) {
			hold = slowest
			break
		}
		if !unit.Sealed {
			// If it has been appended to meanwhile, the next save looks again.
			if end, err := t.seal(); err != nil || end != unit.Offsets.End {
				return start, err
			}
		}
		if unit.Offsets.End > t.committedEnd() {
			break
		}
		if start, size = max(start, unit.Offsets.End), size-unit.Bytes; !unit.Sealed {
			break
		}
	}
	return start, nil
}

// seal ends the active unit, and returns where.
func (t *Topic) seal() (Offset, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.storage.Roll(); err != nil {
		return 0, err
	}
	return t.storage.Written(), t.storage.Sync()
}

const stateDamaged = "damaged"

// mayEvict reports whether MaxBytes overrides a hold.
func (t *Topic) mayEvict(hold *wire.RetentionHold) bool {
	return t.Options().Evict && hold.State != stateDamaged
}

// slowest returns the lowest unacked message that retention must keep. A cursor
// that cannot be read keeps everything.
func (t *Topic) slowest() (hold *wire.RetentionHold) {
	for name := range t.damaged {
		return &wire.RetentionHold{Subscription: name, Offset: t.mark.Start, State: stateDamaged}
	}
	for _, s := range t.subscriptions() {
		if s.Options().Transient {
			continue
		}
		s.mu.Lock()
		floor, damaged := s.dispatcher.Progress().Floor(), s.damage != nil
		if damaged || hold == nil || floor < hold.Offset {
			hold = &wire.RetentionHold{Subscription: s.name, Offset: floor, State: stateDamaged}
			if !damaged {
				hold.State = s.dispatcher.Oldest().State
			}
		}
		s.mu.Unlock()
		if damaged {
			break
		}
	}
	return hold
}

// evict applies to a subscription that has ended too, since it is saved once more.
func (s *Subscription) evict(start Offset) {
	if s.lock() != nil {
		s.mu.Lock()
	}
	defer s.unlock()
	s.dispatcher.Evict(start)
}

// earlyStamp says that all messages below end had been appended by a time.
//
// Append times never go back, so after the clock has jumped ahead and returned
// they are all in the future. Units then age from when this was noticed.
type earlyStamp struct {
	end Offset
	at  int64
}

func (t *Topic) noteEarlyStamps(now int64, maxAge time.Duration) {
	for len(t.early) > 0 && t.early[0].end <= t.mark.Start {
		t.early = t.early[1:]
	}
	end, n := t.committedEnd(), len(t.early)
	if maxAge == 0 {
		return
	}
	if _, lastAppend := t.storage.Synced(); lastAppend <= later(now, time.Second) || n > 0 && t.early[n-1].end == end {
		return
	}
	// Rounding up keeps the list short, and errs on the side of keeping data.
	if n > 0 && now <= t.early[n-1].at {
		t.early[n-1].end = end
	} else {
		t.early = append(t.early, earlyStamp{end, later(now, maxAge/16)})
	}
}

// expiry returns when the messages below end, the last of them stamped at a
// time, are all past MaxAge.
func (t *Topic) expiry(end Offset, stamped int64) int64 {
	maxAge := t.Options().MaxAge
	if maxAge == 0 {
		return never
	}
	for _, stamp := range t.early {
		if stamp.end >= end {
			return later(min(stamp.at, stamped), maxAge)
		}
	}
	return later(stamped, maxAge)
}

// makeRoom trims the topic so that a batch of size bytes may fit, or says why it cannot.
func (t *Topic) makeRoom(ctx context.Context, size int64) error {
	if e := t.engine; e.keepAll.Load() {
		if err := e.enter(ctx, e.copying); err != nil {
			return err
		}
		e.copying.release()
	}
	if err := t.enter(ctx); err != nil {
		return err
	}
	defer t.saving.release()
	most := t.Options().MaxBytes
	if most > 0 && size > most {
		return fmt.Errorf("%w: batch of %d bytes is over topic %q's MaxBytes of %d", ErrTooLarge, size, t.name, most)
	}
	if err := t.storage.Sync(); err != nil { // only committed units can go
		return t.fail(err)
	}
	if err := t.saveAndTrim(size); err != nil {
		return err
	}
	// Other appends may have taken the room, and a hold may be only on MaxAge.
	if hold := t.heldBy.Load(); hold != nil && !t.mayEvict(hold) && most > 0 && t.storage.Bytes()+size > most {
		return t.explainFull(fmt.Errorf("%w: it is at its MaxBytes of %d", ErrFull, most))
	}
	return nil
}

func (t *Topic) explainFull(err error) error {
	if hold := t.heldBy.Load(); hold != nil {
		return fmt.Errorf("topic %q: %w; subscription %q has not acked offset %d (%s)",
			t.name, err, hold.Subscription, hold.Offset, hold.State)
	}
	return fmt.Errorf("topic %q: %w", t.name, err)
}
