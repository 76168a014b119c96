package sim

import (
	"context"
	"errors"
	"slices"
	"testing/synctest"

	"github.com/reel/reel/engine"
	"github.com/reel/reel/wire"
)

// consumers returns those that are attached, and that keep, if it is not nil, accepts.
func (s *sim) consumers(keep func(*consumer) bool) (all []*consumer) {
	for _, sub := range s.subs {
		for _, c := range sub.consumers {
			if keep == nil || keep(c) {
				all = append(all, c)
			}
		}
	}
	return all
}

// withOne calls f with one of s.consumers(keep), if there are any.
func (s *sim) withOne(keep func(*consumer) bool, f func(*consumer)) {
	if all := s.consumers(keep); len(all) > 0 {
		f(pick(s, all...))
	}
}

func isFeed(c *consumer) bool { return c.feed != nil }

func (s *sim) attach() {
	sub := pick(s, s.subs...)
	if len(sub.consumers) >= 2+len(s.traits.lanes) {
		return
	}
	o := engine.FeedOptions{
		Lane: pick(s, s.traits.lanes...), Priority: maybe(s, 5, s.rng.IntN(3)),
		MaxInFlight: pick(s, 0, 1, 2, 5, 20, 100), MaxInFlightBytes: maybe(s, 10, 1),
		LastEpoch: maybe(s, 3, engine.Epoch(1+s.rng.IntN(int(sub.epoch())))),
	}
	if s.traits.embedded && (!s.traits.feeds || s.oneIn(2)) {
		s.attachEmbedded(sub, o)
		return
	}
	o.Window, o.Prefetches, o.WholeBatches = pick(s, 0, 1, 3, 10, 100), s.oneIn(2), s.oneIn(5)
	o.Avoid = maybe(s, 3, wire.FlagZstd|wire.FlagS2)
	s.attachFeed(sub, o, s.oneIn(10))
}

func (s *sim) newConsumer(sub *subscription, o engine.FeedOptions) *consumer {
	o.Name = s.name("c")
	c := &consumer{sub: sub, FeedOptions: o, role: roleOwn, permits: o.Window, confirmed: sub.epoch(), evicted: sub.unreportedEviction}
	if o.Lane == "" || sub.lane(o.Lane).ending == promoted {
		c.role = roleBase
	}
	if o.LastEpoch != 0 && o.LastEpoch != sub.epoch() {
		const historyLength = 32
		missed := sub.targets[o.LastEpoch-1:]
		c.pendingReset = engine.Reset{Epoch: sub.epoch(), Offset: missed[len(missed)-1]}
		if len(missed) <= historyLength {
			c.pendingReset.Lowest = slices.Min(missed)
		}
	}
	return c
}

// attached checks the outcome of an attach, and reports whether it succeeded.
func (c *consumer) attached(kind string, err error) bool {
	sub := c.sub
	sub.sim.note("%s: attach %s %+v: %v", sub.name, kind, c.FeedOptions, err)
	if sub.options.Mode == engine.Exclusive && len(sub.members(c.group())) > 0 {
		expect(err, engine.ErrBusy)
		return false
	}
	expect(err, nil)
	if l := sub.lane(c.Lane); c.role == roleOwn && l.ending == "" {
		l.known, l.served = true, true
	}
	sub.consumers = append(sub.consumers, c)
	sub.groupChanged(c.group())
	return true
}

var errOnReset = errors.New("OnReset has failed")

func (s *sim) attachEmbedded(sub *subscription, o engine.FeedOptions) {
	c := s.newConsumer(sub, o)
	c.failResets = maybe(s, 4, 2)
	var err error
	c.embedded, err = sub.real.Attach(s.ctx, engine.ConsumerOptions{
		Name: c.Name, Lane: o.Lane, Priority: o.Priority, LastEpoch: o.LastEpoch,
		MaxInFlight: o.MaxInFlight, MaxInFlightBytes: o.MaxInFlightBytes,
		OnReset: func(r engine.Reset) error {
			if c.failResets > 0 {
				c.failResets--
				return errOnReset
			}
			s.post(func() { c.wasReset(r) })
			return nil
		},
	})
	c.attached("consumer", err)
}

func (s *sim) attachFeed(sub *subscription, o engine.FeedOptions, noResetSink bool) {
	c := s.newConsumer(sub, o)
	sink := engine.Sink{
		Deliver: c.deliver,
		Reset:   func(r engine.Reset) { s.post(func() { c.wasReset(r) }) },
		Evicted: func(lost engine.Range) { s.post(func() { c.wasEvicted(lost) }) },
		Stalled: func(err error) { s.post(func() { fail("%s has stalled: %v", c.Name, err) }) },
		Detached: func(err error) {
			s.post(func() { require(c.gone, "%s was dropped: %v", c.Name, err) })
		},
	}
	c.noResetSink = noResetSink
	if noResetSink {
		sink.Reset, c.pendingReset = nil, engine.Reset{}
	}
	var err error
	c.feed, err = sub.real.Feed(s.ctx, c.FeedOptions, sink)
	if c.attached("feed", err) {
		c.feed.Start()
	}
}

