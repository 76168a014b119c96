package broker_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

const lease = 3 * time.Second // the default

// fixture is a broker whose topic "t" has numbered messages and a subscription "s".
type fixture struct {
	*testing.T
	*Server
	ctx context.Context
	// operator is a connection of its own, which no test disturbs.
	operator *client.Subscription
	topic    *client.Topic
}

// withBroker runs test on a fake clock.
func withBroker(t *testing.T, n int, o broker.Options, test func(*fixture)) {
	synctest.Test(t, func(t *testing.T) {
		s := &fixture{T: t, Server: Start(t, o), ctx: t.Context()}
		s.topic = Must(s.Dial(client.Options{}).Topic(s.ctx, "t", client.TopicOptions{}))(t)
		s.operator = Must(s.topic.Subscribe(s.ctx, "s", client.SubscriptionOptions{Mode: client.Shared}))(t)
		Must(s.topic.Append(s.ctx, Numbered(0, n)...))(t)
		test(s)
	})
}

// remoteConsumer is a consumer on a client of its own.
type remoteConsumer struct {
	*client.Consumer
	peer   *Peer
	sub    *client.Subscription
	resets []client.Reset
}

func (s *fixture) subscriptionOf(p *Peer) *client.Subscription {
	return Must(Must(p.LookupTopic(s.ctx, "t"))(s).LookupSubscription(s.ctx, "s"))(s)
}

// attach attaches a consumer named "c", and lets its queue fill.
func (s *fixture) attach(o client.Options, prefetch int) *remoteConsumer {
	m := &remoteConsumer{peer: s.Dial(o)}
	m.sub = s.subscriptionOf(m.peer)
	m.Consumer = Must(m.sub.AttachWith(s.ctx, client.ConsumerOptions{Name: "c", OnReset: func(r client.Reset) error {
		m.resets = append(m.resets, r)
		return nil
	}}, prefetch))(s)
	synctest.Wait()
	return m
}

// seek returns the consumers that did not confirm, and how long that took.
func (s *fixture) seek(to client.Offset, wait time.Duration) ([]string, time.Duration) {
	s.Helper()
	began := time.Now()
	result := Must(s.operator.SeekWith(s.ctx, client.SeekOptions{To: client.AtOffset(to), Wait: wait}))(s)
	return result.Unconfirmed, time.Since(began)
}

// seekLater is seek on another goroutine. It returns once the seek can go no further by itself.
func (s *fixture) seekLater(to client.Offset) <-chan client.SeekResult {
	results := make(chan client.SeekResult, 1)
	go func() {
		result, err := s.operator.Seek(s.ctx, client.AtOffset(to))
		if err != nil {
			s.Error(err)
		}
		results <- result
	}()
	synctest.Wait()
	return results
}

func (s *fixture) stats() client.SubscriptionStats {
	s.Helper()
	synctest.Wait()
	return Must(s.operator.Stats(s.ctx))(s)
}

// Rule one: whatever a consumer sends carries an epoch.

func TestAcksOnTheirWayDuringASeekChangeNothing(t *testing.T) {
	withBroker(t, 100, broker.Options{}, func(s *fixture) {
		c := s.attach(client.Options{}, 0)
		ms := Take(s, c, 100)
		c.peer.Link().Up.Hold()
		OK(s, errors.Join(c.Ack(ms[50].Receipt), c.Nack(time.Hour, ms[60].Receipt), c.Reject("", ms[70].Receipt), c.AckThrough(ms[99].Receipt)))
		result := s.seekLater(10) // after which the consumer holds the same offsets again
		c.peer.Link().Release()
		<-result
		Equal(s, "stats", s.stats(), client.SubscriptionStats{Epoch: 2, Backlog: 90, InFlight: 90})
	})
}

func TestConfirmationOfOneSeekDoesNotCountForTheNext(t *testing.T) {
	withBroker(t, 100, broker.Options{}, func(s *fixture) {
		c := s.attach(client.Options{}, 0)
		link := c.peer.Link()
		link.Up.Hold()
		first := s.seekLater(10)
		link.Down.Hold()
		second := s.seekLater(20)
		link.Up.Release()
		Equal(s, "unconfirmed by the first", (<-first).Unconfirmed, nil)
		Equal(s, "unconfirmed by the second", (<-second).Unconfirmed, []string{"c"})
	})
}

// Rule two: a window is full at each start, and grants pay only for their own epoch.

func TestGrantsFromBeforeASeekDoNotWidenTheWindow(t *testing.T) {
	for name, sent := range map[string]bool{"on their way": true, "not yet sent": false} {
		t.Run(name, func(t *testing.T) {
			withBroker(t, 100, broker.Options{}, func(s *fixture) {
				c := s.attach(client.Options{}, 10)
				c.peer.Link().Up.Hold()
				Take(s, c, 4)
				if sent {
					time.Sleep(10 * time.Millisecond)
				}
				result := s.seekLater(50)
				c.peer.Link().Release()
				<-result
				time.Sleep(10 * time.Millisecond)
				Equal(s, "prefetched", s.stats().InFlight, 10)
			})
		})
	}
}

