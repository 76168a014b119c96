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
}

// Load turns to the batches in run, which must stay valid while they are used.
func (u *Unpacker) Load(run []byte) {
	u.run, u.rest, u.batch, u.passed = run, run, Batch{}, 0
}

// seek puts the decoder at the record at o.
func (u *Unpacker) seek(o Offset) error {
	if o < u.passed {
		u.Load(u.run)
	}
	u.passed = o + 1
	for u.batch.b == nil || o >= u.decoder.end {
		b, ok := firstBatch(u.rest)
		if !ok {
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
	for u.decoder.next < o {
		if err := u.decoder.Skip(); err != nil {
			return err
		}
	}
	if u.decoder.next != o {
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
	for i := range all[had:] {
		m := &all[had+i]
		if err := u.decode(m, t, s.First+Offset(i), s.Attempt); err != nil {
			return err
		}
		if !borrow || u.batch.Flags()&compressedFlags != 0 {
			buf.own(&m.Record)
		}
	}
	buf.messages = all
	return nil
}