// deliver is the feed's Sink.Deliver.
func (c *consumer) deliver(d *engine.Delivery) bool {
	var u wire.Unpacker
	var buf engine.Buffer
	var err error
	u.Load(d.Batches)
	for _, span := range d.Spans {
		err = errors.Join(err, u.Unpack(&buf, wire.Ticket{Epoch: d.Epoch}, span, false))
	}
	var flags wire.Flags
	for b := range wire.Batches(d.Batches) {
		flags |= b.Flags()
	}
	a, more := arrival{buf.Messages(), d.Pass, d.Suspect}, !c.refusing
	c.sub.sim.post(func() {
		expect(err, nil)
		require(flags&c.Avoid == 0 || c.WholeBatches, "%s was sent a compression that it does not know", c.Name)
		c.arrived(a)
		c.throttled = !more
	})
	return more
}

// receive starts a receive call, which is left to wait if there is nothing for it.
func (s *sim) receive() {
	s.withOne(func(c *consumer) bool { return c.embedded != nil && len(c.calls) < 2 }, func(c *consumer) {
		ctx, cancel := context.WithCancel(s.ctx)
		r := &call{cancel: cancel}
		c.calls = append(c.calls, r)
		how, most := pick(s, "Receive", "ReceiveBatch", "View"), pick(s, 1, 2, 5, 100)
		s.note("%s: %s calls %s(%d)", c.sub.name, c.Name, how, most)
		go func() {
			defer cancel()
			ms, err := receiveBy(ctx, c.embedded, how, most)
			s.post(func() {
				require(len(ms) <= most, "%s got %d messages", c.Name, len(ms))
				c.returned(r, ms, err)
			})
		}()
	})
}

func receiveBy(ctx context.Context, c *engine.Consumer, how string, most int) (ms []engine.Message, err error) {
	switch buf := (&engine.Buffer{Max: most}); how {
	case "Receive":
		m, err := c.Receive(ctx)
		return []engine.Message{m}, err
	case "ReceiveBatch":
		return c.ReceiveBatch(ctx, buf)
	default:
		err = c.View(ctx, buf, func(lent []engine.Message) error {
			for _, m := range lent {
				m.Key, m.Value, m.Headers = slices.Clone(m.Key), slices.Clone(m.Value), slices.Clone(m.Headers)
				for i := range m.Headers {
					m.Headers[i].Value = slices.Clone(m.Headers[i].Value)
				}
				ms = append(ms, m)
			}
			return nil
		})
		return ms, err
	}
}

// returned checks the outcome of a receive call.
func (c *consumer) returned(r *call, ms []engine.Message, err error) {
	c.calls = slices.DeleteFunc(c.calls, func(other *call) bool { return other == r })
	evicted, isEviction := errors.AsType[*engine.EvictionError](err)
	switch {
	case c.gone:
		require(errors.Is(err, engine.ErrClosed) || errors.Is(err, engine.ErrNotFound), "%s is closed, and got %v", c.Name, err)
	case r.cancelled && errors.Is(err, context.Canceled):
	case errors.Is(err, errOnReset):
		require(c.pendingReset.Epoch != 0, "%s is owed no reset", c.Name)
	case isEviction:
		c.wasEvicted(evicted.Lost)
	default:
		expect(err, nil)
		c.arrived(arrival{messages: ms})
	}
}

func (s *sim) cancel() {
	s.withOne(func(c *consumer) bool { return len(c.calls) > 0 }, func(c *consumer) {
		s.note("%s: %s cancels a call", c.sub.name, c.Name)
		r := pick(s, c.calls...)
		r.cancelled = true
		r.cancel()
	})
}

// grant pays for deliveries, sometimes of an epoch that is over.
func (s *sim) grant() {
	s.withOne(isFeed, func(c *consumer) {
		epoch, permits := c.sub.epoch()-maybe(s, 6, engine.Epoch(1)), pick(s, 1, 2, 5, 50, -1)
		s.note("%s: %s grants %d in epoch %d", c.sub.name, c.Name, permits, epoch)
		c.feed.Grant(epoch, permits)
		if epoch != c.sub.epoch() {
			return
		}
		c.permits += permits
		if c.Window > 0 {
			c.permits = min(c.permits, c.Window)
		}
	})
}

func (s *sim) throttle() {
	s.withOne(isFeed, func(c *consumer) {
		c.refusing = !c.refusing
		s.note("%s: %s refuses more: %v", c.sub.name, c.Name, c.refusing)
		if !c.refusing {
			c.throttled = false
			c.feed.Resume()
		}
	})
}

func (s *sim) leave() {
	s.withOne(nil, func(c *consumer) {
		if c.feed == nil || s.oneIn(2) {
			s.detach(c)
			return
		}
		sub, lease := c.sub, s.duration()
		s.note("%s: %s is lost, with a lease of %v", sub.name, c.Name, lease)
		c.feed.Lose(lease)
		for _, d := range c.holding() {
			if d.seen {
				sub.fail(&sub.messages[d.offset], 0)
			}
		}
		sub.remove(c)
		sub.lost, c.leaseEnd = append(sub.lost, c), s.now()+lease
	})
}

func (s *sim) detach(c *consumer) {
	s.note("%s: %s closes", c.sub.name, c.Name)
	if c.feed != nil {
		expect(c.feed.Close(), nil)
	} else {
		expect(c.embedded.Close(), nil)
	}
	c.sub.remove(c)
	synctest.Wait()
	c.sub.checkSeeks()
}
