// Package faulttest puts a cluster under a load of appends, reads, seeks and
// consumers while a test breaks it, and then checks all that the clients saw.
package faulttest

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/reel/reel/client"
	bt "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

// The workload's one topic, which has one partition, and its subscription.
const (
	Topic        = "history"
	subscription = "s"
)

// Consumers names the consumers, which are also the hosts that they run on.
var Consumers = []string{"consumer-0", "consumer-1", "consumer-2"}

// Workload is the clients, and the record of what they saw.
type Workload struct {
	t     testing.TB
	topic *client.Topic
	sub   *client.Subscription

	stopCalls, stopConsumers context.CancelFunc
	callers, consumers       sync.WaitGroup

	clock atomic.Int64 // orders events, which a real clock can put at the same time

	mu sync.Mutex
	history
}

// Start creates the topic, and starts the clients. Each gets a connection of its own from dial.
func Start(t testing.TB, seed uint64, dial func(host string, o client.Options) *client.Client) *Workload {
	ctx := t.Context()
	// The limit has the log trimmed, so that a replica that falls behind needs a snapshot.
	topic := bt.Must(dial("operator", client.Options{}).Topic(ctx, Topic, wire.TopicOptions{MaxBytes: 96 << 10}))(t)
	w := &Workload{t: t, topic: topic, sub: bt.Must(topic.Subscribe(ctx, subscription, wire.SubscriptionOptions{Mode: wire.Shared}))(t)}
	open := func(host string) (*client.Topic, *client.Subscription) {
		topic := bt.Must(dial(host, client.Options{RetryFor: 3 * time.Second}).LookupTopic(ctx, Topic))(t)
		return topic, bt.Must(topic.LookupSubscription(ctx, subscription))(t)
	}
	calling, stopCalls := context.WithCancel(ctx)
	consuming, stopConsumers := context.WithCancel(ctx)
	w.stopCalls, w.stopConsumers = stopCalls, stopConsumers
	t.Cleanup(func() {
		w.callers.Wait()
		w.consumers.Wait()
	})

	for i, role := range []struct {
		call    func(*caller, context.Context)
		pauseMs int
	}{
		{(*caller).append, 300}, {(*caller).append, 300}, {(*caller).append, 300},
		{(*caller).readEnd, 300}, {(*caller).readEnd, 300}, {(*caller).readEpoch, 600},
		{(*caller).seek, 3000}, {(*caller).seek, 3000},
	} {
		c := &caller{Workload: w, id: i, rng: rand.New(rand.NewPCG(seed, uint64(i)))}
		c.topic, c.sub = open(fmt.Sprint("caller-", i))
		w.callers.Go(func() {
			for pause(calling, c.rng, time.Duration(role.pauseMs)*time.Millisecond) {
				limited, cancel := context.WithTimeout(ctx, 10*time.Second)
				role.call(c, limited)
				cancel()
			}
		})
	}
	for i, name := range Consumers {
		_, sub := open(name)
		c := bt.Must(sub.Attach(ctx, wire.ConsumerOptions{Name: name, MaxInFlight: 30}))(t)
		w.consumers.Go(func() { w.consume(consuming, c, rand.New(rand.NewPCG(seed, uint64(100+i)))) })
	}
	return w
}

func pause(ctx context.Context, rng *rand.Rand, atMost time.Duration) bool {
	select {
	case <-time.After(time.Duration(rng.Int64N(int64(atMost)))):
		return true
	case <-ctx.Done():
		return false
	}
}

func (w *Workload) now() int64 { return w.clock.Add(1) }

func (w *Workload) record(f func(*history)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	f(&w.history)
}

// caller makes one kind of call, one at a time.
type caller struct {
	*Workload
	id, calls int
	rng       *rand.Rand
	topic     *client.Topic
	sub       *client.Subscription
}

// span returns the times of a call that began at start and has just ended.
func (c *caller) span(start int64) span { return span{c.id, start, c.now()} }

func (c *caller) append(ctx context.Context) {
	c.calls++
	value, start := fmt.Sprintf("%d/%d", c.id, c.calls), c.now()
	offset, err := c.topic.Append(ctx, wire.Record{Value: []byte(value + " " + strings.Repeat(".", 500))})
	a := appendCall{c.span(start), value, offset, outcomeOf(err)}
	c.record(func(h *history) { h.appends = append(h.appends, a) })
}

