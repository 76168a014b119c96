package pulsar

import (
	"slices"
	"sync"

	"github.com/reel/reel/broker/internal/pulsar/entry"
	"github.com/reel/reel/broker/internal/pulsar/protocol"
	"github.com/reel/reel/wire"
)

const (
	// maxQueuedBytes of unwritten batches pause a consumer's feed.
	maxQueuedBytes = 256 << 10
	// maxPooledBytes is the most that a parcel may have cost, if it is to be used again.
	maxPooledBytes = 2 << 20
)

// parcel is a copy of a delivery, which is turned into entries bit by bit. A
// native batch can be far more entries than a client has room for.
type parcel struct {
	bytes []byte
	spans []wire.Span // what is left to send
	cost  int         // see costOf

	rest     []byte     // the batches after the current one
	current  wire.Range // the offsets of the batch that is loaded
	unpacker entry.Unpacker

	taken chan struct{} // of a borrowed parcel; closed when it has been sent
}

var parcels = sync.Pool{New: func() any { return new(parcel) }}

// costOf returns the memory that a parcel of batches may come to hold. One batch
// at a time lies decompressed, beside a copy of one of its records.
func costOf(batches []byte) int {
	plain := 0
	for b := range wire.Batches(batches) {
		plain = max(plain, b.PlainBytes())
	}
	return len(batches) + 2*plain
}

func newParcel(batches []byte, cost int, spans ...wire.Span) *parcel {
	p, _ := parcels.Get().(*parcel)
	p.bytes, p.spans, p.cost = append(p.bytes[:0], batches...), slices.Clone(spans), cost
	p.rest, p.current, p.taken = p.bytes, wire.Range{}, nil
	return p
}

// turn loads the batch that holds the next message, and reports whether it is a new one.
func (p *parcel) turn() bool {
	o := p.spans[0].First
	if p.current.Contains(o) {
		return false
	}
	for b := range wire.Batches(p.rest) {
		p.rest, p.current = p.rest[len(b.Bytes()):], b.Offsets()
		if p.unpacker.Load(b); p.current.Contains(o) {
			break
		}
	}
	return true
}

// share returns how many messages of the current batch are to be sent, and their highest attempt.
func (p *parcel) share() (count, attempt int) {
	for _, s := range p.spans {
		if s.First >= p.current.End {
			break
		}
		count, attempt = count+int(min(s.End, p.current.End)-s.First), max(attempt, s.Attempt)
	}
	return count, attempt
}

// mask returns which messages of the current batch are to be sent.
func (p *parcel) mask() (set protocol.AckSet) {
	for _, s := range p.spans {
		if s.First >= p.current.End {
			break
		}
		set = set.With(int(s.First-p.current.First), int(min(s.End, p.current.End)-p.current.First))
	}
	return set
}

// pass drops what is below end, and returns how many messages that was.
func (p *parcel) pass(end wire.Offset) (count int) {
	for len(p.spans) > 0 && p.spans[0].First < end {
		s := &p.spans[0]
		next := min(s.End, end)
		count += int(next - s.First)
		if s.First = next; next == s.End {
			p.spans = p.spans[1:]
		}
	}
	return count
}

// accept is the sink's Deliver.
func (c *consumer) accept(t *tap, d *wire.Delivery) (more bool) {
	kept, more := c.enqueue(t, d)
	for i := 0; !kept && i < len(d.Spans); i++ {
		_ = t.feed.Release(d.Epoch, d.Pass, d.Spans[i].Range) // if the feed has ended, they are released already
	}
	return more
}

// enqueue keeps a copy of d, unless the connection's consumers hold too much already.
func (c *consumer) enqueue(t *tap, d *wire.Delivery) (kept, more bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	n := d.Count()
	if c.tap != t || n == 0 {
		return false, c.tap == t
	}
	t.credit -= n
	cost := costOf(d.Batches)
	if kept = c.conn.out.reserve(c, cost); kept {
		t.reserved += cost
		t.parcels = append(t.parcels, newParcel(d.Batches, cost, d.Spans...))
		t.queued, t.queuedBytes = t.queued+n, t.queuedBytes+len(d.Batches)
		c.conn.out.schedule(c)
	}
	t.paused = !kept || t.queuedBytes >= maxQueuedBytes
	return kept, !t.paused
}

// next returns the queue from which c may send now, or nil. It needs mu.
func (c *consumer) next(t *tap) *[]*parcel {
	switch {
	case c.permits <= 0 || c.settling:
		return nil
	case len(t.borrowed) > 0:
		return &t.borrowed
	case len(t.parcels) > 0 && t.behind == 0:
		return &t.parcels
	}
	return nil
}

// A turn is one consumer's use of the writer. It collects what the engine must
// be told, which has to wait until the consumer's mu is released.
type turn struct {
	*consumer
	tap        *tap
	out        *frames
	unwanted   []wire.Range
	unsendable []wire.Range
}

