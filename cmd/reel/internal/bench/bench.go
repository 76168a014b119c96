// Package bench measures a broker through its client, and checks that every
// message arrives intact.
package bench

import (
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/reel/reel/client"
	"github.com/reel/reel/cmd/reel/internal/checksum"
)

// MinSize is the room that a message needs for its number.
const MinSize = 8

// Options size the work.
type Options struct {
	Messages  int   `json:"messages"`
	Size      int64 `json:"size"`
	Producers int   `json:"producers"`
	Consumers int   `json:"consumers"`
	// Samples is how many messages are timed one by one.
	Samples int `json:"samples"`
}

// Result is what a run measured.
type Result struct {
	Options
	// Publish ends when every message is confirmed, and Consume when every ack is saved.
	Publish time.Duration `json:"publish_ns"`
	Consume time.Duration `json:"consume_ns"`
	// Latency is from when a message was due to be sent until it was received.
	Latency Spread `json:"latency"`
	// Seek is from the start of a seek to the first message after it.
	Seek Spread `json:"seek"`
}

// Run measures t, which must be empty and have one partition.
func Run(ctx context.Context, t *client.Topic, o Options) (Result, error) {
	r := Result{Options: o}
	s, err := t.Subscribe(ctx, "bench", client.SubscriptionOptions{Mode: client.Shared})
	if err != nil {
		return r, err
	}
	began := time.Now()
	sent, err := publish(ctx, t, o)
	r.Publish = time.Since(began)
	if err != nil {
		return r, err
	}
	began = time.Now()
	received, err := consume(ctx, s, o)
	r.Consume = time.Since(began)
	if err != nil {
		return r, err
	}
	if received != sent {
		return r, errors.New("what was received is not what was published")
	}
	r.Latency, err = latency(ctx, t, s, o)
	if err != nil {
		return r, err
	}
	r.Seek, err = seeks(ctx, s)
	return r, err
}

// newValue returns bytes that no layer below can compress.
func newValue(size int64) []byte {
	value := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(value) // it never fails
	return value
}

func publish(ctx context.Context, t *client.Topic, o Options) (checksum.Sum, error) {
	var total checksum.Total
	group, ctx := errgroup.WithContext(ctx)
	for first := range o.Producers {
		group.Go(func() error {
			p, err := t.Producer(client.ProducerOptions{})
			if err != nil {
				return err
			}
			var sent checksum.Sum
			value := newValue(o.Size)
			for i := first; i < o.Messages && err == nil; i += o.Producers {
				binary.LittleEndian.PutUint64(value, uint64(i))
				sent.Add(value)
				err = p.Send(ctx, client.Record{Value: value})
			}
			total.Add(sent)
			return errors.Join(err, p.Close())
		})
	}
	err := group.Wait()
	return total.Sum(), err
}

func consume(ctx context.Context, s *client.Subscription, o Options) (checksum.Sum, error) {
	var total checksum.Total
	group, ctx := errgroup.WithContext(ctx)
	receiving, finish := context.WithCancel(ctx)
	defer finish()
	for range o.Consumers {
		group.Go(func() error {
			c, err := s.Attach(ctx, client.ConsumerOptions{MaxInFlight: 50_000})
			if err != nil {
				return err
			}
			var buf client.Buffer
			var receipts []client.Receipt
			for err == nil {
				err = c.View(receiving, &buf, func(messages []client.Message) error {
					var received checksum.Sum
					receipts = receipts[:0]
					for i := range messages {
						received.Add(messages[i].Value)
						receipts = append(receipts, messages[i].Receipt)
					}
					if total.Add(received) >= uint64(o.Messages) {
						finish()
					}
					return c.Ack(receipts...)
				})
			}
			if errors.Is(err, context.Canceled) {
				err = c.Sync(ctx)
			}
			return errors.Join(err, c.Close())
		})
	}
	err := group.Wait()
	return total.Sum(), err
}
