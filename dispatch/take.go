package dispatch

import (
	"github.com/reel/reel/cursor"
	"github.com/reel/reel/wire"
)

const (
	// reachAhead is how far past a delivery the saved reach is put. Further would
	// save less often, but make more messages suspect after a crash.
	reachAhead = 8192
	// wholeBatchBytes is about how much of a window one take of WholeBatches spans,
	// since that consumer is given the others' messages in between too.
	wholeBatchBytes = 256 << 10
)

// Peek returns the offset at which to read a window for c, and how many
// messages c has room for. If there is nothing for c, it is in Woken as soon as
// there may be.
func (d *Dispatcher) Peek(c *Consumer) (from wire.Offset, room int, ok bool) {
	c.asking = true
	if from, ok = d.peek(c); !ok {
		d.sleep(c)
		if c.crew != nil && c.crew.ranked {
			d.rouse() // it may have been woken ahead of a better one
		}
		return 0, 0, false
	}
	c.crew.unlink(c)
	return from, c.room(), true
}

// peek returns the lowest offset that c could take, or that must be sorted or
// assigned before that is known.
func (d *Dispatcher) peek(c *Consumer) (wire.Offset, bool) {
	if d.fenced || d.config.Paused || c.room() == 0 || !d.Active(c) || d.outranked(c) {
		return 0, false
	}
	d.keys.rebalance(d)
	lowest := d.end
	consider := func(s *cursor.Set, below wire.Offset) {
		if o, ok := s.First(); ok && o < below {
			lowest = min(lowest, o)
		}
	}
	consider(&d.unsorted, d.end)
	consider(&c.queue, d.end)
	for _, l := range c.crew.lanes {
		if d.mayServe(c, l) {
			consider(&l.ready, d.end)
			consider(&l.keyed, d.assignable(l))
		}
	}
	if lowest < d.end {
		return lowest, true
	}
	if d.overBudget(c.crew) {
		return 0, false
	}
	return d.fresh()
}

// mayServe keeps the one active role of a lane from moving while it is held.
func (d *Dispatcher) mayServe(c *Consumer, l *lane) bool {
	return l.inFlight == 0 || l.holder == c || !d.ordered()
}

// Taken describes a delivery.
type Taken struct {
	Epoch wire.Epoch
	Pass  wire.Pass
	Spans []wire.Span
	// Suspect is as in [wire.Delivery].
	Suspect bool
	// SaveFirst says that the Progress must be saved before the messages are passed on.
	SaveFirst bool
}

// Take puts up to most messages of w in flight to c, and appends them to spans.
// It may find none, as when w has been overtaken; Peek then says where to go on.
func (d *Dispatcher) Take(c *Consumer, w *Window, most int, spans []wire.Span, now Instant) Taken {
	t := Taken{Epoch: d.epoch, Spans: spans}
	from, ok := d.peek(c)
	if !ok || !w.Offsets.Contains(from) || w.Router != d.router {
		return t
	}
	d.sort(w)
	if len(w.Routes) > 0 {
		d.assign(c.crew, w)
	}
	terms := terms{deadline: Never, size: int32(w.Bytes / int(w.Offsets.Len()))}
	if !c.config.Prefetches {
		terms.seen, terms.deadline = true, d.timeout(0, now)
	}
	left := min(most, c.room())
	rest := wire.Range{First: from, End: w.Offsets.End}
	if c.config.WholeBatches {
		rest.End = min(rest.End, from+1+wire.Offset(wholeBatchBytes/max(terms.size, 1)))
	}
	for left > 0 && rest.First < rest.End {
		word := cursor.Word{Base: cursor.WordOf(rest.First).Base, Bits: ^uint64(0)}.Within(rest)
		rest.First = word.Last() + 1
		if word = d.offer(c, w, word); word.Bits == 0 {
			rest.First = d.nextOffer(c, rest)
			continue
		}
		word, left = d.ration(c, word, left, len(t.Spans) == len(spans))
		t.Spans = d.launch(c, w, word, terms, t.Spans)
	}
	if len(t.Spans) > len(spans) {
		if c.config.WholeBatches {
			last := t.Spans[len(t.Spans)-1].End - 1
			for word := range cursor.Words(wire.Range{First: last + 1, End: w.batchEnd(last)}) {
				t.Spans = d.launch(c, w, d.offer(c, w, word), terms, t.Spans)
			}
		}
		c.asking, t.Pass = false, c.pass
		t.Suspect, t.SaveFirst = d.guard(c, t.Spans[len(spans):])
	}
	d.rouse()
	return t
}

// nextOffer returns the first offset of r at which c may find a message, or r's end.
func (d *Dispatcher) nextOffer(c *Consumer, r wire.Range) wire.Offset {
	cutAtFirst := func(s *cursor.Set) {
		for word := range s.Words(r) {
			r.End = word.First()
			break
		}
	}
	cutAtFirst(&c.queue)
	for _, l := range c.crew.lanes {
		if d.mayServe(c, l) {
			cutAtFirst(&l.ready)
		}
	}
	return r.End
}

