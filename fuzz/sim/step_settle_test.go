package sim

import (
	"cmp"
	"slices"
	"time"

	"github.com/reel/reel/engine"
)

// verb is something that a consumer can say about a delivery.
type verb string

const (
	ack        verb = "acks"
	ackThrough verb = "acks through"
	nack       verb = "nacks"
	release    verb = "releases"
	reject     verb = "rejects"
	extend     verb = "extends"
	handOver   verb = "hands over"
)

func hasDeliveries(c *consumer) bool { return len(c.deliveries) > 0 }

func (s *sim) settleSome() {
	s.withOne(hasDeliveries, func(c *consumer) {
		v, ds := pick(s, s.traits.verbs...), s.someDeliveries(c)
		if v == ackThrough && len(ds) > 0 {
			ds = []*delivery{pick(s, ds...)}
		}
		s.settle(c, v, maybe(s, 2, s.duration()), ds)
	})
}

// settleStale settles deliveries from before a seek, whose messages are pending again.
func (s *sim) settleStale() {
	s.withOne(hasDeliveries, func(c *consumer) {
		ds := slices.DeleteFunc(slices.Clone(c.deliveries), func(d *delivery) bool {
			return d.epoch == c.sub.epoch() || c.sub.messages[d.offset].acked
		})
		v := pick(s, s.traits.verbs...)
		if v == ackThrough {
			ds = ds[max(len(ds)-1, 0):]
		}
		s.settle(c, v, 0, ds)
	})
}

func (s *sim) handOver() {
	s.withOne(func(c *consumer) bool { return c.Prefetches && hasDeliveries(c) }, func(c *consumer) {
		s.settle(c, handOver, 0, s.someDeliveries(c))
	})
}

// someDeliveries returns mostly ones that are in flight, and now and then one
// that was settled, has timed out or is from before a seek.
func (s *sim) someDeliveries(c *consumer) []*delivery {
	share := pick(s, 1, 2, 4)
	ds := slices.DeleteFunc(c.holding(), func(*delivery) bool { return !s.oneIn(share) })
	for s.oneIn(3) {
		recent := c.deliveries[max(len(c.deliveries)-pick(s, 5, 1000), 0):]
		ds = slices.Insert(ds, s.rng.IntN(len(ds)+1), pick(s, recent...))
	}
	return ds
}

func (s *sim) settle(c *consumer, v verb, delay time.Duration, ds []*delivery) {
	if len(ds) == 0 {
		return
	}
	var want error
	var current, old []offset
	for _, d := range ds {
		if d.current() {
			current = append(current, d.offset)
		} else {
			old = append(old, d.offset)
		}
		if d.epoch != c.sub.epoch() {
			want = engine.ErrStaleEpoch
		}
	}
	s.note("%s: %s %s %v and, too late, %v (%v)", c.sub.name, c.Name, v, current, old, delay)
	if c.feed != nil {
		expect(settleByOffset(c.feed, v, delay, ds), want)
	} else {
		expect(settleByReceipt(c.embedded, v, delay, ds), want)
		require(c.embedded.Stale(ds[0].receipt) == (ds[0].epoch != c.sub.epoch()), "Stale is wrong about %d", ds[0].offset)
	}
	for _, d := range ds {
		if d.epoch == c.sub.epoch() {
			c.sub.settled(d, v, delay)
		}
	}
}

// settled applies a verb to the model.
func (sub *subscription) settled(d *delivery, v verb, delay time.Duration) {
	switch m := &sub.messages[d.offset]; {
	case v == ackThrough:
		for _, earlier := range d.to.holding() {
			if earlier.order < d.order {
				sub.messages[earlier.offset].ack()
			}
		}
		m.ack()
	case v == ack:
		m.ack()
	case !d.current():
	case v == nack:
		sub.fail(m, cmp.Or(delay, backOff))
	case v == release:
		m.clearInFlight()
	case v == reject:
		m.clearInFlight()
		m.failures, m.rejected = exactly(m.failures.most+1), true
	case v == extend && d.seen:
		sub.setAckDeadline(d, delay)
	case v == handOver && !d.seen:
		sub.setAckDeadline(d, 0)
	}
}

func settleByReceipt(c *engine.Consumer, v verb, delay time.Duration, ds []*delivery) error {
	rs := make([]engine.Receipt, len(ds))
	for i, d := range ds {
		rs[i] = d.receipt
	}
	switch v {
	case ack:
		return c.Ack(rs...)
	case ackThrough:
		return c.AckThrough(rs[0])
	case nack:
		return c.Nack(delay, rs...)
	case release:
		return c.Release(rs...)
	case reject:
		return c.Reject("no good", rs...)
	default:
		return c.Extend(delay, rs...)
	}
}

// settleByOffset makes a call for each run of deliveries, and returns the first error.
func settleByOffset(f *engine.Feed, v verb, delay time.Duration, ds []*delivery) (first error) {
	for len(ds) > 0 {
		e, p, r := ds[0].epoch, ds[0].pass, engine.Range{First: ds[0].offset, End: ds[0].offset}
		for ; len(ds) > 0 && ds[0].epoch == e && ds[0].pass == p && ds[0].offset == r.End; ds = ds[1:] {
			r.End++
		}
		var err error
		switch v {
		case ack:
			err = f.Ack(e, r)
		case ackThrough:
			err = f.AckThrough(e, p, r.First)
		case nack:
			err = f.Nack(e, p, delay, r)
		case release:
			err = f.Release(e, p, r)
		case reject:
			err = f.Reject(e, p, "no good", r)
		case extend:
			err = f.Extend(e, p, delay, r)
		case handOver:
			err = f.HandedOver(e, p, r)
		}
		first = cmp.Or(first, err)
	}
	return first
}
