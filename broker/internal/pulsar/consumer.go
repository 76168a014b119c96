package pulsar

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/reel/reel/broker/internal/pulsar/protocol"
	"github.com/reel/reel/engine"
	"github.com/reel/reel/wire"
)

const (
	// absenceGrace is how long a dismissed consumer's place, and a reader's
	// cursor, are kept for it.
	absenceGrace = 10 * time.Second
	// settleTime is how long a consumer that is back from a seek waits for its
	// first message. Clients hold acks back for 100 ms, and one from before the
	// seek can be told from a new one only until its message goes out again.
	settleTime = 150 * time.Millisecond
	// maxPermits keeps sums of permits within what the engine counts.
	maxPermits = 1 << 29
)

// consumer is a client's consumer from one SUBSCRIBE until the next.
type consumer struct {
	client
	group                  *group
	sub                    *engine.Subscription
	mode                   wire.Mode
	priority               int
	subscriptionProperties map[string]string

	scheduled, starved bool // guarded by the outbox
	faulted            bool // it has discarded an entry; the reader's own

	// These carry over from one tap to the next, under the group's control.
	epoch    wire.Epoch
	standing wire.Standing

	mu  sync.Mutex
	tap *tap // nil for a standby, and while away
	// permits is the client's balance, which a batch may take below zero.
	permits     int
	clientEpoch protocol.Optional[uint64]
	// away says that the client was told to subscribe again, or that c has ended.
	away     bool
	sought   bool // a seek sent it away
	seeking  bool // its own seek is under way, and will send it away at the end
	settling bool
	timer    *time.Timer // ends settling, or else the absence
}

// tap is one attachment of a consumer to the engine. Its fields are guarded by
// the consumer's mu.
type tap struct {
	feed   *engine.Feed
	ctx    context.Context
	cancel context.CancelFunc

	parcels             []*parcel
	queued, queuedBytes int
	reserved            int // of the outbox's budget
	paused              bool
	borrowed            []*parcel   // by gatherers
	gatherers           []*gatherer // oldest first
	behind              int         // how many have not yet caught up with the log
	// credit is what the engine may still deliver, as far as the gateway has heard.
	credit int
	// sent is past every offset that was written. No ack can be for a later one.
	sent wire.Offset
	// ackedAhead is past a cumulative ack that came before its message went out again.
	ackedAhead wire.Offset
}

// close is safe on nil. It must not be called from the feed's sink.
func (t *tap) close() {
	if t != nil {
		_ = t.feed.Close() // it fails only if the engine has let go already
	}
}

// openTap attaches c to the engine, which stays silent until start.
func (c *consumer) openTap() (*tap, error) {
	t := new(tap)
	logger := c.conn.logger.With("topic", c.group.partition.Topic, "subscription", c.group.name)
	feed, err := c.sub.Feed(c.conn.ctx, engine.FeedOptions{
		Name: c.name, Lane: c.lane, Priority: c.priority, Standing: c.standing,
		MaxInFlight: wire.Unlimited, MaxInFlightBytes: wire.Unlimited, WholeBatches: true,
	}, engine.Sink{
		Deliver:  func(d *wire.Delivery) bool { return c.accept(t, d) },
		Active:   c.sayActive,
		Detached: func(err error) { c.detached(t, err) },
		Evicted:  func(lost wire.Range) { logger.Warn("unacked messages were evicted", "offsets", lost) },
		Stalled:  func(err error) { logger.Error("cannot read messages", "error", err) },
	})
	if err != nil {
		return nil, err
	}
	t.feed = feed
	t.ctx, t.cancel = context.WithCancel(c.conn.ctx)
	return t, nil
}

func (c *consumer) start(t *tap) {
	epoch := t.feed.Epoch()
	if c.epoch != 0 && c.epoch != epoch {
		c.dismiss(true) // it was between taps during a seek
	}
	c.epoch, c.standing = epoch, t.feed.Standing()
	c.group.ledger.enter(epoch, c.mode)
	c.mu.Lock()
	if c.away {
		c.mu.Unlock()
		t.cancel()
		t.close()
		return
	}
	c.tap = t
	grant := c.owed(t)
	c.mu.Unlock()
	t.feed.Start()
	t.grant(grant)
}

