package sim

import (
	"slices"

	"github.com/reel/reel/engine"
)

// arrival is the messages of one receive call, or one push to a feed.
type arrival struct {
	messages []engine.Message
	pass     engine.Pass
	suspect  bool
}

// arrived checks that c may be given these messages, and puts them in flight.
func (c *consumer) arrived(a arrival) {
	sub, s := c.sub, c.sub.sim
	offsets := make([]offset, len(a.messages))
	for i, m := range a.messages {
		offsets[i] = m.Offset
	}
	s.note("%s: %s gets %v", sub.name, c.Name, offsets)
	require(len(offsets) > 0, "an empty delivery")
	require(!c.gone, "%s has been closed", c.Name)
	require(!sub.paused, "%s is paused", sub.name)
	require(c.pendingReset.Epoch == 0, "%s has not been told of epoch %d", c.Name, c.pendingReset.Epoch)
	// A receive call that was reading during an eviction leaves the notice to the next.
	require(c.evicted.Len() == 0 || c.feed == nil, "%s has not been told of the loss of %v", c.Name, c.evicted)
	c.checkPreference()

	room := c.room()
	for i, got := range a.messages {
		o := got.Offset
		require(got.Epoch == sub.epoch(), "%d is from epoch %d, and this is %d", o, got.Epoch, sub.epoch())
		require(s.log.start <= o && o < s.log.end(), "%d is not in the log", o)
		if i >= room {
			require(c.WholeBatches && i > 0 && s.log.entries[o].batch == s.log.entries[offsets[i-1]].batch,
				"%s had room for %d", c.Name, room)
		}
		s.checkMessage(got)
		lane := c.checkMayHave(o, got.Attempt)
		c.checkOrder(o, lane)
		c.hold(got, lane, a)
	}
}

// checkPreference checks that no other consumer should have been preferred.
func (c *consumer) checkPreference() {
	switch sub := c.sub; sub.options.Mode {
	case engine.Exclusive, engine.Failover:
		require(sub.active[c.group()] == c, "%s is not the active consumer", c.Name)
	case engine.Shared:
		for _, other := range sub.members(c.group()) {
			if other.Priority < c.Priority && other.feed != nil && other.room() > 0 {
				fail("%s has a better priority, and room", other.Name)
			}
		}
	}
}

func (s *sim) checkMessage(got engine.Message) {
	if e := s.log.entries[got.Offset]; !sameRecord(got.Record, e.Record) || got.Time.Sub(s.began) != e.at {
		fail("offset %d is %+v at %v, and was appended as %+v at %v", got.Offset, got.Record, got.Time.Sub(s.began), e.Record, e.at)
	}
}

// checkMayHave checks that the message at o is due and is for c, and returns its lane.
func (c *consumer) checkMayHave(o offset, attempt int) string {
	sub, s := c.sub, c.sub.sim
	m := &sub.messages[o]
	require(!m.acked, "%d is acked", o)
	if m.held != nil {
		fail("%d is in flight to %s", o, m.held.to.Name)
	}
	due := max(s.log.entries[o].due, m.retry.least)
	require(due <= s.now(), "%d is not due until %v", o, due)
	require(m.failures.contain(attempt-1), "%d is on attempt %d after %v failures", o, attempt, m.failures)
	require(!sub.exhausted(attempt-1) && !m.rejected, "%d has no attempts left", o)
	lane, disposition := sub.route(o)
	require(disposition == delivered, "%d is %s", o, disposition)
	group, state := sub.servingGroup(lane)
	require(group == c.group(), "%d is in lane %q (%s), and %s serves %q", o, lane, state, c.Name, c.group())
	return lane
}

// checkOrder checks the delivery of o against the rest of its lane, or of its key there.
func (c *consumer) checkOrder(o offset, lane string) {
	sub, entries := c.sub, c.sub.sim.log.entries
	key, keyed := entries[o].key, sub.options.Mode == engine.KeyShared
	if sub.options.Mode == engine.Shared || keyed && key == "" {
		return
	}
	if keyed {
		k := ownedKey{c.group(), key}
		if owner := sub.owners[k]; owner != nil && owner != c {
			fail("key %s has moved from %s, though no consumer came or went", key, owner.Name)
		}
		sub.owners[k] = c
	}
	strict := sub.options.StrictOrder
	for other, m := range sub.pending() {
		if other == o || keyed && entries[other].key != key {
			continue
		}
		if d := m.held; d != nil {
			if d.lane == lane && (d.to != c || strict) {
				fail("%d is delivered while %s holds %d", o, d.to.Name, other)
			}
			continue
		}
		if other > o {
			continue
		}
		if its, disposition := sub.route(other); its != lane || disposition != delivered {
			continue
		}
		// A message takes its place in a strict order only once its NotBefore has come.
		if strict && entries[other].due == 0 || !strict && sub.ready(other) {
			fail("%d has overtaken %d", o, other)
		}
	}
}

// ready reports whether a pending message certainly waits for nothing but a consumer.
func (sub *subscription) ready(o offset) bool {
	m := &sub.messages[o]
	return m.held == nil && max(sub.sim.log.entries[o].due, m.retry.most) <= sub.sim.now() &&
		!m.rejected && !sub.exhausted(m.failures.most)
}

