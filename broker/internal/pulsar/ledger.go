package pulsar

import (
	"context"
	"maps"
	"math/bits"
	"sync"

	"github.com/reel/reel/broker/internal/pulsar/entry"
	"github.com/reel/reel/broker/internal/pulsar/protocol"
	"github.com/reel/reel/engine"
	"github.com/reel/reel/wire"
)

// ledger remembers how a subscription's unacked batches went out. An ack names
// an entry and not its size, so an id with no line here covers one offset: to
// have forgotten a line costs a redelivery, and never a message.
type ledger struct {
	mu      sync.Mutex
	epoch   wire.Epoch
	lines   map[wire.Offset]line
	pruneAt int
}

// form is how a batch goes out when only some of its messages are due.
type form uint8

const (
	// whole batches go out message by message then. A client starts its own count
	// from a full batch whatever it is told to hide, and so would never ack it.
	whole form = iota
	// masked batches have had an ack for a part, so the client acks message by
	// message. They keep their ids, and an ack set hides the rest.
	masked
	// split batches have had their first message sent alone. They never go out
	// whole again, or a late ack for that one would cover them all.
	split
)

type line struct {
	form              form
	offsets, messages int             // they differ for an encrypted batch
	unacked           protocol.AckSet // nil until the form is masked
}

func (l *ledger) reset() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.epoch, l.lines = 0, nil
}

// enter forgets what went out before a seek.
func (l *ledger) enter(epoch wire.Epoch) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if epoch > l.epoch {
		l.epoch, l.lines = epoch, nil
	}
}

func (l *ledger) form(first wire.Offset) form {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.lines[first].form
}

// wentWhole reports whether a batch is out under its own id.
func (l *ledger) wentWhole(first wire.Offset) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.lines[first].messages > 1
}

func (l *ledger) put(first wire.Offset, n line) {
	if l.lines == nil {
		l.lines = make(map[wire.Offset]line)
	}
	l.lines[first] = n
}

func (l *ledger) split(first wire.Offset) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.put(first, line{form: split, offsets: 1, messages: 1})
}

// sent notes that e went out with the messages of mask, or with all if that is nil.
func (l *ledger) sent(e *entry.Entry, mask protocol.AckSet) {
	l.mu.Lock()
	defer l.mu.Unlock()
	n := line{offsets: int(e.Offsets.Len()), messages: e.Messages()}
	if old := l.lines[e.Offsets.First]; mask != nil && old.form == masked {
		n = old
		for i, word := range mask {
			n.unacked[i] |= word
		}
	}
	l.put(e.Offsets.First, n)
}

// extent returns the offsets of the entry that starts at first.
func (l *ledger) extent(first wire.Offset) wire.Range {
	l.mu.Lock()
	defer l.mu.Unlock()
	return wire.Range{First: first, End: first + wire.Offset(max(l.lines[first].offsets, 1))}
}

// ack appends the offsets that an ack newly covers. It also returns the offset
// below which the entry has nothing unacked.
func (l *ledger) ack(dst []wire.Range, first wire.Offset, set protocol.AckSet) (_ []wire.Range, floor wire.Offset) {
	l.mu.Lock()
	defer l.mu.Unlock()
	n := l.lines[first]
	all := wire.Range{First: first, End: first + wire.Offset(max(n.offsets, 1))}
	if set.First() < 0 {
		delete(l.lines, first)
		return append(dst, all), all.End
	}
	if n.messages < 2 {
		return dst, first // with the size unknown, no bit can be trusted
	}
	if n.form != masked {
		n.form, n.unacked = masked, protocol.AckSet(nil).With(0, n.messages)
		l.lines[first] = n
	}
	for i := 0; n.offsets > 1 && i < len(n.unacked); i++ {
		acked := n.unacked[i]
		if i < len(set) {
			acked &^= set[i]
		}
		for ; acked != 0; acked &= acked - 1 {
			dst = appendOffset(dst, first+wire.Offset(i*64+bits.TrailingZeros64(acked)))
		}
	}
	n.unacked.Keep(set)
	switch lowest := n.unacked.First(); {
	case lowest < 0 && n.offsets == 1:
		dst = append(dst, all)
		fallthrough
	case lowest < 0:
		delete(l.lines, first)
		return dst, all.End
	case n.offsets == 1:
		return dst, first
	default:
		return dst, first + wire.Offset(lowest)
	}
}

func appendOffset(rs []wire.Range, o wire.Offset) []wire.Range {
	if n := len(rs); n > 0 && rs[n-1].End == o {
		rs[n-1].End++
		return rs
	}
	return append(rs, wire.Range{First: o, End: o + 1})
}

// overgrown reports, once, that it is time to prune. Cumulative acks, native
// consumers and skips all settle batches without striking out their lines.
func (l *ledger) overgrown() bool {
	const slack = 4096
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.lines) < l.pruneAt+slack {
		return false
	}
	l.pruneAt = 2 * len(l.lines)
	return true
}

// prune drops the lines of acked batches, and returns how many are left.
func (l *ledger) prune(ctx context.Context, sub *engine.Subscription) int {
	info, err := sub.Describe(ctx)
	l.mu.Lock()
	defer l.mu.Unlock()
	if err != nil {
		l.lines = nil
	} else if info.Epoch >= l.epoch {
		maps.DeleteFunc(l.lines, func(first wire.Offset, n line) bool { return first+wire.Offset(n.offsets) <= info.Floor })
	}
	l.pruneAt = 2 * len(l.lines)
	return len(l.lines)
}
