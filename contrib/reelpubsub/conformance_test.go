package reelpubsub

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"testing"

	"gocloud.dev/pubsub"
	"gocloud.dev/pubsub/driver"
	"gocloud.dev/pubsub/drivertest"

	"github.com/reel/reel/client"
	"github.com/reel/reel/engine"
	"github.com/reel/reel/reeltest"
	"github.com/reel/reel/wire"
)

// inBothPlaces runs test with the URL of a directory, and with that of a broker.
func inBothPlaces(t *testing.T, test func(t *testing.T, place string)) {
	t.Run("directory", func(t *testing.T) { test(t, "reel://"+t.TempDir()) })
	t.Run("broker", func(t *testing.T) { test(t, "reel://"+reeltest.Start(t).Addr()) })
}

func TestConformance(t *testing.T) {
	inBothPlaces(t, func(t *testing.T, place string) {
		// This keeps one engine open for the whole suite, which would otherwise open one per test.
		openTopic(t, place+"?topic=idle")
		h := &harness{place: place, names: make(map[driver.Topic]string)}
		drivertest.RunConformanceTests(t, func(context.Context, *testing.T) (drivertest.Harness, error) { return h, nil }, []drivertest.AsTest{asTest{}})
	})
}

// harness opens drivers by URL, each under a new name.
type harness struct {
	opener URLOpener
	place  string
	count  int
	names  map[driver.Topic]string
}

func (h *harness) newName() string {
	h.count++
	return fmt.Sprint("n", h.count)
}

func (h *harness) CreateTopic(ctx context.Context, _ string) (driver.Topic, func(), error) {
	name := h.newName()
	u, err := url.Parse(h.place + "?topic=" + name)
	if err != nil {
		return nil, nil, err
	}
	t, err := h.opener.openTopic(ctx, u)
	if err != nil {
		return nil, nil, err
	}
	h.names[t] = name
	// The suite closes some of its drivers, and leaves others to the cleanup.
	return t, func() { _ = t.Close() }, nil
}

func (h *harness) CreateSubscription(ctx context.Context, t driver.Topic, _ string) (driver.Subscription, func(), error) {
	return h.subscribe(ctx, h.names[t])
}

func (h *harness) subscribe(ctx context.Context, topic string) (driver.Subscription, func(), error) {
	u, err := url.Parse(h.place + "?topic=" + topic + "&subscription=" + h.newName())
	if err != nil {
		return nil, nil, err
	}
	s, err := h.opener.openSubscription(ctx, u)
	return s, func() { _ = s.Close() }, err
}

// Opening creates what is missing, so a topic or a subscription is nonexistent only once
// it has been deleted.
func (h *harness) MakeNonexistentTopic(ctx context.Context) (driver.Topic, error) {
	t, _, err := h.CreateTopic(ctx, "")
	if err != nil {
		return nil, err
	}
	return t, deleteTopic(ctx, t.As, h.names[t])
}

func (h *harness) MakeNonexistentSubscription(ctx context.Context) (driver.Subscription, func(), error) {
	topic := h.newName()
	s, cleanup, err := h.subscribe(ctx, topic)
	if err != nil {
		return nil, nil, err
	}
	return s, cleanup, deleteTopic(ctx, s.As, topic)
}

func deleteTopic(ctx context.Context, as func(any) bool, name string) error {
	var e *engine.Engine
	var c *client.Client
	switch {
	case as(&e):
		return e.DeleteTopic(ctx, name)
	case as(&c):
		return c.DeleteTopic(ctx, name)
	}
	return errors.New("neither an engine nor a client is on offer")
}

func (*harness) Close()                              {}
func (*harness) MaxBatchSizes() (int, int)           { return 0, 0 }
func (*harness) SupportsMultipleSubscriptions() bool { return true }

type asTest struct{}

func (asTest) Name() string { return "Reel's types" }

func expect(ok bool, what string) error {
	if !ok {
		return errors.New("want " + what)
	}
	return nil
}

func (asTest) TopicCheck(t *pubsub.Topic) error {
	return expect(t.As(new(*engine.Topic)) != t.As(new(*client.Topic)), "one kind of topic")
}

func (asTest) SubscriptionCheck(s *pubsub.Subscription) error {
	return expect(s.As(new(*engine.Subscription)) != s.As(new(*client.Subscription)), "one kind of subscription")
}

func (asTest) TopicErrorCheck(_ *pubsub.Topic, err error) error {
	return expect(errors.Is(err, wire.ErrNotFound), "ErrNotFound")
}

func (asTest) SubscriptionErrorCheck(_ *pubsub.Subscription, err error) error {
	return expect(errors.Is(err, wire.ErrNotFound), "ErrNotFound")
}

func (asTest) BeforeSend(as func(any) bool) error {
	var r *wire.Record
	if !as(&r) {
		return errors.New("want a record")
	}
	r.Key = []byte("key")
	return nil
}

func (asTest) AfterSend(as func(any) bool) error {
	a := wire.Appended{First: wire.UnknownOffset}
	return expect(as(&a) && a.First == 0, "the first offset")
}

func (asTest) MessageCheck(m *pubsub.Message) error {
	var received wire.Message
	return expect(m.As(&received) && string(received.Key) == "key", "the key that BeforeSend set")
}