// offer returns the messages among word that c may take, having skipped those
// that their lane's filter does not pass.
func (d *Dispatcher) offer(c *Consumer, w *Window, word cursor.Word) cursor.Word {
	bits := c.queue.Bits(word.Base) & word.Bits
	for _, l := range c.crew.lanes {
		if !d.mayServe(c, l) {
			continue
		}
		ready := word.And(l.ready.Bits(word.Base))
		if len(d.router.filters) > 0 {
			unwanted := ready.And(0)
			for o := range ready.Offsets() {
				unwanted.Bits |= cursor.WordOf(o).Bits & bitsIf(w.route(o).fate == filtered)
			}
			d.skip(l.ready.RemoveWord(unwanted))
			ready.Bits &^= unwanted.Bits
		}
		bits |= ready.Bits
	}
	return word.And(bits)
}

// ration cuts word to the room that is left, and returns what is left then. A
// suspect that has already failed goes alone, so that if it kills its holder
// again it takes no other message's attempts with it.
func (d *Dispatcher) ration(c *Consumer, word cursor.Word, left int, first bool) (cursor.Word, int) {
	word = word.Lowest(left)
	if c.config.Prefetches || c.config.WholeBatches {
		return word, left - word.Len()
	}
	for o := range word.And(d.suspect.Bits(word.Base)).Offsets() {
		if failures, _ := d.progress.failures.Group(cursor.WordOf(o)); failures == 0 {
			continue
		}
		if first && o == word.First() {
			return cursor.WordOf(o), 0
		}
		return word.Within(wire.Range{End: o}), 0
	}
	return word, left - word.Len()
}

// launch puts offered messages in flight, and appends them to spans.
func (d *Dispatcher) launch(c *Consumer, w *Window, word cursor.Word, t terms, spans []wire.Span) []wire.Span {
	if word.Bits == 0 {
		return spans
	}
	if word.First() < c.after {
		c.pass++
	}
	c.after, t.pass = word.Last()+1, c.pass
	n := word.Len()
	if c.config.Pushed {
		c.permits -= n
	}
	c.delivered += uint64(n)
	d.totals.Delivered += uint64(n)
	d.held.AddWord(word)
	if t.seen {
		d.handedOver(word, t.deadline)
	}

	for _, t.lane = range c.crew.lanes {
		d.hold(c, flight{t.lane.ready.RemoveWord(word), t})
	}
	queued := c.queue.RemoveWord(word)
	c.crew.queued -= queued.Len()
	d.keys.launched(d, w, queued)
	for queued.Bits != 0 {
		name, same := w.route(queued.First()).lane, queued.And(0)
		for o := range queued.Offsets() {
			if w.route(o).lane == name {
				same.Bits |= cursor.WordOf(o).Bits
			}
		}
		t.lane = d.laneFor(name)
		d.hold(c, flight{same, t})
		queued.Bits &^= same.Bits
	}
	return d.appendSpans(spans, word)
}

func (d *Dispatcher) hold(c *Consumer, f flight) {
	n := f.Len()
	if n == 0 {
		return
	}
	c.flights.add(f)
	c.inFlight += n
	c.bytes += n * int(f.size)
	f.lane.holder = c
	f.lane.inFlight += n
	if f.lane.state == fallingBack {
		f.lane.fallbacks += uint64(n)
	}
}

func (d *Dispatcher) appendSpans(spans []wire.Span, word cursor.Word) []wire.Span {
	for word.Bits != 0 {
		failures, same := d.progress.failures.Group(word)
		r := same.FirstRange()
		if n := len(spans); n > 0 && spans[n-1].End == r.First && spans[n-1].Attempt == failures+1 {
			spans[n-1].End = r.End
		} else {
			spans = append(spans, wire.Span{Range: r, Attempt: failures + 1})
		}
		word.Bits &^= word.Within(r).Bits
	}
	return spans
}

// guard keeps a message that kills its holder from looping for ever. No message
// is delivered past the saved reach, so after a crash those below it are
// suspect; and each hand-over of a suspect is saved before it happens.
func (d *Dispatcher) guard(c *Consumer, spans []wire.Span) (suspect, saveFirst bool) {
	if d.config.Options.MaxAttempts == 0 {
		return false, false
	}
	for i := 0; i < len(spans) && d.suspect.Len() > 0 && !suspect; i++ {
		for range d.suspect.Words(spans[i].Range) {
			suspect = true
		}
	}
	end := spans[len(spans)-1].End
	if end > d.progress.reach {
		d.progress.reach = end + reachAhead
	}
	return suspect, end > d.savedReach || suspect && !c.config.Prefetches
}
