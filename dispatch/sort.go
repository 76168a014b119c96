package dispatch

import (
	"fmt"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/wire"
)

// To sort a message is to find its lane, and whether it has a key, and to put its
// offset in that lane's set. That takes a read of the log, so it is done lazily, a
// window at a time, as consumers ask for messages. Offsets that come back, as after
// a nack, are sorted again: remembering a lane for each would cost more.

// unavailable returns the bits, of the word at base, of the messages that sorting
// passes over because they are acked or in another place.
func (d *Dispatcher) unavailable(base wire.Offset) uint64 {
	bits := d.progress.acked.Bits(base) | d.delayed.Bits(base) | d.inFlight.Bits(base) | d.pendingDeadLetters.Bits(base)
	if !d.config.Options.StrictOrder { // with StrictOrder a retry is sorted, so that it blocks its key
		bits |= d.progress.retrying.Bits(base)
	}
	return bits
}

// fresh returns the first fresh message, having moved d.next up to it.
func (d *Dispatcher) fresh() (wire.Offset, bool) {
	d.next = max(d.next, d.progress.Floor())
	for w := range cursor.Words(wire.Range{First: d.next, End: d.end}) {
		w = w.And(^d.unavailable(w.Base))
		if w.Bits != 0 {
			d.next = w.First()
			return d.next, true
		}
	}
	d.next = max(d.next, d.end)
	return 0, false
}

// Unsorted returns the first message below end whose lane is not known. Sorting
// goes only as far as consumers need, unless the caller drives it with this and Sort.
func (d *Dispatcher) Unsorted(end wire.Offset) (wire.Offset, bool) {
	o, ok := d.unsorted.First()
	if !ok {
		o, ok = d.fresh()
	}
	return o, ok && o < end
}

// Sort sorts the messages of w into their lanes.
func (d *Dispatcher) Sort(w *Window) {
	if w.Router == d.router {
		d.sort(w)
		d.wakeIdle()
	}
}

// sort sorts the messages of w that have come back, and the fresh ones if w holds
// d.next. Fresh messages are only ever sorted in order.
func (d *Dispatcher) sort(w *Window) {
	within := wire.Range{First: w.Offsets.First, End: min(w.Offsets.End, d.end)}
	d.skipVoid(w)
	if d.unsorted.Len() > 0 {
		for word := range d.unsorted.Words(within) {
			d.sortWord(w, d.unsorted.RemoveWord(word))
		}
	}
	if within.Contains(d.next) {
		fresh := wire.Range{First: d.next, End: within.End}
		d.next = within.End
		for word := range cursor.Words(fresh) {
			d.sortWord(w, word.And(^d.unavailable(word.Base)))
		}
	}
}

// sortWord puts each message of word, which w covers, where its route says.
func (d *Dispatcher) sortWord(w *Window, word cursor.Word) {
	if len(w.Routes) == 0 {
		d.base.ready.AddWord(word.And(^d.progress.retrying.Bits(word.Base)))
		return
	}
	for word.Bits != 0 {
		// Collect the messages that go to the same set as the first, a run at a time.
		first, same := w.route(word.First()), word.And(0)
		for rest := word; rest.Bits != 0; {
			r := w.route(rest.First())
			run := rest.Bits & (1<<(w.Offsets.First+wire.Offset(r.end)-word.Base) - 1)
			if r.lane == first.lane && (r.key == 0) == (first.key == 0) && r.action == first.action {
				same.Bits |= run
			}
			rest.Bits &^= run
		}
		word.Bits &^= same.Bits
		switch retrying := d.progress.retrying.Bits(word.Base); {
		case first.action == actionDiscard:
			d.skip(same)
		case first.action == actionDeadLetter:
			d.markDeadLetter(same, fmt.Sprintf("lane %q was retired", first.lane))
		case first.key != 0 && first.action == actionDeliver:
			d.laneFor(first.lane).keyed.AddWord(same)
		default:
			d.laneFor(first.lane).ready.AddWord(same.And(^retrying))
		}
	}
}

// skip acks, unseen, messages that the caller has already taken out of their place.
func (d *Dispatcher) skip(w cursor.Word) {
	d.totals.Skipped += uint64(w.Len())
	d.progress.retrying.RemoveWord(w)
	d.markAcked(w)
}

// SkipUnwanted acks the messages of w, from the floor on, that no consumer would be given,
// and stops at the first that one might be. Take does the same as it comes across them,
// so this is for when no consumer is asking and the floor is in the way of retention.
func (d *Dispatcher) SkipUnwanted(w *Window) {
	floor := d.progress.Floor()
	if w.Router != d.router || !w.Offsets.Contains(floor) {
		return
	}
	d.skipVoid(w)
	run := wire.Range{First: floor, End: floor}
	for run.End < min(w.Offsets.End, d.end) && d.unwanted(w, run.End) {
		run.End++
	}
	d.totals.Skipped += d.ackAnywhere(run)
}

// unwanted reports whether the message at o, in w, is acked or would be acked unseen.
func (d *Dispatcher) unwanted(w *Window, o wire.Offset) bool {
	if word := cursor.WordOf(o); d.progress.acked.Bits(word.Base)&word.Bits != 0 {
		return true
	}
	if d.inFlight.Contains(o) || d.pendingDeadLetters.Contains(o) {
		return false
	}
	r := w.route(o)
	return r.action == actionDiscard || r.action == actionFilter && d.laneFor(r.lane).servedBy != nil
}

// skipVoid acks the offsets of w that are not for this subscription.
func (d *Dispatcher) skipVoid(w *Window) {
	for _, r := range w.Void {
		if r.End <= d.end {
			d.totals.Skipped += d.ackAnywhere(r)
		}
	}
}
