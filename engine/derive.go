package engine

import (
	"context"
	"errors"
	"math"

	"github.com/reel/reel/internal/store"
	"github.com/reel/reel/wire"
)

// Due times and producers' sequences derive from the log. They are saved with the
// position that they have reached, and loading replays the log from there.

// deriver finds what a batch adds to the derived state. That needs no lock.
type deriver struct {
	decoder wire.Decoder
	record  Record

	producer []byte
	sequence uint64
	laned    bool
	timers   []store.Timer // with offsets from the start of the batch
}

func (d *deriver) inspect(b wire.Batch, now int64) error {
	if b.Flags()&^wire.FlagKeys == 0 { // the usual batch, which adds nothing
		d.producer, d.laned, d.timers = nil, false, d.timers[:0]
		return nil
	}
	x, err := b.Extensions()
	d.producer, d.sequence, d.laned, d.timers = x.Producer, x.Sequence, b.Flags()&wire.FlagLanes != 0, d.timers[:0]
	if err != nil || b.Flags()&wire.FlagDue == 0 {
		return err
	}
	err = d.decoder.Reset(b)
	for i := Offset(0); err == nil && d.decoder.More(); i++ {
		if err = d.decoder.Next(&d.record); err != nil || d.record.Meta.NotBefore.IsZero() {
			continue
		}
		if due := nanos(d.record.Meta.NotBefore); due > max(now, 0) {
			d.timers = appendTimer(d.timers, store.Timer{Due: due, Offsets: Range{First: i, End: i + 1}})
		}
	}
	return err
}

func appendTimer(timers []store.Timer, t store.Timer) []store.Timer {
	if n := len(timers); n > 0 && timers[n-1].Due == t.Due && timers[n-1].Offsets.End == t.Offsets.First {
		timers[n-1].Offsets.End = t.Offsets.End
		return timers
	}
	return append(timers, t)
}

// withhold keeps what is written next from consumers, until it has been accounted
// for and reveal is called. The usual batch needs neither. t.mu is held.
func (t *Topic) withhold() { t.horizon.Store(uint64(t.derived)) }
func (t *Topic) reveal()   { t.horizon.Store(math.MaxUint64) }

// derive accounts for an inspected batch that was stored at r. t.mu is held.
func (t *Topic) derive(d *deriver, r Range, now int64) {
	if len(d.producer) > 0 {
		t.producers.store(d.producer, store.StoredBatch{Sequence: d.sequence, First: r.First}, now)
	}
	t.laned = t.laned || d.laned
	if len(d.timers) > 0 {
		for i := range d.timers {
			timer := &d.timers[i]
			timer.Offsets = Range{First: r.First + timer.Offsets.First, End: r.First + timer.Offsets.End}
			t.waiting.Add(timer.Offsets)
		}
		t.delays.add(d.timers)
		for _, s := range t.subscriptions() {
			s.tell(d.timers, s.dispatcher.Delay)
		}
	}
	t.derived = r.End
}

// release hands over messages whose NotBefore has come. t.mu is held.
func (t *Topic) release(timers []store.Timer) {
	for _, timer := range timers {
		t.waiting.Remove(timer.Offsets)
	}
	for _, s := range t.subscriptions() {
		s.tell(timers, s.dispatcher.Due)
	}
}

func (s *Subscription) tell(timers []store.Timer, event func(Range)) {
	if s.lock() != nil {
		return
	}
	defer s.unlock()
	for _, timer := range timers {
		event(timer.Offsets)
	}
}

func (t *Topic) loadDerived(ctx context.Context) (err error) {
	t.laned = t.record.Load().Laned
	if t.producers.byName, err = t.storage.Producers(ctx); err != nil {
		return err
	}
	if err := errors.Join(t.storage.LoadWaiting(ctx, &t.waiting), t.delays.open(ctx, store.Delays())); err != nil {
		return err
	}
	t.waiting.Track()

	var d deriver
	now, end := t.engine.now(), t.storage.Committed()
	reader := t.storage.NewReader()
	for from := max(t.mark.Applied, t.storage.Start()); from < end; {
		next, err := visit(ctx, reader, from, end, readBytes, func(batches []byte) error {
			t.mu.Lock()
			defer t.mu.Unlock()
			for b := range wire.Batches(batches) {
				if b.Kind() != wire.KindData {
					continue
				}
				if err := d.inspect(b, now); err != nil {
					return err
				}
				t.derive(&d, b.Offsets(), b.Stamp().Time)
			}
			return nil
		})
		if damage, ok := errors.AsType[*DamageError](err); ok {
			next = damage.Offsets.End // whoever comes to read it is told
		} else if err != nil {
			return err
		}
		from = max(next, from+1)
	}
	t.derived = end
	t.reveal()
	t.delays.arm()
	return nil
}
