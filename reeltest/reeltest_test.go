package reeltest_test

import (
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/reel/reel/client"
	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/reeltest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestADelayTakesNoTimeInABubble(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, due := t.Context(), time.Now().Add(10*time.Minute)
		topic := Must(reeltest.Start(t).Client().Topic(ctx, "t", client.TopicOptions{}))(t)
		Must(topic.Append(ctx, client.Record{Meta: client.Metadata{NotBefore: due}}))(t)
		c := Must(Must(topic.Subscribe(ctx, "s", client.SubscriptionOptions{}))(t).Attach(ctx, client.ConsumerOptions{}))(t)
		Must(c.Receive(ctx))(t)
		Equal(t, "seconds late", time.Since(due).Round(time.Second), 0)
	})
}

func TestAddressAndMessagesOutlastACrash(t *testing.T) {
	s, ctx := reeltest.Start(t), t.Context()
	c := Must(client.Dial(ctx, s.Addr(), client.Options{}))(t)
	topic := Must(c.Topic(ctx, "t", client.TopicOptions{}))(t)
	Must(topic.Append(ctx, Numbered(0, 3)...))(t)
	before := s.Engine()
	s.Crash()
	Equal(t, "the old engine works", before.Err() == nil, false)
	Equal(t, "offset", Must(topic.Append(ctx, client.Record{}))(t), 3)
	Equal(t, "offsets", Must(s.Engine().LookupTopic(ctx, "t"))(t).Offsets(), client.Range{End: 4})
	OK(t, c.Close())
}