// retap gives a consumer that has no tap a new one, or else sends it away.
func (c *consumer) retap() {
	if c.isAway() {
		return
	}
	if t, err := c.openTap(); err != nil {
		c.dismiss(false)
	} else {
		c.start(t)
	}
}

func (c *consumer) hasTap() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.tap != nil
}

func (c *consumer) isAway() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.away
}

// takeTap stops c's messages, and returns its tap, if any, for the caller to close.
func (c *consumer) takeTap() *tap {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.untap()
}

// untap needs mu.
func (c *consumer) untap() *tap {
	t := c.tap
	if c.tap = nil; t != nil {
		t.cancel()
		t.parcels, t.borrowed = nil, nil
		c.conn.out.unreserve(t.reserved)
	}
	return t
}

// dismiss is takeTap, and also tells the client to subscribe again, which is the
// only way to make it empty its queue. No message follows that on the socket. It
// does not wait, and needs no control.
func (c *consumer) dismiss(sought bool) *tap {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.depart(sought) {
		c.conn.out.send(c.closure())
	}
	return c.untap()
}

func (c *consumer) closure() protocol.Command {
	return &protocol.CloseConsumer{Consumer: c.id, Request: noRequest}
}

// depart starts an absence, unless one has begun. It needs mu.
func (c *consumer) depart(sought bool) bool {
	if c.sought = c.sought || sought; c.away {
		return false
	}
	c.away = true
	c.setTimer(absenceGrace, func() { c.group.leave(c) })
	return true
}

func (c *consumer) setTimer(d time.Duration, f func()) {
	if c.timer != nil {
		c.timer.Stop()
	}
	c.timer = time.AfterFunc(d, f)
}

// detached hears from the engine that t has ended, most often for a seek.
func (c *consumer) detached(t *tap, err error) {
	c.mu.Lock()
	current := c.tap == t
	c.mu.Unlock()
	if !current {
		return
	}
	sought := errors.Is(err, wire.ErrStaleEpoch)
	// Standbys have no feed to hear it from, and may have messages from an earlier turn.
	for _, other := range c.group.members() {
		other.mu.Lock()
		if other.mode == wire.Failover && other.tap == nil && !other.seeking && other.depart(sought) {
			other.conn.out.send(other.closure())
		}
		other.mu.Unlock()
	}
	c.dismiss(sought)
}

// end detaches c for good, without a word to its client.
func (c *consumer) end() {
	c.mu.Lock()
	if c.away = true; c.timer != nil {
		c.timer.Stop()
	}
	c.mu.Unlock()
	c.takeTap().close()
	c.conn.consumers.remove(c.id, c)
}

// replace ends old, and has c go on from where it was.
func (c *consumer) replace(old *consumer) {
	old.end()
	old.mu.Lock()
	sought := old.sought
	old.mu.Unlock()
	if c.standing = old.standing; !sought {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.settling = true
	c.setTimer(settleTime, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.settling = false
		c.conn.out.schedule(c)
	})
}

func (c *consumer) sayActive(active bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.mode == wire.Failover && !c.away {
		c.conn.out.send(&protocol.ActiveChange{Consumer: c.id, Active: active})
	}
}

func (c *consumer) flow(permits uint32) {
	c.mu.Lock()
	c.permits = min(c.permits+int(min(permits, maxPermits)), maxPermits)
	t, grant := c.tap, 0
	if t != nil {
		if grant = c.owed(t); len(t.parcels)+len(t.borrowed) > 0 {
			c.conn.out.schedule(c)
		}
	}
	c.mu.Unlock()
	t.grant(grant)
}

// owed returns the grant that leaves the engine with the permits that nothing
// queued will use. The engine counts offsets, and a client messages: they differ
// for encrypted batches, chunks and hidden messages. It needs mu.
func (c *consumer) owed(t *tap) int {
	n := c.permits - t.queued - t.credit
	t.credit += n
	return n
}

func (t *tap) grant(n int) {
	if n != 0 {
		t.feed.Grant(t.feed.Epoch(), n)
	}
}
