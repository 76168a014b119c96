package dispatch

import (
	"fmt"
	"time"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/wire"
)

// Current returns ErrStaleEpoch unless e is the current epoch, and then counts
// n refusals. Ack, AckThrough, Nack, Release, Reject, HandedOver and Extend take
// no epoch, so the caller must ask this first.
func (d *Dispatcher) Current(e wire.Epoch, n uint64) error {
	if e == d.epoch {
		return nil
	}
	d.totals.Stale += min(n, uint64(d.end))
	return fmt.Errorf("%w: %d, and the subscription is in epoch %d", wire.ErrStaleEpoch, e, d.epoch)
}

// land takes out of flight what c holds in r that pick selects. The result is
// valid until the next call.
func (d *Dispatcher) land(c *Consumer, r wire.Range, pick func(*flight) uint64) []flight {
	d.scratch = c.flights.extract(d.scratch[:0], r, pick)
	for i := range d.scratch {
		f := &d.scratch[i]
		n := f.Len()
		c.inFlight -= n
		c.bytes -= n * int(f.size)
		f.lane.inFlight -= n
		d.held.RemoveWord(f.Word)
		d.progress.handed.RemoveWord(f.Word)
		d.keys.landed(d, f)
	}
	return d.scratch
}

// takeBack is land for messages that are not acked. A late ack for them counts.
func (d *Dispatcher) takeBack(c *Consumer, r wire.Range, pick func(*flight) uint64) []flight {
	landed := d.land(c, r, pick)
	if len(landed) > 0 {
		c.lapsed.Remove(wire.Range{End: d.progress.Floor()})
	}
	for _, f := range landed {
		c.lapsed.AddWord(f.Word)
	}
	return landed
}

// done acks messages that have been taken out of wherever they were.
func (d *Dispatcher) done(w cursor.Word) {
	d.progress.acked.AckWord(w)
	d.progress.failures.Clear(w)
	d.suspect.RemoveWord(w)
	d.keys.done(d, w)
}

func (d *Dispatcher) ackLanded(landed []flight) (n uint64) {
	for i := range landed {
		d.done(landed[i].Word)
		n += uint64(landed[i].Len())
	}
	d.totals.Acked += n
	return n
}

// Ack acks the messages of rs that were delivered to c, whether or not it still
// holds them. It gives ErrInvalid if they have others that are not acked.
func (d *Dispatcher) Ack(c *Consumer, rs ...wire.Range) (first error) {
	for len(rs) > 0 {
		// Scattered acks, as keys and lanes make them, go a word at a time.
		word, n := gather(rs)
		if n < 2 || !d.ackHeld(c, word) {
			n = max(n, 1)
			for _, r := range rs[:n] {
				if err := d.ackRange(c, r); first == nil {
					first = err
				}
			}
		}
		rs = rs[n:]
	}
	d.roomChanged(c)
	return first
}

// gather returns the first n ranges, which are as many as fit in one word.
func gather(rs []wire.Range) (word cursor.Word, n int) {
	whole := cursor.Word{Base: cursor.WordOf(rs[0].First).Base, Bits: bitsIf(true)}
	for word.Base = whole.Base; n < len(rs); n++ {
		part := whole.Within(rs[n])
		if part.Bits == 0 || uint64(part.Len()) != rs[n].Len() {
			break
		}
		word.Bits |= part.Bits
	}
	return word, n
}

// ackHeld acks what c holds of word, and reports whether that was all of it.
func (d *Dispatcher) ackHeld(c *Consumer, word cursor.Word) bool {
	around := wire.Range{First: word.First(), End: word.Last() + 1}
	return d.ackLanded(d.land(c, around, func(*flight) uint64 { return word.Bits })) == uint64(word.Len())
}

func (d *Dispatcher) ackRange(c *Consumer, r wire.Range) error {
	if d.ackLanded(d.land(c, r, inPass(wire.AnyPass))) == r.Len() {
		return nil
	}
	for w := range c.lapsed.Words(r) {
		for late := range c.lapsed.RemoveWord(w).And(^d.progress.acked.Bits(w.Base)).Ranges() {
			d.totals.Acked += d.finish(late)
		}
	}
	for w := range cursor.Words(wire.Range{First: max(r.First, d.progress.Floor()), End: r.End}) {
		if w = w.And(^d.progress.acked.Bits(w.Base)); w.Bits != 0 {
			return fmt.Errorf("%w ack: offset %d was not delivered to consumer %q", wire.ErrInvalid, w.First(), c.Name())
		}
	}
	return nil
}

// AckThrough acks the delivery of o in pass p, and what c holds that was handed
// over before it. With AnyPass it acks all that c holds up to o.
func (d *Dispatcher) AckThrough(c *Consumer, p wire.Pass, o wire.Offset) {
	through := wire.Range{End: min(o, cursor.Everything().End-1) + 1}
	d.ackLanded(d.land(c, cursor.Everything(), func(f *flight) uint64 {
		if p == wire.AnyPass || f.pass == p {
			return f.Within(through).Bits
		}
		return bitsIf(f.pass < p)
	}))
	if c.lapsed.Contains(o) {
		d.totals.Acked += d.finish(wire.Range{First: o, End: o + 1})
	}
	d.roomChanged(c)
}

