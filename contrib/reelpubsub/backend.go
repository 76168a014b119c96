package reelpubsub

import (
	"context"
	"errors"
	"sync"

	"github.com/reel/reel/client"
	"github.com/reel/reel/engine"
	"github.com/reel/reel/wire"
)

// backend is an open topic of either an engine or a client. Each driver topic and
// driver subscription owns one.
type backend struct {
	append func(context.Context, wire.AppendOptions, ...wire.Record) (wire.Appended, error)
	// subscribe returns a subscription that takes over the closing of the backend.
	subscribe func(ctx context.Context, name string) (*subscription, error)
	as        func(target any) bool
	// close is safe to repeat, since a second Shutdown can reach the driver.
	close func() error
}

func openEmbedded(ctx context.Context, dir, name string) (*backend, error) {
	e, err := engines.acquire(dir)
	if err != nil {
		return nil, err
	}
	t, err := e.Topic(ctx, name, wire.TopicOptions{})
	if err != nil {
		return nil, errors.Join(err, engines.release(e))
	}
	b := &backend{
		append: t.AppendWith,
		as:     func(target any) bool { return assign(target, t) || assign(target, e.Engine) },
		close:  sync.OnceValue(func() error { return engines.release(e) }),
	}
	b.subscribe = func(ctx context.Context, name string) (*subscription, error) {
		return subscribe[*engine.Subscription](ctx, b, t, name)
	}
	return b, nil
}

func openRemote(ctx context.Context, addr string, o client.Options, name string) (*backend, error) {
	c, err := client.Dial(ctx, addr, o)
	if err != nil {
		return nil, err
	}
	t, err := c.Topic(ctx, name, wire.TopicOptions{})
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	b := &backend{
		append: t.AppendWith,
		as:     func(target any) bool { return assign(target, t) || assign(target, c) },
		close:  c.Close,
	}
	b.subscribe = func(ctx context.Context, name string) (*subscription, error) {
		return subscribe[*client.Subscription](ctx, b, t, name)
	}
	return b, nil
}

// subscriber is an engine's or a client's Topic, whose Subscription type is S.
type subscriber[S any] interface {
	LookupSubscription(context.Context, string) (S, error)
	Subscribe(context.Context, string, wire.SubscriptionOptions) (S, error)
}

// attacher is an engine's or a client's Subscription, whose Consumer type is C.
type attacher[C consumer] interface {
	Attach(context.Context, wire.ConsumerOptions) (C, error)
}

func subscribe[S attacher[C], C consumer](ctx context.Context, b *backend, t subscriber[S], name string) (*subscription, error) {
	// Subscribe alone would refuse a subscription that exists in another mode.
	sub, err := t.LookupSubscription(ctx, name)
	if errors.Is(err, wire.ErrNotFound) {
		sub, err = t.Subscribe(ctx, name, wire.SubscriptionOptions{Mode: wire.Shared})
	}
	if err != nil {
		return nil, err
	}
	c, err := sub.Attach(ctx, wire.ConsumerOptions{})
	if err != nil {
		return nil, err
	}
	return &subscription{backend: b, consumer: c, as: asFunc(sub)}, nil
}

// assign stores v in target if that points to a T, and reports whether it did.
func assign[T any](target any, v T) bool {
	p, ok := target.(*T)
	if !ok || p == nil {
		return false
	}
	*p = v
	return true
}

// asFunc returns an As function, in package pubsub's sense, that offers v.
func asFunc[T any](v T) func(target any) bool {
	return func(target any) bool { return assign(target, v) }
}
