package dispatch

import (
	"fmt"
	"slices"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/wire"
)

// ConsumerConfig describes a consumer, with defaults filled in.
type ConsumerConfig struct {
	Name, Lane                    string
	MaxInFlight, MaxInFlightBytes int
	Priority                      int
	Form                          wire.Form
	Standing                      wire.Standing
	// Pushed consumers take messages against permits, and confirm resets. Window,
	// if not zero, is their permits in each epoch, and the most they can have.
	Pushed bool
	Window int
	// Prefetches says that taking a message is not yet handing it over.
	Prefetches bool
	// WholeBatches lets a take overdraw its room to finish a batch.
	WholeBatches bool
}

// Consumer is one attachment to a subscription.
type Consumer struct {
	config   ConsumerConfig
	id       uint64
	standing wire.Standing
	crew     *crew // nil once it is retired or gone

	flights  flights
	inFlight int
	bytes    int
	lapsed   cursor.Set // delivered in this epoch and since taken back; a late ack counts
	queue    cursor.Set
	pass     wire.Pass
	after    wire.Offset // the pass goes on while offsets are at least this

	permits   int
	throttled bool
	asking    bool // a pulling consumer has peeked, and neither taken nor left

	idle       bool // in its crew's list: it has room, and found nothing to take
	prev, next *Consumer
	full       bool // it found that it had no room

	reset     wire.Reset // owed to it, if the epoch is not zero
	confirmed wire.Epoch
	evicted   wire.Range
	delivered uint64
}

// Name returns the consumer's name.
func (c *Consumer) Name() string { return c.config.Name }

// Standing returns what the consumer should present if it attaches again.
func (c *Consumer) Standing() wire.Standing { return c.standing }

// checkExclusive refuses a second consumer for a lane that may have only one.
func (d *Dispatcher) checkExclusive(cc ConsumerConfig) error {
	name, serves := homeOf(cc.Lane, d.config.Lanes.advance(cc.Lane, cc.Standing))
	if !serves || d.config.Options.Mode != wire.Exclusive {
		return nil
	}
	home := d.base
	if name != "" {
		home = d.named[name]
	}
	if home != nil && len(home.crew.members) > 0 {
		return fmt.Errorf("%w: the subscription is exclusive, and consumer %q has it", wire.ErrBusy, home.crew.members[0].Name())
	}
	return nil
}

// Attach adds a consumer, to which owed is told first if it stands for a seek.
func (d *Dispatcher) Attach(cc ConsumerConfig, owed wire.Reset, now Instant) (*Consumer, error) {
	if err := d.checkExclusive(cc); err != nil {
		return nil, err
	}
	d.lastID++
	if cc.Name == "" {
		cc.Name = fmt.Sprintf("consumer-%d", d.lastID)
	}
	c := &Consumer{config: cc, id: d.lastID, standing: cc.Standing, reset: owed, confirmed: d.epoch}
	c.evicted = d.progress.evicted
	c.restart()
	d.consumers = append(d.consumers, c)
	d.enlist(c, now)
	d.reassign(now)
	return c, nil
}

// restart leaves c holding nothing, with a full window.
func (c *Consumer) restart() {
	c.flights, c.inFlight, c.bytes = flights{}, 0, 0
	c.lapsed, c.queue = cursor.Set{}, cursor.Set{}
	c.pass, c.after, c.permits = 1, 0, c.config.Window
}

// Detach removes a consumer. What it held comes again, at no cost.
func (d *Dispatcher) Detach(c *Consumer, now Instant) {
	d.Release(c, wire.AnyPass, cursor.Everything())
	d.consumers = slices.DeleteFunc(d.consumers, func(other *Consumer) bool { return other == c })
	d.dismiss(c, now)
	d.reassign(now)
}

// Consumers returns those attached. The slice is valid until the next event.
func (d *Dispatcher) Consumers() []*Consumer { return d.consumers }

// Active reports whether c is the one that its lane's messages go to, in a mode
// that has only one.
func (d *Dispatcher) Active(c *Consumer) bool {
	return c.crew != nil && (!d.ordered() || c.crew.active == c)
}

func (d *Dispatcher) ordered() bool {
	return d.config.Options.Mode == wire.Exclusive || d.config.Options.Mode == wire.Failover
}

// Grant adds to a pushed consumer's permits. A grant pays for deliveries of one
// epoch, and the next starts with a full window, so a stale one must not count.
func (d *Dispatcher) Grant(c *Consumer, e wire.Epoch, permits int) {
	if e != d.epoch {
		return
	}
	most := int64(c.config.Window)
	if most == 0 {
		most = wire.Unlimited
	}
	permits = min(max(permits, -wire.Unlimited), wire.Unlimited)
	c.permits = int(min(max(int64(c.permits)+int64(permits), -wire.Unlimited), most))
	d.roomChanged(c)
}

// Throttle stops or restarts deliveries to c, whatever its permits.
func (d *Dispatcher) Throttle(c *Consumer, on bool) {
	c.throttled = on
	d.roomChanged(c)
}

// room returns how many more messages c may be given.
func (c *Consumer) room() int {
	if c.throttled || c.bytes >= c.config.MaxInFlightBytes {
		return 0
	}
	room := c.config.MaxInFlight - c.inFlight
	if c.config.Pushed && c.config.Window != wire.Unlimited {
		room = min(room, c.permits)
	}
	return max(room, 0)
}

// Evict says that the log now starts at start, whether or not all before it was
// acked. It reports whether anything was lost.
func (d *Dispatcher) Evict(start wire.Offset) bool {
	lost := wire.Range{First: d.progress.Floor(), End: start}
	if lost.Len() == 0 {
		return false
	}
	d.totals.Evicted += d.finish(lost)
	d.progress.evicted = hull(d.progress.evicted, lost)
	for _, c := range d.consumers {
		c.evicted = hull(c.evicted, lost)
		d.wake(c)
	}
	return true
}

// TakeEviction returns the loss that c has yet to be told of, if there is one.
func (d *Dispatcher) TakeEviction(c *Consumer) (wire.Range, bool) {
	lost := c.evicted
	if lost.Len() == 0 {
		return lost, false
	}
	c.evicted, d.progress.evicted = wire.Range{}, wire.Range{}
	return lost, true
}

func hull(a, b wire.Range) wire.Range {
	if a.Len() == 0 {
		return b
	}
	return wire.Range{First: min(a.First, b.First), End: max(a.End, b.End)}
}
