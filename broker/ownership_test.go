package broker_test

import (
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/internal/vfs/memfs"
	"github.com/reel/reel/wire"
)

func TestTheEngineLeavesTheBrokersPartitionsAndPropertiesAlone(t *testing.T) {
	withBroker(t, 1, broker.Options{}, func(s *fixture) {
		Must(s.topic.Grow(s.ctx, 2))(s)
		for _, name := range []string{"t", "t-partition-2"} {
			Is(s, s.Engine.DeleteTopic(s.ctx, name), wire.ErrConflict, "only the broker")
		}
		for _, key := range []string{"catalog/topic/t", "catalog/epoch", "catalog/lease", "catalog/shared/x"} {
			Is(s, s.Engine.SetProperty(s.ctx, key, nil), wire.ErrInvalid, "reserved")
		}
		Must(s.Engine.Topic(s.ctx, "t-partition-3", wire.TopicOptions{}))(s)
		OK(s, s.Engine.DeleteTopic(s.ctx, "t-partition-3"))
		OK(s, s.Dial(client.Options{}).DeleteTopic(s.ctx, "t"))
		Equal(s, "topics left", len(s.Engine.Topics()), 0)
	})
}

func TestNoTopicIsConfirmedByAFailedEngine(t *testing.T) {
	withBroker(t, 0, broker.Options{}, func(s *fixture) {
		s.Disk.SetHook(func(op memfs.Op) error {
			if op.Mutates() {
				return syscall.EIO
			}
			return nil
		})
		Is(s, s.Engine.SetProperty(s.ctx, "k", []byte("v")), wire.ErrFailed)
		Is(s, ErrorOf(s.Dial(client.Options{}).Topic(s.ctx, "new", wire.TopicOptions{})), wire.ErrFailed)
	})
}

func TestADeadLetterNameGivesNoRightToAnothersTopic(t *testing.T) {
	tokens := writeTokens(t, "root root-0123456789ab admin:*\nshop shop-0123456789ab admin:shop\nus us-0123456789abcd produce:shop/us/*")
	synctest.Test(t, func(t *testing.T) {
		s, ctx := Start(t, broker.Options{TokenFile: tokens}), t.Context()
		root := s.Dial(client.Options{Token: "root-0123456789ab"})
		Must(root.Topic(ctx, "shop/eu/dead", wire.TopicOptions{}))(t)
		shop := Must(s.Dial(client.Options{Token: "shop-0123456789ab"}).Topic(ctx, "shop", wire.TopicOptions{}))(t)
		for _, name := range []string{"eu", "us"} {
			Is(t, ErrorOf(shop.Subscribe(ctx, name, wire.SubscriptionOptions{})), wire.ErrDenied, "shop/"+name+"/dead")
		}

		// A subscription stays usable once it has made its own dead-letter topic.
		Must(shop.Append(ctx, wire.Record{}))(t)
		c := Must(Must(shop.Subscribe(ctx, "own", wire.SubscriptionOptions{}))(t).Attach(ctx, wire.ConsumerOptions{}))(t)
		OK(t, c.Reject("bad", Take(t, c, 1)[0].Receipt))
		OK(t, c.Sync(ctx))
		OK(t, Must(shop.Subscribe(ctx, "own", wire.SubscriptionOptions{}))(t).Configure(ctx, wire.SubscriptionOptions{MaxAttempts: 3}))

		asRoot := Must(root.LookupTopic(ctx, "shop"))(t)
		Must(asRoot.Subscribe(ctx, "eu", wire.SubscriptionOptions{DeadLetter: "elsewhere"}))(t)
		eu := Must(shop.Subscribe(ctx, "eu", wire.SubscriptionOptions{}))(t)
		Is(t, eu.Configure(ctx, wire.SubscriptionOptions{}), wire.ErrDenied, "shop/eu/dead")
		Is(t, ErrorOf(asRoot.Subscribe(ctx, "s", wire.SubscriptionOptions{DeadLetter: "orders-partition-2"})), wire.ErrConflict, "partition")
	})
}
