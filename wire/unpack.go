package wire

import (
	"fmt"
	"slices"
	"time"
)

// Buffer is the reusable memory of a batch receive. Its messages are valid
// until it is used again. It is not safe for concurrent use.
type Buffer struct {
	// Max caps the messages of one receive. The default is 1,000.
	Max int

	messages []Message
	arena    []byte
}

// Reset empties the buffer, and returns how many messages may be put in it.
// Like Messages, it is for those who implement consumers.
func (b *Buffer) Reset() (room int) {
	b.messages, b.arena = b.messages[:0], b.arena[:0]
	if b.Max <= 0 {
		return 1000
	}
	return b.Max
}

// Messages returns what has been put in the buffer.
func (b *Buffer) Messages() []Message { return b.messages }

// keep copies p into the arena. If that moves, earlier copies stay where they were.
func (b *Buffer) keep(p []byte) []byte {
	if p == nil {
		return nil
	}
	b.arena = append(b.arena, p...)
	n := len(b.arena)
	return b.arena[n-len(p) : n : n]
}

// own replaces r's bytes by copies in the arena.
func (b *Buffer) own(r *Record) {
	r.Key, r.Value = b.keep(r.Key), b.keep(r.Value)
	for i := range r.Headers {
		r.Headers[i].Value = b.keep(r.Headers[i].Value)
	}
}

// Unpacker picks messages out of batches that lie end to end and whose
// checksums have been checked. It is quickest when asked for rising offsets.
// It is not safe for concurrent use.
type Unpacker struct {
	run, rest []byte
	batch     Batch // being decoded, if it has bytes
	time      time.Time
	decoder   Decoder
	passed    Offset // the decoder is past every record below this

	// places is made when the Unpacker first has to go back, as it does for consumers
	// that share batches. It has the run's records from placesFrom on, as far as it goes.
	places     []recordPlace
	placesFrom Offset
	indexed    bool
}

type recordPlace struct {
	batch uint32 // where in the run its batch begins
	left  uint32 // how many of that batch's bytes remain at the record
}

func (u *Unpacker) place(o Offset) (recordPlace, bool) {
	if i := o - u.placesFrom; i < Offset(len(u.places)) {
		return u.places[i], true
	}
	return recordPlace{}, false
}

// Load turns to the batches in run, which must stay valid while they are used.
func (u *Unpacker) Load(run []byte) {
	u.run, u.places, u.indexed = run, u.places[:0], false
	u.rewind()
}

func (u *Unpacker) rewind() { u.rest, u.batch, u.passed = u.run, Batch{}, 0 }

// index fills u.places, up to the first batch that is sparse or unsound.
func (u *Unpacker) index() {
	d, at := &u.decoder, 0
	u.indexed = true
	for b := range Batches(u.run) {
		if len(u.places) == 0 {
			u.placesFrom = b.Offsets().First
		}
		if b.Flags()&flagSparse != 0 || b.Offsets().First != u.placesFrom+Offset(len(u.places)) || d.Reset(b) != nil {
			return
		}
		for d.More() {
			if u.places = append(u.places, recordPlace{uint32(at), uint32(len(d.in.p))}); d.Skip() != nil {
				return
			}
		}
		at += len(b.b)
	}
}

// goBack puts the decoder at or before o, and keeps what it has decompressed if it can.
func (u *Unpacker) goBack(o Offset) {
	_, placed := u.place(o)
	if !u.indexed {
		u.index()
	} else if b := u.batch; placed && b.b != nil && b.Flags()&compressedFlags != 0 && b.Offsets().Contains(o) {
		u.decoder.in, u.decoder.next = scanner{p: u.decoder.plain}, b.Offsets().First
		return
	}
	u.rewind()
}

// seek puts the decoder at the record at o.
func (u *Unpacker) seek(o Offset) error {
	if o < u.passed {
		u.goBack(o)
	}
	u.passed = o + 1
	at, placed := u.place(o)
	if placed && (u.batch.b == nil || o >= u.decoder.end) {
		u.rest = u.run[at.batch:]
	}
	for u.batch.b == nil || o >= u.decoder.end {
		b, ok := firstBatch(u.rest)
		if !ok {
			u.rewind()
			return missing(o)
		}
		if u.rest = u.rest[len(b.b):]; o >= b.Offsets().End {
			continue
		}
		u.batch, u.time = b, time.Unix(0, int64(le.Uint64(b.b[atTime:])))
		if err := u.decoder.Reset(b); err != nil {
			return err
		}
	}
	d := &u.decoder
	if placed && d.next < o {
		d.in.p, d.next = d.in.p[len(d.in.p)-int(at.left):], o
	} else if !d.sparse {
		d.skipSimple(o)
	}
	for d.next < o {
		if err := d.Skip(); err != nil {
			return err
		}
	}
	if d.next != o {
		return missing(o)
	}
	return nil
}