func TestEachAttachmentStartsWithAFullWindow(t *testing.T) {
	withBroker(t, 100, broker.Options{}, func(s *fixture) {
		c := s.attach(client.Options{}, 10)
		Take(s, c, 4)
		c.peer.Link().Cut()
		time.Sleep(time.Second)
		Equal(s, "prefetched", s.stats().InFlight, 10)
	})
}

// Rule three: confirming waits neither for the application nor for the seek.

func TestSeekIsConfirmedWhileTheApplicationIsBusy(t *testing.T) {
	withBroker(t, 100, broker.Options{}, func(s *fixture) {
		c := s.attach(client.Options{}, 0)
		began := time.Now()
		var result client.SeekResult
		OK(s, c.View(s.ctx, &client.Buffer{Max: 3}, func(ms []client.Message) (err error) {
			result, err = c.sub.Seek(s.ctx, client.AtOffset(40)) // on the consumer's own connection
			Equal(s, "borrowed bytes", string(ms[2].Value), "2")
			return err
		}))
		Equal(s, "unconfirmed", result.Unconfirmed, nil)
		Equal(s, "waited", time.Since(began), 0)
		Equal(s, "next", Take(s, c, 1)[0].Offset, 40)
	})
}

// Rule four: prefetched messages are handed out only under a lease.

func TestCutOffConsumerStopsWhenItsLeaseEnds(t *testing.T) {
	withBroker(t, 100, broker.Options{}, func(s *fixture) {
		c := s.attach(client.Options{}, 0)
		link := c.peer.Link()
		link.Down.Hold()
		link.CutBroker()
		synctest.Wait()

		unconfirmed, _ := s.seek(10, 0)
		Equal(s, "unconfirmed under the lease", unconfirmed, []string{"c"})
		Equal(s, "handed out under the lease", Take(s, c, 1)[0].Epoch, 1)
		unconfirmed, waited := s.seek(20, time.Minute)
		Equal(s, "unconfirmed after it", unconfirmed, nil)
		Equal(s, "waited", waited, lease-time.Second)
		Equal(s, "handed out after it", TakeAll(s, c), nil)
	})
}

func TestLeaseCountsFromWhenItsHeartbeatWasSent(t *testing.T) {
	withBroker(t, 100, broker.Options{}, func(s *fixture) {
		c := s.attach(client.Options{}, 0)
		link := c.peer.Link()
		link.Down.Hold()
		time.Sleep(1500 * time.Millisecond) // one heartbeat is answered, but the answer is slow
		link.Up.Hold()
		time.Sleep(lease)
		link.Down.Release()
		Equal(s, "handed out on a late answer", TakeAll(s, c), nil)
		link.Up.Release()
		Equal(s, "handed out once renewed", Take(s, c, 1)[0].Offset, 0)
	})
}

func TestLosingTheConnectionEmptiesTheQueue(t *testing.T) {
	withBroker(t, 100, broker.Options{}, func(s *fixture) {
		c := s.attach(client.Options{}, 0)
		link := c.peer.Link()
		link.Up.Hold() // the broker does not notice
		link.CutClient()
		synctest.Wait()
		// Having come back, it is waited for no longer, so it must have nothing old left.
		unconfirmed, waited := s.seek(10, 0)
		Equal(s, "unconfirmed", unconfirmed, nil)
		Equal(s, "waited", waited, 0)
		Equal(s, "consumers", len(Must(s.operator.Describe(s.ctx))(s)[0].Consumers), 1)

		Equal(s, "prefetched again", s.stats().InFlight, 90)
		c.peer.SetOffline(true)
		c.peer.Link().Cut()
		synctest.Wait()
		Equal(s, "handed out while away", TakeAll(s, c), nil)
	})
}

func TestAfterACrashOneLeasePassesBeforeASeekIsAnswered(t *testing.T) {
	withBroker(t, 100, broker.Options{}, func(s *fixture) {
		c := s.attach(client.Options{}, 0)
		for _, link := range s.KillSilently() {
			if link != c.peer.Link() {
				link.Cut()
			}
		}
		s.Start()
		synctest.Wait()
		unconfirmed, waited := s.seek(10, 0)
		Equal(s, "unconfirmed", unconfirmed, nil)
		Equal(s, "handed out", TakeAll(s, c), nil)
		Equal(s, "waited", waited, lease)
	})
}

func TestSeekDoesNotWaitAfterAStopThatLeftNoLease(t *testing.T) {
	t.Run("drained", func(t *testing.T) {
		withBroker(t, 100, broker.Options{}, func(s *fixture) {
			s.attach(client.Options{}, 0).peer.SetOffline(true)
			s.Stop()
			s.Start()
			_, waited := s.seek(10, 0)
			Equal(s, "waited", waited, 0)
		})
	})
	t.Run("only consumers in the process", func(t *testing.T) {
		withBroker(t, 100, broker.Options{}, func(s *fixture) {
			c := Must(client.Dial(s.ctx, "in-process", client.Options{Dial: s.Broker.Dial}))(s)
			defer c.Close() //nolint:errcheck // its broker is dead by then
			sub := Must(Must(c.LookupTopic(s.ctx, "t"))(s).LookupSubscription(s.ctx, "s"))(s)
			Take(s, Must(sub.Attach(s.ctx, client.ConsumerOptions{}))(s), 1)
			s.Kill()
			s.Start()
			synctest.Wait()
			_, waited := s.seek(10, 0)
			Equal(s, "waited", waited, 0)
		})
	})
}