// Nack fails an attempt. The messages come again after delay, or if that is not
// positive, after the subscription's back-off.
func (d *Dispatcher) Nack(c *Consumer, p wire.Pass, r wire.Range, delay time.Duration) {
	if delay <= 0 {
		delay = backOff
	}
	for _, f := range d.takeBack(c, r, inPass(p)) {
		d.fail(f.Word, delay, "nacked")
	}
	d.roomChanged(c)
}

// Release gives messages back at no cost.
func (d *Dispatcher) Release(c *Consumer, p wire.Pass, r wire.Range) {
	for _, f := range d.takeBack(c, r, inPass(p)) {
		d.requeue(f.Word)
	}
	d.roomChanged(c)
}

// Reject sends messages to the dead-letter topic.
func (d *Dispatcher) Reject(c *Consumer, p wire.Pass, r wire.Range, reason string) {
	if reason != "" {
		reason = ": " + reason
	}
	for _, f := range d.takeBack(c, r, inPass(p)) {
		d.progress.failures.Increment(f.Word)
		d.totals.Failed += uint64(f.Len())
		d.condemn(f.Word, "rejected"+reason)
	}
	d.roomChanged(c)
}

// HandedOver says that the application behind a prefetching consumer has been
// given these messages.
func (d *Dispatcher) HandedOver(c *Consumer, p wire.Pass, r wire.Range, now Instant) {
	pass := inPass(p)
	d.retime(c, r, d.timeout(0, now), func(f *flight) uint64 { return pass(f) & bitsIf(!f.seen) })
}

// Extend makes the ack timeout of messages that have been handed over end after
// by, or if that is not positive, after a whole timeout. A report of a
// hand-over always precedes it.
func (d *Dispatcher) Extend(c *Consumer, p wire.Pass, r wire.Range, by time.Duration, now Instant) {
	pass := inPass(p)
	d.retime(c, r, d.timeout(by, now), func(f *flight) uint64 { return pass(f) & bitsIf(f.seen) })
}

func (d *Dispatcher) retime(c *Consumer, r wire.Range, deadline Instant, pick func(*flight) uint64) {
	d.scratch = c.flights.extract(d.scratch[:0], r, pick)
	for _, f := range d.scratch {
		f.seen, f.deadline = true, deadline
		c.flights.add(f)
		d.handedOver(f.Word, deadline)
	}
}

func (d *Dispatcher) handedOver(w cursor.Word, deadline Instant) {
	d.deadline = min(d.deadline, deadline)
	if d.config.Options.MaxAttempts > 0 {
		d.progress.handed.AddWord(w)
	}
}

// timeout returns when an ack timeout of the given length, or by default of the
// subscription's, would end. A subscription without one has no other either.
func (d *Dispatcher) timeout(length time.Duration, now Instant) Instant {
	if !d.Timed() {
		return Never
	}
	if length <= 0 {
		length = d.config.Options.AckTimeout
	}
	return now.add(length)
}

func (d *Dispatcher) expire(c *Consumer, now Instant) {
	for _, f := range d.takeBack(c, cursor.Everything(), func(f *flight) uint64 { return bitsIf(f.deadline <= now) }) {
		d.fail(f.Word, backOff, "ack timeout")
	}
	for _, f := range c.flights.all() {
		d.deadline = min(d.deadline, f.deadline)
	}
	d.roomChanged(c)
}

// Skip acks the messages of r, wherever they are.
func (d *Dispatcher) Skip(r wire.Range) {
	d.totals.Skipped += d.finish(wire.Range{First: r.First, End: min(r.End, d.end)})
}

// finish acks the messages of r wherever they are, and returns how many were
// not acked before. It is the slow way, for all but acks by the holder.
func (d *Dispatcher) finish(r wire.Range) uint64 {
	p := d.progress
	had := p.acked.Len()
	if r.Len() == 0 {
		return 0
	}
	if p.acked.Ack(r); p.acked.Len() == had {
		return 0
	}
	for _, s := range [...]*cursor.Set{&p.retrying, &d.waiting, &d.unsorted, &d.dying, &d.suspect} {
		s.Remove(r)
	}
	for _, plane := range p.failures.Planes() {
		plane.Remove(r)
	}
	for _, l := range d.lanes {
		l.ready.Remove(r)
		l.keyed.Remove(r)
	}
	for _, c := range d.consumers {
		d.land(c, r, inPass(wire.AnyPass))
		for w := range c.queue.Words(r) {
			c.crew.queued -= c.queue.RemoveWord(w).Len()
		}
	}
	d.keys.finished(d, r)
	for _, c := range d.consumers {
		if c.full && c.room() > 0 {
			d.wake(c)
		}
	}
	d.rouse()
	return p.acked.Len() - had
}