func missing(o Offset) error {
	return fmt.Errorf("%w: no batch holds the record at offset %d", ErrCorrupt, o)
}

// decode fills in m from the record at o.
func (u *Unpacker) decode(m *Message, t Ticket, o Offset, attempt int) error {
	if u.passed == o && u.decoder.next == o && o < u.decoder.end && u.batch.b != nil {
		u.passed++
	} else if err := u.seek(o); err != nil {
		return err
	}
	m.Partition, m.Offset, m.Time = int(t.Partition), o, u.time
	m.Epoch, m.Attempt, m.Receipt = t.Epoch, attempt, Receipt{t, o}
	_, err := u.decoder.record(&m.Record)
	return err
}

// Message returns the message at o, delivered under t, in memory of its own.
func (u *Unpacker) Message(t Ticket, o Offset, attempt int) (Message, error) {
	var m Message
	if err := u.decode(&m, t, o, attempt); err != nil {
		return Message{}, err
	}
	size := len(m.Key) + len(m.Value)
	for _, h := range m.Headers {
		size += len(h.Value)
	}
	memory := Buffer{arena: make([]byte, 0, size)}
	memory.own(&m.Record)
	return m, nil
}

// Unpack adds the messages of s, delivered under t, to buf. With borrow, their
// bytes are not copied unless they had to be decompressed. On an error buf is
// as it was.
func (u *Unpacker) Unpack(buf *Buffer, t Ticket, s Span, borrow bool) error {
	if s.Len() > MaxBatchBytes {
		return missing(s.End - 1)
	}
	had := len(buf.messages)
	all := slices.Grow(buf.messages, int(s.Len()))[:had+int(s.Len())]
	for ms := all[had:]; len(ms) > 0; {
		m := &ms[0]
		if err := u.decode(m, t, s.End-Offset(len(ms)), s.Attempt); err != nil {
			return err
		}
		copying := !borrow || u.batch.Flags()&compressedFlags != 0
		if copying {
			buf.own(&m.Record)
		}
		if ms = ms[1:]; len(ms) > 0 && !u.decoder.sparse && len(u.decoder.shared) == 0 {
			ms = ms[u.decodeSimple(ms, m, buf, copying):]
		}
	}
	buf.messages = all
	return nil
}

// decodeSimple is decode for as many simple records as follow the message before
// in its batch, and returns how many that is. Consumers spend their time here.
func (u *Unpacker) decodeSimple(ms []Message, before *Message, buf *Buffer, copying bool) int {
	d := &u.decoder
	ms = ms[:min(Offset(len(ms)), d.end-d.next)]
	p, kept := d.in.p, len(buf.arena)
	if _, _, end := simpleRecord(p); end == 0 {
		return 0
	}
	// One copy is quicker than one for each record. It is tried once for a batch, as
	// it is wasted from the first record that is not simple.
	whole := copying && len(ms) == u.batch.Count()-1
	if whole {
		p = buf.keep(p)
	}
	n, used := fillSimple(ms, before, p)
	if whole {
		buf.arena = buf.arena[:kept+used]
	} else if copying {
		for i := range ms[:n] {
			buf.own(&ms[i].Record)
		}
	}
	d.in.p, d.next = d.in.p[used:], d.next+Offset(n)
	u.passed = d.next
	return n
}

// fillSimple makes messages of the simple records at the start of p, and returns
// how many, and how many bytes they take.
func fillSimple(ms []Message, before *Message, p []byte) (n, used int) {
	for ; n < len(ms); n++ {
		record := p[used:]
		key, value, end := simpleRecord(record)
		if end == 0 {
			break
		}
		used += end
		// One field at a time: a tuple would be put together on the stack first.
		m, o := &ms[n], before.Offset+1+Offset(n)
		m.Key = nil
		if key < value {
			m.Key = record[key:value:value]
		}
		m.Value = record[value:end:end]
		m.Headers = m.Headers[:0]
		m.Meta = Metadata{}
		m.Partition = before.Partition
		m.Offset = o
		m.Time = before.Time
		m.Epoch = before.Epoch
		m.Attempt = before.Attempt
		m.Receipt.ticket = before.Receipt.ticket
		m.Receipt.offset = o
	}
	return n, used
}
