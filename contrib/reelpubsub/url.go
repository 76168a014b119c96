// Package reelpubsub is Reel's driver for [gocloud.dev/pubsub]. Importing it registers
// the URL scheme "reel":
//
//	reel:///var/lib/app?topic=orders                    a directory, opened in this process
//	reel:data?topic=orders                              the same, with a relative path
//	reel://host:7650?topic=orders                       a broker
//	reel://host:7650?topic=orders&subscription=billing  a subscription, in any of those places
//
// Opening creates what is missing. A new subscription is Shared and starts at the
// earliest message, and one that exists keeps its options. Everything that is open on one
// directory shares one engine, which closes with the last Shutdown.
//
// A message's Body is the record's Value, and its Metadata are the record's Headers.
//
// # As
//
// The As methods and callbacks take a pointer to one of these types:
//
//	Topic               *engine.Topic, *engine.Engine, *client.Topic, *client.Client
//	Subscription        *engine.Subscription, *client.Subscription, and those of its topic
//	Message             wire.Message
//	Message.BeforeSend  *wire.Record, through which to set a key, a lane or a delay
//	Message.AfterSend   wire.Appended
//
// Errors wrap Reel's own, for [errors.Is] and [errors.As].
package reelpubsub

import (
	"context"
	"fmt"
	"net/url"
	"path/filepath"
	"slices"
	"strings"

	"gocloud.dev/pubsub"
	"gocloud.dev/pubsub/batcher"

	"github.com/reel/reel/client"
	"github.com/reel/reel/wire"
)

// Scheme is the URL scheme under which a zero [URLOpener] is registered with
// [pubsub.DefaultURLMux].
const Scheme = "reel"

func init() {
	pubsub.DefaultURLMux().RegisterTopic(Scheme, new(URLOpener))
	pubsub.DefaultURLMux().RegisterSubscription(Scheme, new(URLOpener))
}

// URLOpener opens the URLs that the package describes. To use one with options,
// register it with a [pubsub.URLMux].
type URLOpener struct {
	// Client has the options for connections to a broker, such as a token and TLS.
	Client client.Options
}

// OpenTopicURL opens or creates the topic that u names.
func (o *URLOpener) OpenTopicURL(ctx context.Context, u *url.URL) (*pubsub.Topic, error) {
	t, err := o.openTopic(ctx, u)
	if err != nil {
		return nil, fmt.Errorf("opening topic %s: %w", u.Redacted(), err)
	}
	// Package pubsub gives one error to all the senders in a batch. With one message
	// to a batch each learns its own outcome, and concurrent appends still share a sync.
	return pubsub.NewTopic(t, &batcher.Options{MaxBatchSize: 1, MaxHandlers: 1024}), nil
}

// OpenSubscriptionURL opens or creates the subscription that u names, and its topic,
// and attaches a consumer.
func (o *URLOpener) OpenSubscriptionURL(ctx context.Context, u *url.URL) (*pubsub.Subscription, error) {
	s, err := o.openSubscription(ctx, u)
	if err != nil {
		return nil, fmt.Errorf("opening subscription %s: %w", u.Redacted(), err)
	}
	return pubsub.NewSubscription(s, nil, nil), nil
}

func (o *URLOpener) openTopic(ctx context.Context, u *url.URL) (*topic, error) {
	query, err := parseQuery(u, "topic")
	if err != nil {
		return nil, err
	}
	b, err := o.openBackend(ctx, u, query.Get("topic"))
	if err != nil {
		return nil, err
	}
	return &topic{backend: b}, nil
}

func (o *URLOpener) openSubscription(ctx context.Context, u *url.URL) (*subscription, error) {
	query, err := parseQuery(u, "topic", "subscription")
	if err != nil {
		return nil, err
	}
	b, err := o.openBackend(ctx, u, query.Get("topic"))
	if err != nil {
		return nil, err
	}
	s, err := b.subscribe(ctx, query.Get("subscription"))
	if err != nil {
		_ = b.close() // the first error is the one that explains the failure
		return nil, err
	}
	return s, nil
}

// parseQuery returns u's parameters, which must be exactly the wanted ones, once each.
func parseQuery(u *url.URL, wanted ...string) (url.Values, error) {
	query, err := url.ParseQuery(u.RawQuery)
	if err != nil {
		return nil, fmt.Errorf("%w query: %w", wire.ErrInvalid, err)
	}
	for key := range query {
		if !slices.Contains(wanted, key) {
			return nil, fmt.Errorf("%w parameter %q: want only %s", wire.ErrInvalid, key, strings.Join(wanted, " and "))
		}
	}
	for _, key := range wanted {
		if len(query[key]) != 1 || query.Get(key) == "" {
			return nil, fmt.Errorf("%w URL: it needs %s=NAME, once", wire.ErrInvalid, key)
		}
	}
	return query, nil
}

// openBackend opens a topic in the directory or on the broker that u names.
func (o *URLOpener) openBackend(ctx context.Context, u *url.URL, name string) (*backend, error) {
	switch {
	case u.User != nil:
		return nil, fmt.Errorf("%w URL: a token belongs in URLOpener.Client", wire.ErrInvalid)
	case u.Fragment != "":
		return nil, fmt.Errorf("%w URL: write a # in a name as %%23", wire.ErrInvalid)
	case u.Host != "" && (u.Path == "" || u.Path == "/"):
		return openRemote(ctx, u.Host, o.Client, name)
	case u.Host == "" && u.Path != "":
		return openEmbedded(ctx, filepath.FromSlash(u.Path), name)
	case u.Opaque != "":
		dir, err := url.PathUnescape(u.Opaque)
		if err != nil {
			return nil, fmt.Errorf("%w path: %w", wire.ErrInvalid, err)
		}
		return openEmbedded(ctx, filepath.FromSlash(dir), name)
	}
	return nil, fmt.Errorf("%w URL: want reel://HOST:PORT, reel:///ABSOLUTE/DIR or reel:RELATIVE/DIR before the query", wire.ErrInvalid)
}
