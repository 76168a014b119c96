package bench

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/reel/reel/client"
)

const (
	// SendInterval is the time between the messages whose latency is measured.
	SendInterval = time.Millisecond
	// Seeks is how many seeks are timed.
	Seeks = 20
	// SeekPrefetch is how far the broker runs ahead of the consumer between them.
	SeekPrefetch = 5000
)

// Spread sums up some times.
type Spread struct {
	Median time.Duration `json:"median_ns"`
	P99    time.Duration `json:"p99_ns"`
	Max    time.Duration `json:"max_ns"`
}

func spreadOf(times []time.Duration) Spread {
	slices.Sort(times)
	last := len(times) - 1
	return Spread{Median: times[last/2], P99: times[(len(times)*99+99)/100-1], Max: times[last]}
}

// latency counts from when each message was due, so that a stall is charged to
// all the messages that it delays.
func latency(ctx context.Context, t *client.Topic, s *client.Subscription, o Options) (Spread, error) {
	c, err := s.Attach(ctx, client.ConsumerOptions{})
	if err != nil {
		return Spread{}, err
	}
	p, err := t.Producer(client.ProducerOptions{})
	if err != nil {
		return Spread{}, errors.Join(err, c.Close())
	}
	value, times := newValue(o.Size), make([]time.Duration, o.Samples)
	began := time.Now()
	due := func(i int) time.Time { return began.Add(time.Duration(i+1) * SendInterval) }
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		for i := 0; i < o.Samples && err == nil; i++ {
			sleepUntil(due(i))
			err = errors.Join(ctx.Err(), p.Send(ctx, client.Record{Value: value}))
		}
		return errors.Join(err, p.Close())
	})
	group.Go(func() error {
		for i := range times {
			m, err := c.Receive(ctx)
			times[i] = time.Since(due(i))
			if err != nil {
				return err
			}
			if !bytes.Equal(m.Value, value) {
				return fmt.Errorf("%w: the message at offset %d is not what was sent", client.ErrCorrupt, m.Offset)
			}
			if err := c.Ack(m.Receipt); err != nil {
				return err
			}
		}
		return nil
	})
	err = group.Wait()
	return spreadOf(times), errors.Join(err, c.Close())
}

func seeks(ctx context.Context, s *client.Subscription) (_ Spread, err error) {
	c, err := s.Attach(ctx, client.ConsumerOptions{MaxInFlight: SeekPrefetch})
	if err != nil {
		return Spread{}, err
	}
	defer func() { err = errors.Join(err, c.Close()) }()
	times := make([]time.Duration, Seeks)
	for i := range times {
		began := time.Now()
		result, err := s.Seek(ctx, client.Earliest())
		if err != nil {
			return Spread{}, err
		}
		m, err := c.Receive(ctx)
		times[i] = time.Since(began)
		if err != nil {
			return Spread{}, err
		}
		if len(result.Unconfirmed) == 0 && (m.Epoch != result.Epoch || m.Offset != result.Offset) {
			return Spread{}, fmt.Errorf("a seek to offset %d in epoch %d was followed by offset %d of epoch %d", result.Offset, result.Epoch, m.Offset, m.Epoch)
		}
	}
	return spreadOf(times), nil
}
