package broker

import (
	"context"
	"maps"
	"slices"

	"github.com/reel/reel/wire"
)

// announceChanges pushes new features and maps to clients, since one on the old
// path would never see an error that made it ask.
func (b *Broker) announceChanges(changed <-chan struct{}) {
	for {
		select {
		case <-changed:
		case <-b.closing:
			return
		}
		changed = b.catalog.Changed()
		b.announce()
	}
}

// offered needs b.mu.
func (b *Broker) offered() wire.FeatureSet {
	return b.enabled.Where(func(f wire.Feature) bool { return b.catalog.Usable(string(f)) })
}

func (b *Broker) clients() []*conn {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Collect(maps.Keys(b.door.admitted))
}

func (b *Broker) announce() {
	b.mu.Lock()
	offered := b.offered()
	for c := range b.door.admitted {
		if c.use(offered) {
			c.notify(0, &wire.Notice{Features: &offered})
		}
	}
	b.mu.Unlock()

	watchers := make(map[string][]*conn)
	for _, c := range b.clients() {
		c.mu.Lock()
		for topic := range c.watched {
			watchers[topic] = append(watchers[topic], c)
		}
		c.mu.Unlock()
	}
	for topic, conns := range watchers {
		m, exists := b.catalog.KnownMap(topic)
		for _, c := range conns {
			if exists {
				c.tellMap(m)
			} else {
				c.unwatch(topic)
			}
		}
	}
}

// watch has the client told of a topic's map, now and whenever it changes.
func (c *conn) watch(ctx context.Context, topic string) error {
	c.mu.Lock()
	told := c.watched[topic] != nil
	if !told {
		c.watched[topic] = nil // first, so that no change slips by while the map is read
	}
	c.mu.Unlock()
	if told {
		return nil
	}
	m, known := c.broker.catalog.KnownMap(topic)
	if !known {
		var err error
		if m, err = c.broker.catalog.Map(ctx, topic); err != nil {
			c.unwatch(topic)
			return err
		}
		c.mu.Lock()
		c.watched[topic] = nil // an announcement may have found it missing meanwhile
		c.mu.Unlock()
	}
	c.tellMap(m)
	return nil
}

// unwatch forgets a topic that is not there, unless a publisher would go on to
// the next topic of that name.
func (c *conn) unwatch(topic string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.watched, topic)
	for _, x := range c.exchanges {
		if p, ok := x.stream.(*publisher); ok && p.key.topic == topic {
			c.watched[topic] = nil
		}
	}
}

// tellMap sends m if it changes the way to any partition.
func (c *conn) tellMap(m wire.TopicMap) {
	shown := c.show(m)
	c.mu.Lock()
	defer c.mu.Unlock()
	sameLeader := func(a, b wire.Placement) bool { return a.Leader == b.Leader }
	if old := c.watched[m.Name]; old == nil || m.Epoch >= old.Epoch && !slices.EqualFunc(old.Partitions, shown.Partitions, sameLeader) {
		c.watched[m.Name] = shown
		c.notify(0, &wire.Notice{Map: shown})
	}
}

// show returns as much of m as the client understands.
func (c *conn) show(m wire.TopicMap) *wire.TopicMap {
	if !c.using().Has(wire.FeaturePartitionMap) {
		m.Partitions = make([]wire.Placement, len(m.Partitions))
	}
	return &m
}
