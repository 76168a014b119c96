package interop

import (
	"strconv"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/stretchr/testify/require"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
)

// Each side holds messages when the other seeks, and acks them afterwards. None
// of those acks may count, and between them the two must get everything again.
func TestNativeAndPulsarConsumersShareASubscriptionThroughASeek(t *testing.T) {
	const total = 200
	for name, seek := range map[string]func(*server, *client.Subscription, pulsar.Consumer){
		"native": func(s *server, sub *client.Subscription, _ pulsar.Consumer) {
			require.Equal(s, []string{"stock"}, must(sub.Seek(s.ctx, client.Earliest()))(s).Unconfirmed)
		},
		"pulsar": func(s *server, _ *client.Subscription, c pulsar.Consumer) {
			require.NoError(s, c.SeekByTime(time.UnixMilli(1)))
		},
		"admin": func(s *server, _ *client.Subscription, _ pulsar.Consumer) {
			admin, name := s.admin()
			require.NoError(s, admin.Subscriptions().ResetCursorToTimestamp(name, subscription, 1))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := start(t, broker.Options{})
			stock := s.stock()
			p := s.producer(stock, inBatches(10))
			s.publish(p, 0, total)
			sub := must(s.native().Subscribe(s.ctx, subscription, client.SubscriptionOptions{Mode: client.Shared}))(t)
			resets := make(chan client.Reset, 1)
			native := must(sub.Attach(s.ctx, client.ConsumerOptions{MaxInFlight: 15, OnReset: func(r client.Reset) error {
				resets <- r
				return nil
			}}))(t)
			oldNative := must(native.Receive(s.ctx))(t)

			// The native consumer has cut a batch. The stock one gets the rest of the
			// log, so nothing from before the seek is left in its queue.
			c := s.consumer(stock, pulsar.ConsumerOptions{Name: "stock", Type: pulsar.Shared, AckWithResponse: true})
			oldStock := s.expect(c, 15, total)

			connections := s.pulsarConnections()

			// Paused, so that no message goes out again before its old ack has come.
			require.NoError(t, sub.Pause(s.ctx))
			seek(s, sub, c)
			require.ErrorIs(t, native.Ack(oldNative.Receipt), client.ErrStaleEpoch)
			require.Error(t, c.Ack(oldStock[0]))
			require.EqualValues(t, total, must(sub.Stats(s.ctx))(t).Backlog)
			require.NoError(t, sub.Resume(s.ctx))

			again := make(chan string, total)
			go func() {
				for m, err := native.Receive(s.ctx); err == nil && m.Epoch == 2; m, err = native.Receive(s.ctx) {
					again <- string(m.Value)
				}
			}()
			seen := make(map[string]bool)
			for len(seen) < total {
				var value string
				select {
				case value = <-again:
				case m := <-c.Chan():
					value = string(m.Payload())
				case <-s.ctx.Done():
					t.Fatalf("only %d messages came again", len(seen))
				}
				require.False(t, seen[value], "%s came twice", value)
				seen[value] = true
			}
			require.Equal(t, client.Reset{Epoch: 2}, <-resets)

			// The producer shares the stock consumer's connection.
			s.publish(p, total, total+1)
			require.Equal(t, connections, s.pulsarConnections())
		})
	}
}

func TestASeekerGetsNothingFromItsOldPosition(t *testing.T) {
	s := start(t, broker.Options{})
	stock := s.stock()
	s.publish(s.producer(stock, inBatches(10)), 0, 3000)
	c := s.consumer(stock, pulsar.ConsumerOptions{StartMessageIDInclusive: true})
	first := s.expect(c, 0, 100)
	for _, target := range []int{25, 97, 40} {
		require.NoError(t, c.Seek(first[target].ID()))
		s.expect(c, target, target+50)
	}
}

func TestAReaderResumesAfterAMessageAndKnowsTheEnd(t *testing.T) {
	s := start(t, broker.Options{})
	stock := s.stock()
	s.publish(s.producer(stock, inBatches(4)), 0, 10)
	from := s.expect(s.consumer(stock, pulsar.ConsumerOptions{}), 0, 6)[5].ID()
	r := must(stock.CreateReader(pulsar.ReaderOptions{Topic: topic, StartMessageID: from}))(t)
	next := 6
	for ; r.HasNext(); next++ {
		require.Equal(t, strconv.Itoa(next), string(must(r.Next(s.ctx))(t).Payload()))
	}
	require.Equal(t, 10, next)
}
