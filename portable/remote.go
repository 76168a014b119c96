package portable

import (
	"context"

	"github.com/reel/reel/client"
	"github.com/reel/reel/engine"
	"github.com/reel/reel/wire"
)

// Remote returns c as a Backend.
func Remote(c *client.Client) Backend { return remote{c} }

type remote struct{ *client.Client }

func (b remote) Topic(ctx context.Context, name string, o wire.TopicOptions) (Topic, error) {
	opened, err := b.Client.Topic(ctx, name, o)
	if err != nil {
		return nil, err
	}
	return remoteTopic{opened}, nil
}

func (b remote) LookupTopic(ctx context.Context, name string) (Topic, error) {
	opened, err := b.Client.LookupTopic(ctx, name)
	if err != nil {
		return nil, err
	}
	return remoteTopic{opened}, nil
}

type remoteTopic struct{ *client.Topic }

func (t remoteTopic) Producer(o engine.ProducerOptions) (Producer, error) {
	opened, err := t.Topic.Producer(client.ProducerOptions(o))
	if err != nil {
		return nil, err
	}
	return remoteProducer{opened}, nil
}

func (t remoteTopic) Subscribe(ctx context.Context, name string, o wire.SubscriptionOptions) (Subscription, error) {
	opened, err := t.Topic.Subscribe(ctx, name, o)
	if err != nil {
		return nil, err
	}
	return remoteSubscription{opened}, nil
}

func (t remoteTopic) LookupSubscription(ctx context.Context, name string) (Subscription, error) {
	opened, err := t.Topic.LookupSubscription(ctx, name)
	if err != nil {
		return nil, err
	}
	return remoteSubscription{opened}, nil
}

type remoteSubscription struct{ *client.Subscription }

func (s remoteSubscription) Attach(ctx context.Context, o wire.ConsumerOptions) (Consumer, error) {
	opened, err := s.Subscription.Attach(ctx, o)
	if err != nil {
		return nil, err
	}
	return remoteConsumer{opened}, nil
}

type remoteProducer struct{ *client.Producer }

func (p remoteProducer) Stats() engine.ProducerStats { return engine.ProducerStats(p.Producer.Stats()) }

type remoteConsumer struct{ *client.Consumer }

func (c remoteConsumer) Work(ctx context.Context, o engine.WorkOptions, handle func(context.Context, wire.Message) error) error {
	return c.Consumer.Work(ctx, client.WorkOptions(o), handle)
}
