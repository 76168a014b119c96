package pulsar

import (
	"context"
	"maps"
	"math/bits"
	"slices"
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
	mode    wire.Mode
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

// enter forgets what went out before a seek, or in another mode.
func (l *ledger) enter(epoch wire.Epoch, mode wire.Mode) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if epoch > l.epoch || mode != l.mode {
		l.epoch, l.mode, l.lines = epoch, mode, nil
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

// after returns which messages of the entry an ack with set leaves unacked.
func (n line) after(set protocol.AckSet) protocol.AckSet {
	left := n.before()
	left.Keep(set)
	return left
}

// before returns a copy of which messages of the entry are unacked.
func (n line) before() protocol.AckSet {
	if n.form == masked {
		return slices.Clone(n.unacked)
	}
	return protocol.AckSet(nil).With(0, n.messages)
}

// coverage is what an ack comes to.
type coverage struct {
	offsets []wire.Range // that it newly covers
	floor   wire.Offset  // below which the entry has nothing unacked
	listed  bool         // the entry has a line, so there is something to record
}

// covers changes nothing, since the engine may refuse the ack: the entry may have
// passed to another consumer, whose own ack will need the line. It reuses buf.
func (l *ledger) covers(buf []wire.Range, first wire.Offset, set protocol.AckSet) coverage {
	l.mu.Lock()
	defer l.mu.Unlock()
	n, listed := l.lines[first]
	c := coverage{buf[:0], first, listed}
	if set.First() >= 0 && n.messages < 2 {
		return c // with the size unknown, no bit can be trusted
	}
	var left protocol.AckSet
	if set.First() >= 0 {
		left = n.after(set)
	}
	if left.First() < 0 {
		c.floor += wire.Offset(max(n.offsets, 1))
		c.offsets = append(c.offsets, wire.Range{First: first, End: c.floor})
	} else if n.offsets > 1 {
		c.floor += wire.Offset(left.First())
		for i, word := range n.before() {
			for acked := word &^ left[i]; acked != 0; acked &= acked - 1 {
				c.offsets = appendOffset(c.offsets, first+wire.Offset(i*64+bits.TrailingZeros64(acked)))
			}
		}
	}
	return c
}

// record notes an ack that the engine has taken.
func (l *ledger) record(first wire.Offset, set protocol.AckSet) {
	l.mu.Lock()
	defer l.mu.Unlock()
	n := l.lines[first]
	if set.First() >= 0 && n.messages < 2 {
		return
	}
	if n.unacked = n.after(set); n.unacked.First() < 0 {
		delete(l.lines, first)
		return
	}
	n.form = masked
	l.lines[first] = n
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
