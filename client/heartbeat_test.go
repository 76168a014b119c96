package client_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	. "github.com/reel/reel/internal/testing/brokertest"
)

func TestLeaseEndsWhenEitherClockSaysSo(t *testing.T) {
	for name, c := range map[string]struct{ wallMoves, passes time.Duration }{
		"the machine was suspended":   {wallMoves: time.Minute},
		"the wall clock was put back": {wallMoves: -time.Hour, passes: 3 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, peer := t.Context(), Start(t, broker.Options{}).Dial(client.Options{})
				moveWallClock := peer.SkewWallClock()
				topic := Must(peer.Topic(ctx, "t", client.TopicOptions{}))(t)
				sub := Must(topic.Subscribe(ctx, "s", client.SubscriptionOptions{}))(t)
				Must(topic.Append(ctx, Numbered(0, 3)...))(t)
				consumer := Must(sub.Attach(ctx, client.ConsumerOptions{}))(t)
				Take(t, consumer, 1)
				synctest.Wait()

				peer.Link().Hold()
				moveWallClock(c.wallMoves)
				time.Sleep(c.passes)
				brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
				defer cancel()
				Is(t, ErrorOf(consumer.Receive(brief)), context.DeadlineExceeded)

				peer.Link().Release()
				Equal(t, "under a new lease", Offsets(Take(t, consumer, 2)), Count(1, 3))
			})
		})
	}
}
