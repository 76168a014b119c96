package wire

import "iter"

// Pass tells apart the deliveries of one offset to one consumer. Offsets are
// delivered in rising order until the consumer is given one that is no higher than
// the last, as after a nack, and that starts the next pass. Passes count from 1 for
// each attachment and epoch. A pass and an offset thus name one delivery, and order
// it among the others.
type Pass uint32

// AnyPass stands for whichever delivery of an offset is outstanding.
const AnyPass Pass = 0

// Ticket is the part of a [Receipt] that the messages of one delivery have in
// common.
type Ticket struct {
	// Attachment tells one attachment of a consumer from all others.
	Attachment uint64
	// Epoch is the subscription's epoch at the delivery.
	Epoch Epoch
	// Pass is the pass that the delivery belongs to.
	Pass Pass
	// Partition is the partition that the messages came from.
	Partition int32
}

// Receipt names one delivery of one message to one attachment. Receipts can be
// compared, and mean nothing outside the process that received them.
type Receipt struct {
	ticket Ticket
	offset Offset
}

// OpenReceipt returns what r stands for. It is for those who implement consumers.
func OpenReceipt(r Receipt) (Ticket, Offset) { return r.ticket, r.offset }

// Span is a range of messages that are all on the same attempt.
type Span struct {
	// Range is the messages' offsets.
	Range
	// Attempt counts from 1, as [Message.Attempt] does.
	Attempt int
}

// Delivery is a group of messages on their way to one consumer, still encoded.
type Delivery struct {
	// Epoch is the subscription's epoch at the delivery. Whatever settles the messages
	// must carry it.
	Epoch Epoch
	// Pass is the pass that the messages belong to.
	Pass Pass
	// Spans lists the messages that are being delivered, in rising order.
	Spans []Span
	// Batches is one or more whole batches, end to end. They hold every message
	// of Spans and perhaps others, which must be left alone.
	Batches []byte
	// Suspect says that a consumer or a broker died while it held some of these
	// messages, so they may be the cause. A consumer that prefetches must have its
	// report of each hand-over saved before the application sees the message.
	// Otherwise a message that crashes it would never use up its attempts.
	Suspect bool
}

// Count returns the number of messages delivered.
func (d *Delivery) Count() int {
	n := 0
	for _, s := range d.Spans {
		n += int(s.Len())
	}
	return n
}

// Messages decodes the messages delivered, for a sink that does not send batches
// on as they are. Their bytes are the caller's to keep. They have no Receipt,
// since a feed settles by offset. An error ends the sequence.
func (d *Delivery) Messages() iter.Seq2[Message, error] {
	return func(yield func(Message, error) bool) {
		var u Unpacker
		u.Load(d.Batches)
		for _, s := range d.Spans {
			for o := s.First; o < s.End; o++ {
				m, err := u.Message(Ticket{Epoch: d.Epoch}, o, s.Attempt)
				m.Receipt = (Receipt{})
				if !yield(m, err) || err != nil {
					return
				}
			}
		}
	}
}

// ReceiptRun returns the ticket of the first receipt in rs, and the offsets of the
// receipts from there on that have that ticket and are consecutive. They can be
// settled as one range. rs must not be empty.
func ReceiptRun(rs []Receipt) (Ticket, Range) {
	first, n := &rs[0], 1
	for n < len(rs) && rs[n].offset == first.offset+Offset(n) && rs[n].ticket == first.ticket {
		n++
	}
	return first.ticket, Range{first.offset, first.offset + Offset(n)}
}
