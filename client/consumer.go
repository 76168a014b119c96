package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/reel/reel/wire"
)

// closeTimeout bounds the wait for a broker to confirm that a consumer has left.
const closeTimeout = 10 * time.Second

// Consumer receives from a subscription, over one or all of its partitions. It
// prefetches, and attaches again by itself when it loses its connection.
//
// What it held at that point is delivered again, and calls on the old receipts
// do nothing; [Consumer.Sync] says when acks were lost in this way.
type Consumer struct {
	sub     *Subscription
	client  *Client
	options ConsumerOptions
	window  int
	id      uint32 // in every receipt
	session uint64

	// life ends when the consumer is closed or has failed.
	life    context.Context
	end     context.CancelFunc
	unwatch func()

	mu      sync.Mutex // guards the rest, and the legs
	changed signal
	legs    []*leg // by partition; nil for those that are not the consumer's
	ready   []*leg // all that have deliveries, and perhaps others, in the order of their turns
	noticed []*leg // those with a reset or an eviction to tell of
	stalled int    // how many legs are
	// vetting is the suspect delivery whose hand-over has been, or is being, saved.
	vetting   *delivery
	resetting bool // OnReset is running
	err       error
}

var (
	lastConsumerID    atomic.Uint32
	errConsumerClosed = fmt.Errorf("consumer is %w", ErrClosed)
)

// Attach returns a consumer of the handle's partitions, and if that is all of
// them, of those to come. It prefetches up to o.MaxInFlight messages. That limit,
// MaxInFlightBytes and LastEpoch hold for each partition by itself.
func (s *Subscription) Attach(ctx context.Context, o ConsumerOptions) (*Consumer, error) {
	return s.AttachWith(ctx, o, 0)
}

// AttachWith is Attach with a lower limit on how many messages of each partition
// wait in the client for a receive call. Zero means MaxInFlight, or 10,000 if
// that is [Unlimited].
func (s *Subscription) AttachWith(ctx context.Context, o ConsumerOptions, prefetch int) (*Consumer, error) {
	if prefetch < 0 {
		return nil, fmt.Errorf("%w prefetch %d: it is negative", ErrInvalid, prefetch)
	}
	if err := errors.Join(o.Validate(), s.scope.check(ctx)); err != nil {
		return nil, err
	}
	o.MaxInFlight = min(cmp.Or(o.MaxInFlight, 1000), Unlimited)
	if prefetch == 0 && o.MaxInFlight == Unlimited {
		prefetch = 10_000
	}
	c := &Consumer{
		sub: s, client: s.client(), options: o,
		window: min(cmp.Or(prefetch, o.MaxInFlight), o.MaxInFlight),
		id:     lastConsumerID.Add(1), session: newSession(),
	}
	c.options.Name = cmp.Or(o.Name, fmt.Sprintf("consumer-%08x", uint32(c.session)))
	c.life, c.end = context.WithCancel(c.client.life)

	legs := c.addLegs()
	for _, l := range legs {
		l.place.Epoch = o.LastEpoch
	}
	c.unwatch = s.scope.route.watch(c.grow)
	err := c.client.enrol(c)
	if err == nil {
		err = inParallel(len(legs), func(i int) error { return legs[i].attach(ctx, c.client.patience()) })
	}
	if err != nil {
		_ = c.Close() // it has no acks to lose
		return nil, err
	}
	c.grow() // in case the topic grew before it was watched
	return c, nil
}

func (c *Client) enrol(consumer *Consumer) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closing {
		return errClientClosed
	}
	c.consumers[consumer] = struct{}{}
	return nil
}

// addLegs returns new legs for the partitions that have none.
func (c *Consumer) addLegs() (added []*leg) {
	c.mu.Lock()
	defer c.mu.Unlock()
	first, end := c.sub.scope.partitions()
	for i := len(c.legs); i < end; i++ {
		c.legs = append(c.legs, nil)
		if i >= first {
			c.legs[i] = &leg{consumer: c, ticket: wire.Ticket{Partition: int32(i)}}
			added = append(added, c.legs[i])
		}
	}
	return added
}

func (c *Consumer) grow() {
	for _, l := range c.addLegs() {
		c.client.spawn(func() { l.reattach(0, nil) })
	}
}

// ownLegs needs c.mu.
func (c *Consumer) ownLegs() []*leg {
	first, _ := c.sub.scope.partitions()
	return slices.Clone(c.legs[first:])
}

// Name returns the name that statistics and seek results show.
func (c *Consumer) Name() string { return c.options.Name }

// Epoch returns the latest epoch that the consumer has heard of, on any partition.
func (c *Consumer) Epoch() Epoch {
	c.mu.Lock()
	defer c.mu.Unlock()
	var e Epoch
	for _, l := range c.ownLegs() {
		e = max(e, l.ticket.Epoch)
	}
	return e
}

// Sync waits until earlier acks and nacks are durable. If some may have been lost
// with a connection since the last Sync, it gives [ErrUnknownOutcome]: their
// messages will come again.
func (c *Consumer) Sync(ctx context.Context) error {
	c.mu.Lock()
	legs, err := c.ownLegs(), c.err
	c.mu.Unlock()
	if err != nil {
		return err
	}
	return inParallel(len(legs), func(i int) error { return legs[i].sync(ctx) })
}

// fail ends the consumer, unless it has ended. It needs c.mu.
func (c *Consumer) fail(err error) {
	if c.err != nil {
		return
	}
	c.err = err
	c.end()
	for _, l := range c.ownLegs() {
		l.leave(err)
	}
	c.changed.broadcast()
}

// Close sends the consumer's last acks, detaches it, and waits for the broker to
// have both. What it held is delivered again, and costs no attempt. Waiting and
// later calls get [ErrClosed]. An error means that acks may have been lost.
func (c *Consumer) Close() error {
	c.unwatch()
	c.client.mu.Lock()
	delete(c.client.consumers, c)
	c.client.mu.Unlock()

	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	c.mu.Lock()
	defer c.mu.Unlock()
	sound := c.err == nil
	c.fail(errConsumerClosed)
	var lost error
	for _, l := range c.ownLegs() {
		for l.link != nil && ctx.Err() == nil {
			_ = c.changed.wait(ctx, &c.mu) // its error is ctx's
		}
		if l.link != nil && l.link.unsynced() {
			lost = fmt.Errorf("broker is %w: no answer in %v", ErrUnavailable, closeTimeout)
		} else if l.lostLately {
			lost = cmp.Or(lost, l.lost)
		}
	}
	if sound && lost != nil {
		return lostAcks(lost)
	}
	return nil
}

func lostAcks(cause error) error {
	return fmt.Errorf("%w: some acks may not have reached the broker: %w", ErrUnknownOutcome, cause)
}