// Rule five: a consumer that was away is told first.

func TestConsumerThatWasAwayIsToldFirst(t *testing.T) {
	withBroker(t, 100, broker.Options{}, func(s *fixture) {
		c := s.attach(client.Options{}, 0)
		old := Take(s, c, 1)[0]
		c.peer.SetOffline(true)
		c.peer.Link().Cut()
		s.seek(5, 0)
		s.seek(40, 0)
		c.peer.SetOffline(false)
		Equal(s, "first message", Take(s, c, 1)[0].Offset, 40)
		Equal(s, "resets", c.resets, []client.Reset{{Epoch: 3, Offset: 40, Lowest: 5}})
		Is(s, c.Ack(old.Receipt), client.ErrStaleEpoch)
	})
}

func TestPendingResetSurvivesALostConnection(t *testing.T) {
	withBroker(t, 100, broker.Options{}, func(s *fixture) {
		c := s.attach(client.Options{}, 0)
		s.seek(40, 0)
		c.peer.Link().Cut()
		synctest.Wait()
		Take(s, c, 1)
		Equal(s, "resets", c.resets, []client.Reset{{Epoch: 2, Offset: 40, Lowest: 40}})
	})
}

func TestResetThatIsLostBehindTheReplyToAnAttachIsOwedAgain(t *testing.T) {
	withBroker(t, 100, broker.Options{}, func(s *fixture) {
		c := s.attach(client.Options{}, 0)
		c.peer.SetOffline(true)
		c.peer.Link().Cut()
		s.seek(40, 0)
		c.peer.OnLink(func(link *Link) {
			c.peer.OnLink(nil)
			link.Down.Watch(func(f Frame) {
				if f.Kind == wire.FrameReset {
					time.Sleep(time.Millisecond) // the reply arrives
					link.Cut()
				}
			})
		})
		c.peer.SetOffline(false)
		Take(s, c, 1)
		Equal(s, "dials", c.peer.Dials(), 3)
		Equal(s, "resets", c.resets, []client.Reset{{Epoch: 2, Offset: 40, Lowest: 40}})
	})
}

func TestSubscriptionMadeAnewResetsItsConsumers(t *testing.T) {
	withBroker(t, 100, broker.Options{}, func(s *fixture) {
		c := s.attach(client.Options{}, 0)
		old := Take(s, c, 1)[0]
		c.peer.SetOffline(true)
		c.peer.Link().Cut()
		OK(s, s.topic.DeleteSubscription(s.ctx, "s"))
		Must(s.topic.Subscribe(s.ctx, "s", client.SubscriptionOptions{Start: client.AtOffset(70)}))(s)
		c.peer.SetOffline(false)
		Equal(s, "first message", Take(s, c, 1)[0].Offset, 70)
		Equal(s, "resets", c.resets, []client.Reset{{Epoch: 1, Offset: 70}})
		Equal(s, "an old receipt is stale, though of the same epoch", c.Stale(old.Receipt), true)
	})
}

func TestSeekDoesNotDisturbAProducerOnTheSameConnection(t *testing.T) {
	withBroker(t, 100, broker.Options{}, func(s *fixture) {
		s.attach(client.Options{}, 0).peer.Link().Down.Hold() // so that the seek takes its time
		result, began := s.seekLater(10), time.Now()
		Equal(s, "appended at", Must(s.topic.Append(s.ctx, client.Record{}))(s), 100)
		Equal(s, "waited", time.Since(began), 0)
		Equal(s, "unconfirmed", (<-result).Unconfirmed, []string{"c"})
	})
}

func TestSeekDoesNotDisturbAProducerBesideItsConsumer(t *testing.T) {
	withBroker(t, 100, broker.Options{}, func(s *fixture) {
		c := s.attach(client.Options{}, 0)
		producer := Must(Must(c.peer.LookupTopic(s.ctx, "t"))(s).Producer(client.ProducerOptions{}))(s)
		Must(producer.Append(s.ctx, client.Record{}))(s)
		link := c.peer.Link()
		link.Down.Watch(func(f Frame) {
			if f.Kind == wire.FrameEnd {
				s.Errorf("exchange %d was ended: %s", f.ID, f.Body)
			}
		})
		defer link.Down.Watch(nil)
		for i := range client.Offset(20) {
			OK(s, producer.Send(s.ctx, client.Record{}))
			unconfirmed, _ := s.seek(i, 0)
			Equal(s, "unconfirmed", unconfirmed, nil)
		}
		OK(s, producer.Flush(s.ctx))
		Equal(s, "stored", Must(s.topic.Resolve(s.ctx, client.Latest()))(s), 121)
		Equal(s, "dials", c.peer.Dials(), 1)
	})
}