func (c *consumer) hold(got engine.Message, lane string, a arrival) {
	sub, m := c.sub, &c.sub.messages[got.Offset]
	d := &delivery{
		to: c, offset: got.Offset, epoch: got.Epoch, lane: lane, order: len(c.deliveries), receipt: got.Receipt, pass: a.pass,
		guarded: sub.options.MaxAttempts > 0 && !sub.sim.crashed(),
	}
	c.deliveries = append(c.deliveries, d)
	c.permits--
	m.held, m.failures = d, exactly(got.Attempt-1)
	m.retry.most = min(m.retry.most, sub.sim.now())
	if !c.Prefetches {
		sub.setAckDeadline(d, 0)
	}
	if !m.suspect || !d.guarded {
		return
	}
	// It may be what killed the process, so this attempt must count if it does again.
	require(c.feed == nil || a.suspect, "%d was held at a crash, and is not marked as suspect", got.Offset)
	if d.seen {
		sub.saved[got.Offset] = m.status
	}
}

// wasReset checks a reset notice.
func (c *consumer) wasReset(r engine.Reset) {
	c.sub.sim.note("%s: %s is told of %+v", c.sub.name, c.Name, r)
	require(r == c.pendingReset && r.Epoch != 0, "%s was owed %+v", c.Name, c.pendingReset)
	c.pendingReset, c.told = engine.Reset{}, r.Epoch
}

// wasEvicted checks a notice of eviction.
func (c *consumer) wasEvicted(lost engine.Range) {
	sub, s := c.sub, c.sub.sim
	s.note("%s: %s is told of the loss of %v", sub.name, c.Name, lost)
	require(s.traits.limits && lost.Len() > 0 && lost.End <= s.log.start, "the log starts at %d", s.log.start)
	require(coveringRange(c.evicted, lost) == lost, "%v were lost", c.evicted)
	c.evicted, sub.unreportedEviction = engine.Range{}, engine.Range{}
}

// checkProgress checks, with everything at rest, that nobody is kept waiting.
func (sub *subscription) checkProgress() {
	var withRoom []*consumer
	for _, c := range sub.consumers {
		if !c.listening() {
			continue
		}
		require(c.pendingReset.Epoch == 0, "stall: %s is not told of epoch %d", c.Name, c.pendingReset.Epoch)
		require(c.evicted.Len() == 0, "stall: %s is not told of the loss of %v", c.Name, c.evicted)
		require(!slices.ContainsFunc(c.calls, func(r *call) bool { return r.cancelled }), "stall: %s ignores its context", c.Name)
		if c.room() > 0 {
			withRoom = append(withRoom, c)
		}
	}
	if sub.paused || len(withRoom) == 0 {
		return
	}
	blockers := sub.blockers()
	for o := range sub.pending() {
		if !sub.ready(o) {
			continue
		}
		lane, disposition := sub.route(o)
		group, _ := sub.servingGroup(lane)
		key := sub.orderKey(o, disposition)
		eligibleConsumers := sub.eligibleConsumers(group, key)
		blocked := slices.ContainsFunc(blockers[stream{lane, key}], func(holder *consumer) bool {
			return sub.options.StrictOrder || len(eligibleConsumers) != 1 || holder != eligibleConsumers[0]
		})
		fed := 0
		for _, c := range eligibleConsumers {
			if slices.Contains(withRoom, c) {
				fed++
			}
		}
		// A key is for just one of them, and the model may not know which.
		if !blocked && fed > 0 && (key == "" || fed == len(eligibleConsumers)) {
			fail("stall: %s: %d is %s, and the consumers of lane %q are waiting", sub.name, o, disposition, group)
		}
	}
}

// stream is the messages among which order is kept: a lane's, or a key's in a lane.
type stream struct{ lane, key string }

func (sub *subscription) orderKey(o offset, f disposition) string {
	if sub.options.Mode == engine.KeyShared && f == delivered {
		return sub.sim.log.entries[o].key
	}
	return ""
}

// blockers returns, for each stream, the holders of the messages that can hold
// it back. Nil stands for a retry that a strict order waits for.
func (sub *subscription) blockers() map[stream][]*consumer {
	all := make(map[stream][]*consumer)
	for o, m := range sub.pending() {
		key := sub.orderKey(o, delivered)
		if sub.options.Mode == engine.Shared || sub.options.Mode == engine.KeyShared && key == "" {
			continue
		}
		if d := m.held; d != nil {
			if st := (stream{d.lane, key}); !slices.Contains(all[st], d.to) {
				all[st] = append(all[st], d.to)
			}
		} else if sub.options.StrictOrder && m.retry.most > sub.sim.now() {
			lane, _ := sub.route(o)
			all[stream{lane, key}] = append(all[stream{lane, key}], nil)
		}
	}
	return all
}

// eligibleConsumers returns the members of a group that a message with this key could go to.
func (sub *subscription) eligibleConsumers(group, key string) []*consumer {
	one := sub.owners[ownedKey{group, key}]
	if sub.ordered() {
		one = sub.active[group]
	}
	if one != nil {
		return []*consumer{one}
	}
	return sub.members(group)
}

func (sub *subscription) ordered() bool {
	return sub.options.Mode == engine.Exclusive || sub.options.Mode == engine.Failover
}