func outcomeOf(err error) outcome {
	switch {
	case err == nil:
		return done
	case errors.Is(err, wire.ErrUnknownOutcome):
		return unknown
	default:
		return refused
	}
}

func (c *caller) readEnd(ctx context.Context) {
	start := c.now()
	end, err := c.topic.Resolve(ctx, wire.Latest())
	if err != nil {
		return
	}
	r := readCall{c.span(start), uint64(end)}
	c.record(func(h *history) { h.ends = append(h.ends, r) })
	_ = c.read(ctx, c.topic, wire.AtOffset(end-min(end, 5)), wire.AtOffset(end)) // what it did see counts
}

func (w *Workload) read(ctx context.Context, topic *client.Topic, from, to wire.Position) (failure error) {
	for m, err := range topic.Read(ctx, from, to) {
		failure = err
		if err == nil {
			w.record(func(h *history) { h.observations = append(h.observations, observationOf(m)) })
		}
	}
	return failure
}

func observationOf(m wire.Message) observation {
	value, _, _ := strings.Cut(string(m.Value), " ")
	return observation{m.Offset, value}
}

func (c *caller) readEpoch(ctx context.Context) {
	start := c.now()
	if stats, err := c.sub.Stats(ctx); err == nil {
		r := readCall{c.span(start), uint64(stats.Epoch)}
		c.record(func(h *history) { h.epochs = append(h.epochs, r) })
	}
}

func (c *caller) seek(ctx context.Context) {
	end, err := c.topic.Resolve(ctx, wire.Latest())
	if err != nil {
		return
	}
	start := c.now()
	result, err := c.sub.Seek(ctx, wire.AtOffset(end-min(end, wire.Offset(c.rng.IntN(60)))))
	s := seekCall{c.span(start), result, outcomeOf(err)}
	c.record(func(h *history) { h.seeks = append(h.seeks, s) })
}

// consume is slow enough to have prefetched messages whenever a seek comes.
func (w *Workload) consume(ctx context.Context, c *client.Consumer, rng *rand.Rand) {
	for pause(ctx, rng, 100*time.Millisecond) {
		start := w.now()
		m, err := c.Receive(ctx)
		if err != nil {
			if ctx.Err() == nil {
				w.t.Errorf("%s: %v", c.Name(), err)
			}
			return
		}
		w.record(func(h *history) {
			h.deliveries = append(h.deliveries, delivery{c.Name(), start, m.Epoch, m.Offset})
			h.observations = append(h.observations, observationOf(m))
		})
		_ = c.Ack(m.Receipt) // a seek may have made it stale
	}
}

// Map asks where the topic is.
func (w *Workload) Map(ctx context.Context) (wire.Placement, error) {
	m, err := w.topic.Map(ctx)
	if err != nil {
		return wire.Placement{}, err
	}
	return m.Partitions[0], nil
}

// Move begins to move the topic.
func (w *Workload) Move(ctx context.Context, to ...string) error {
	_, err := w.topic.Move(ctx, to...)
	return err
}

// Finish stops the clients, and checks the history. The cluster must have been healed.
func (w *Workload) Finish() {
	t, ctx := w.t, w.t.Context()
	t.Helper()
	w.stopCalls()
	w.callers.Wait()
	time.Sleep(10 * time.Second) // for seeks that were given up, and are waiting out a lease
	var final finalState
	bt.Eventually(t, func() error {
		infos, err := w.sub.Describe(ctx)
		if err != nil {
			return err
		} else if info := infos[0]; info.Backlog > 0 {
			return fmt.Errorf("the consumers have stalled: %+v", info)
		}
		final.epoch, final.end = infos[0].Epoch, infos[0].Floor
		return nil
	})
	w.stopConsumers()
	w.consumers.Wait()
	if seeks := bt.Must(w.sub.History(ctx))(t)[0]; len(seeks) > 0 {
		final.target = seeks[len(seeks)-1].To
	}
	bt.Eventually(t, func() (err error) {
		final.start, err = w.topic.Resolve(ctx, wire.Earliest())
		if err == nil {
			err = w.read(ctx, w.topic, wire.AtOffset(final.start), wire.Latest())
		}
		return err
	})
	t.Log(w.summary())
	bt.OK(t, w.check(final))
}
