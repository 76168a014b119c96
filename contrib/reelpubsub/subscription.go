package reelpubsub

import (
	"context"
	"errors"
	"fmt"
	"time"

	"gocloud.dev/pubsub/driver"

	"github.com/reel/reel/wire"
)

// maxReceiveWait is how long package pubsub lets a driver wait for messages.
const maxReceiveWait = time.Second

// consumer is an engine's or a client's Consumer.
type consumer interface {
	ReceiveBatch(context.Context, *wire.Buffer) ([]wire.Message, error)
	Ack(...wire.Receipt) error
	Nack(time.Duration, ...wire.Receipt) error
	Close() error
}

// subscription is a [driver.Subscription]. Its AckIDs are receipts.
type subscription struct {
	errorMapper
	backend  *backend
	consumer consumer
	as       func(target any) bool
}

func (s *subscription) ReceiveBatch(ctx context.Context, maxMessages int) ([]*driver.Message, error) {
	wait, cancel := context.WithTimeout(ctx, maxReceiveWait)
	defer cancel()
	// The buffer is never used again, so the application may keep the messages' bytes.
	ms, err := s.consumer.ReceiveBatch(wait, &wire.Buffer{Max: maxMessages})
	var evicted *wire.EvictionError
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return nil, ctx.Err()
	case errors.As(err, &evicted):
		// This is only a notice, but package pubsub ends a subscription at its first error.
		return nil, nil
	case err != nil:
		return nil, err
	}
	received := make([]*driver.Message, len(ms))
	for i, m := range ms {
		metadata := make(map[string]string, len(m.Headers))
		for _, h := range m.Headers {
			metadata[h.Key] = string(h.Value)
		}
		received[i] = &driver.Message{
			LoggableID: fmt.Sprintf("%d:%d", m.Partition, m.Offset),
			Body:       m.Value,
			Metadata:   metadata,
			AckID:      m.Receipt,
			AsFunc:     asFunc(m),
		}
	}
	return received, nil
}

func (s *subscription) SendAcks(_ context.Context, ids []driver.AckID) error {
	return ignoreStale(s.consumer.Ack(receipts(ids)...))
}

func (*subscription) CanNack() bool { return true }

func (s *subscription) SendNacks(_ context.Context, ids []driver.AckID) error {
	return ignoreStale(s.consumer.Nack(0, receipts(ids)...))
}

func receipts(ids []driver.AckID) []wire.Receipt {
	rs := make([]wire.Receipt, len(ids))
	for i, id := range ids {
		rs[i] = id.(wire.Receipt)
	}
	return rs
}

// ignoreStale drops the error for receipts from before a seek. The seek has decided
// what becomes of their messages, and the error would end the subscription.
func ignoreStale(err error) error {
	if errors.Is(err, wire.ErrStaleEpoch) {
		return nil
	}
	return err
}

// IsRetryable is true of the errors that pass once a topic has reloaded or found a leader.
func (*subscription) IsRetryable(err error) bool {
	return errors.Is(err, wire.ErrFailed) || errors.Is(err, wire.ErrUnavailable)
}

func (s *subscription) As(target any) bool { return s.as(target) || s.backend.as(target) }

func (s *subscription) Close() error { return errors.Join(s.consumer.Close(), s.backend.close()) }
