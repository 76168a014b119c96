package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/apache/pulsar-client-go/pulsar"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/engine"
)

const pulsarMessages = 300_000

// servePulsar returns a stock Pulsar client of a relaxed engine's gateway.
func servePulsar(ctx context.Context, t *trial) (*reelStore, pulsar.Client, error) {
	s, err := openReel(ctx, t, relaxed, engine.TopicOptions{})
	if err != nil {
		return nil, nil, err
	}
	l, err := listen()
	if err != nil {
		return nil, nil, err
	}
	if _, err := startBroker(t, s.engine, broker.Options{}, l, (*broker.Broker).ServePulsar); err != nil {
		return nil, nil, err
	}
	c, err := pulsar.NewClient(pulsar.ClientOptions{URL: fmt.Sprint("pulsar://", l.Addr()), Logger: pulsarlog.DefaultNopLogger()})
	if err != nil {
		return nil, nil, err
	}
	t.own(closerFunc(func() error {
		c.Close()
		return nil
	}))
	return s, c, nil
}

// sendPulsar publishes n messages, and waits until all are confirmed.
func sendPulsar(ctx context.Context, p *payload, c pulsar.Client, n int) error {
	producer, err := c.CreateProducer(pulsar.ProducerOptions{Topic: topicName, MaxPendingMessages: 10_000})
	if err != nil {
		return err
	}
	defer producer.Close()
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	confirmed := func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
		if err != nil {
			fail(err)
		}
	}
	for i := range n {
		producer.SendAsync(ctx, &pulsar.ProducerMessage{Payload: p.value(i)}, confirmed)
	}
	fail(producer.FlushWithCtx(ctx))
	return failure(ctx)
}

func publishPulsar(ctx context.Context, t *trial) error {
	s, c, err := servePulsar(ctx, t)
	if err != nil {
		return err
	}
	n := t.messages(pulsarMessages)
	if err := t.rate(n, func() error { return sendPulsar(ctx, &t.payload, c, n) }); err != nil {
		return err
	}
	return t.checkInOrder(n, s.scan(ctx))
}

// consumePulsar drains what a Pulsar producer stored, and waits for the broker to
// have the acks.
func consumePulsar(ctx context.Context, t *trial) error {
	s, c, err := servePulsar(ctx, t)
	if err != nil {
		return err
	}
	n := t.messages(pulsarMessages)
	if err := sendPulsar(ctx, &t.payload, c, n); err != nil {
		return err
	}
	sub, err := s.topic.Subscribe(ctx, subscriptionName, engine.SubscriptionOptions{})
	if err != nil {
		return err
	}
	return t.rate(n, func() error {
		consumer, err := c.Subscribe(pulsar.ConsumerOptions{Topic: topicName, SubscriptionName: sub.Name(), ReceiverQueueSize: prefetch})
		if err != nil {
			return err
		}
		for i := 0; i < n && err == nil; i++ {
			var m pulsar.Message
			m, err = consumer.Receive(ctx)
			if err == nil {
				err = errors.Join(t.check(i, m.Payload()), consumer.Ack(m))
			}
		}
		consumer.Close() // which sends the last acks
		if err != nil {
			return err
		}
		return poll(ctx, func() error { return checkBacklog(sub, 0) })
	})
}