// fill appends some of c's messages to out, and reports whether it has more to send now.
func (c *consumer) fill(out *frames) (more bool) {
	c.mu.Lock()
	t := c.tap
	if t == nil {
		c.mu.Unlock()
		return false
	}
	turn := turn{consumer: c, tap: t, out: out}
	for limit := len(out.bytes) + turnBytes; len(out.bytes) < limit; {
		queue := c.next(t)
		if queue == nil {
			break
		}
		turn.sendFrom(queue)
	}
	grant, ackedAhead := c.owed(t), wire.Offset(0)
	if t.ackedAhead <= t.sent {
		ackedAhead, t.ackedAhead = t.ackedAhead, 0
	}
	resume := t.paused && t.queuedBytes < maxQueuedBytes
	t.paused, more = t.paused && !resume, c.next(t) != nil
	c.mu.Unlock()

	// These fail only when the feed has ended, and then the messages come again.
	epoch := t.feed.Epoch()
	if len(turn.unwanted) > 0 {
		_ = t.feed.Ack(epoch, turn.unwanted...)
	}
	if len(turn.unsendable) > 0 {
		c.conn.logger.Error("moving messages to the dead-letter topic: no Pulsar client could take them",
			"topic", c.group.partition.Topic, "subscription", c.group.name, "offsets", turn.unsendable)
		_ = t.feed.Reject(epoch, wire.AnyPass, "unreadable, or too large for a Pulsar client", turn.unsendable...)
	}
	if ackedAhead > 0 {
		_ = t.feed.AckThrough(epoch, wire.AnyPass, ackedAhead-1)
	}
	if t.grant(grant); resume {
		t.feed.Resume()
	}
	return more
}

// sendFrom sends the next entry of a queue.
func (t *turn) sendFrom(queue *[]*parcel) {
	p := (*queue)[0]
	end := p.spans[0].First + 1
	if p.turn() && t.sendBatch(p) {
		end = p.current.End
	} else {
		t.sendSingle(p)
	}
	p.unpacker.Shed()
	n, own := p.pass(end), p.taken == nil
	if own {
		t.tap.queued -= n
	}
	if len(p.spans) > 0 {
		return
	}
	(*queue)[0], *queue = nil, (*queue)[1:]
	if own {
		t.tap.queuedBytes, t.tap.reserved = t.tap.queuedBytes-len(p.bytes), t.tap.reserved-p.cost
		t.conn.out.unreserve(p.cost)
	} else {
		close(p.taken)
	}
	if p.cost <= maxPooledBytes {
		parcels.Put(p)
	}
}

// sendBatch sends the current batch as the entry that its producer made, if it can.
func (t *turn) sendBatch(p *parcel) bool {
	// Keys part and meet again all the time, so their batches are never sent whole.
	if p.current.Len() < 2 || t.mode == wire.KeyShared {
		return false
	}
	first, ledger := p.current.First, &t.group.ledger
	count, attempt := p.share()
	partial := count < int(p.current.Len())
	if form := ledger.form(first); form == masked || form == whole && !partial {
		if e, err := p.unpacker.Whole(); err != nil || e == nil {
			return false
		} else if p.unpacker.Fit(e, t.conn.entryBytes) {
			var mask protocol.AckSet
			if partial {
				mask = p.mask()
			}
			if t.conn.refundsHidden {
				count = e.Messages()
			}
			ledger.sent(e, mask)
			t.write(e, attempt, mask, count)
			return true
		}
	}
	if p.spans[0].First == first {
		ledger.split(first)
	}
	return false
}

func (t *turn) sendSingle(p *parcel) {
	o, attempt, limit := p.spans[0].First, p.spans[0].Attempt, t.conn.entryBytes
	e, err := p.unpacker.Single(o)
	if err == nil && e.Meta.IsChunk() && t.mode == wire.Shared && p.taken == nil {
		if e.Meta.Chunk.Value > 0 {
			t.unwanted = append(t.unwanted, e.Offsets)
			return
		}
		t.gather(t.tap, e, attempt)
	}
	if err == nil && p.unpacker.Fit(e, limit) {
		if e.Messages() > 1 {
			t.group.ledger.sent(e, nil)
		}
		t.write(e, attempt, nil, e.Messages())
	} else if err != nil || !p.unpacker.Chunks(e, limit, func(chunk *entry.Entry) { t.write(chunk, attempt, nil, 1) }) {
		t.unsendable = append(t.unsendable, wire.Range{First: o, End: o + 1})
	}
}

func (t *turn) write(e *entry.Entry, attempt int, mask protocol.AckSet, permits int) {
	out := t.out
	out.message = protocol.Message{
		Consumer: t.id, ID: entry.ID(e.Offsets.First), Redeliveries: uint32(max(attempt-1, 0)), AckSet: mask, Epoch: t.clientEpoch,
	}
	var stamp *protocol.Stamp
	if t.conn.stamps {
		out.stamp, stamp = protocol.Stamp{Time: e.Time}, &out.stamp
		// Clients count back from the index, which an encrypted batch would mislead.
		if e.Messages() == int(e.Offsets.Len()) {
			stamp.Index = protocol.Some(uint64(e.Offsets.End - 1))
		}
	}
	out.bytes = out.coder.AppendEntry(out.bytes, &out.message, stamp, &e.Meta, e.Payload)
	t.permits -= permits
	t.tap.sent = max(t.tap.sent, e.Offsets.End)
}
