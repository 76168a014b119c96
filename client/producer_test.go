package client_test

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

// fixture is a broker with a topic "t", and a client of it.
type fixture struct {
	*testing.T
	*Server
	ctx   context.Context
	peer  *Peer
	topic *client.Topic
}

// withFixture runs test on a fake clock.
func withFixture(t *testing.T, partitions int, test func(*fixture)) {
	synctest.Test(t, func(t *testing.T) {
		s := &fixture{T: t, Server: Start(t, broker.Options{}), ctx: t.Context()}
		s.peer = s.Dial(client.Options{})
		s.topic = Must(s.peer.TopicWith(s.ctx, "t", client.TopicOptions{}, client.Layout{Partitions: partitions}))(t)
		test(s)
	})
}

// producer returns one that has connected, by storing record 0.
func (s *fixture) producer(o client.ProducerOptions) *client.Producer {
	s.Helper()
	p := Must(s.topic.Producer(o))(s)
	Must(p.Append(s.ctx, Numbered(0, 1)[0]))(s)
	return p
}

func (s *fixture) send(p *client.Producer, first, end int) {
	s.Helper()
	for _, r := range Numbered(first, end) {
		OK(s, p.Send(s.ctx, r))
	}
}

func (s *fixture) read(t *client.Topic) (ms []client.Message) {
	s.Helper()
	for m, err := range t.Read(s.ctx, client.Earliest(), client.Latest()) {
		OK(s, err)
		ms = append(ms, m)
	}
	return ms
}

// holdsNumbered checks that the topic has records 0 to n-1, once each and in order.
func (s *fixture) holdsNumbered(n int) {
	s.Helper()
	ms := s.read(s.topic)
	Equal(s, "records", len(ms), n)
	for i, m := range ms {
		Equal(s, "record", string(m.Value), strconv.Itoa(i))
	}
}

func TestIdleProducerSendsAtOnceAndABusyOneBatches(t *testing.T) {
	withFixture(t, 1, func(s *fixture) {
		began, p := time.Now(), s.producer(client.ProducerOptions{})
		Equal(s, "the first record waited", time.Since(began), 0)
		var batches atomic.Int32
		link := s.peer.Link()
		link.Up.Watch(func(f Frame) {
			if f.Kind == wire.FramePublish {
				batches.Add(1)
			}
		})
		link.Down.Hold()
		s.send(p, 1, 10_000)
		link.Release()
		synctest.Wait()
		Equal(s, "with no flush", p.Stats(), client.ProducerStats{Sent: 10_000, Stored: 10_000})
		Equal(s, "few batches", batches.Load() <= 4, true)
		s.holdsNumbered(10_000)
	})
}

func TestNothingIsStoredTwiceAcrossAReconnect(t *testing.T) {
	for name, fault := range map[string]func(*fixture){
		"cut":    func(s *fixture) { s.peer.Link().Cut() },
		"killed": func(s *fixture) { s.Kill(); s.Start() },
		"replaced by a broker without compression": func(s *fixture) {
			s.Kill()
			s.Options.Disable = []client.Feature{wire.FeatureS2}
			s.Start()
		},
	} {
		t.Run(name, func(t *testing.T) {
			withFixture(t, 1, func(s *fixture) {
				p := s.producer(client.ProducerOptions{BatchBytes: 500, Compression: client.S2})
				s.peer.Link().Down.Hold() // so that batches are stored, and not confirmed
				var outcomes []client.Appended
				for _, r := range Numbered(1, 2000) {
					r.Key = make([]byte, 20) // which compresses
					OK(s, p.SendFunc(s.ctx, r, func(a client.Appended, err error) {
						outcomes = append(outcomes, a)
						if err != nil {
							s.Error(err)
						}
					}))
				}
				synctest.Wait()
				fault(s)
				OK(s, p.Close())
				s.holdsNumbered(2000)
				Equal(s, "outcomes", len(outcomes), 1999)
				for i, a := range outcomes {
					Equal(s, "outcome", a, client.Appended{First: client.Offset(i + 1)})
				}
				Is(s, p.Send(s.ctx, client.Record{}), client.ErrClosed)
			})
		})
	}
}

func TestFirstRefusalEndsTheProducerAndIsCountedExactly(t *testing.T) {
	withFixture(t, 1, func(s *fixture) {
		p := s.producer(client.ProducerOptions{BatchBytes: 100})
		OK(s, s.topic.Configure(s.ctx, client.TopicOptions{MaxBytes: 1 << 20}))
		Must(s.topic.Subscribe(s.ctx, "s", client.SubscriptionOptions{}))(s)
		Is(s, p.Send(s.ctx, client.Record{Value: make([]byte, wire.MaxRecordBytes+1)}), client.ErrTooLarge)

		s.peer.Link().Up.Hold()
		s.send(p, 1, 50)
		OK(s, errors.Join(
			p.Send(s.ctx, client.Record{Value: []byte("50"), Key: make([]byte, 900<<10)}),
			p.Send(s.ctx, client.Record{Value: make([]byte, 900<<10)})))
		s.send(p, 52, 100) // which would fit
		s.peer.Link().Release()
		Is(s, p.Flush(s.ctx), client.ErrFull)
		Equal(s, "stats", p.Stats(), client.ProducerStats{Sent: 100, Stored: 51, Refused: 49})
		s.holdsNumbered(51)
		Is(s, p.Send(s.ctx, client.Record{}), client.ErrFull)
	})
}

func TestRefusedAppendDoesNotFailThoseBehindIt(t *testing.T) {
	withFixture(t, 1, func(s *fixture) {
		OK(s, s.topic.Configure(s.ctx, client.TopicOptions{Format: client.Decaton}))
		good, bad := client.Record{Meta: client.Metadata{App: "a"}}, client.Record{Value: []byte{0xff}}
		Must(s.topic.Append(s.ctx, good))(s)
		s.peer.Link().Up.Hold()
		errs := make([]error, 4)
		var appends sync.WaitGroup
		for i, r := range []client.Record{good, bad, good, good} {
			appends.Go(func() { _, errs[i] = s.topic.Append(s.ctx, r) })
			synctest.Wait()
		}
		s.peer.Link().Release()
		appends.Wait()
		Is(s, errs[1], client.ErrInvalid)
		OK(s, errors.Join(errs[0], errs[2], errs[3]))
		Equal(s, "stored", len(s.read(s.topic)), 4)
	})
}

func TestBrokerLostForGoodLeavesWhatWasSentUnknown(t *testing.T) {
	withFixture(t, 1, func(s *fixture) {
		p := s.producer(client.ProducerOptions{})
		s.peer.Link().Down.Hold()
		s.send(p, 1, 10) // two go at once, and the rest wait for their answer
		synctest.Wait()
		s.Kill()
		synctest.Wait()
		began := time.Now()
		err := p.Flush(s.ctx)
		Is(s, err, client.ErrUnknownOutcome)
		Is(s, err, client.ErrUnavailable, "connection refused")
		Equal(s, "tried for", time.Since(began).Truncate(time.Second), 30*time.Second)
		Equal(s, "stats", p.Stats(), client.ProducerStats{Sent: 10, Stored: 1, Unknown: 2, Refused: 7})
	})
}

func TestSendWaitsWhileTooMuchIsUnconfirmed(t *testing.T) {
	withFixture(t, 1, func(s *fixture) {
		p := s.producer(client.ProducerOptions{MaxPendingBytes: 10_000})
		s.peer.Link().Down.Hold()
		ctx, cancel := context.WithTimeout(s.ctx, time.Second)
		defer cancel()
		taken := 0
		for ; p.Send(ctx, client.Record{Value: make([]byte, 1000)}) == nil; taken++ {
			Equal(s, "within the limit", taken < 10, true)
		}
		Equal(s, "taken", taken, 10)
		s.peer.Link().Release()
		OK(s, errors.Join(p.Send(s.ctx, client.Record{}), p.Flush(s.ctx)))
		Equal(s, "stored", p.Stats().Stored, 12)
	})
}

func TestCallThatIsNotSafeToRepeatReportsAnUnknownOutcome(t *testing.T) {
	withFixture(t, 1, func(s *fixture) {
		sub := Must(s.topic.Subscribe(s.ctx, "s", client.SubscriptionOptions{}))(s)
		cutSoon := func() {
			link := s.peer.Link()
			link.Down.Hold()
			time.AfterFunc(time.Second, link.Cut)
		}
		cutSoon()
		Is(s, ErrorOf(sub.Seek(s.ctx, client.Latest())), client.ErrUnknownOutcome)
		Equal(s, "epoch", Must(sub.Stats(s.ctx))(s).Epoch, 2)
		cutSoon()
		OK(s, sub.Pause(s.ctx))

		s.peer.Link().Down.Hold()
		ctx, cancel := context.WithTimeout(s.ctx, time.Second)
		defer cancel()
		_, err := s.topic.Append(ctx, client.Record{})
		Is(s, err, client.ErrUnknownOutcome)
		Is(s, err, context.DeadlineExceeded)
	})
}

func TestClosingTheClientFailsWhatIsUnconfirmed(t *testing.T) {
	withFixture(t, 1, func(s *fixture) {
		p := s.producer(client.ProducerOptions{})
		s.peer.Link().Down.Hold()
		s.send(p, 1, 2)
		OK(s, s.peer.Close())
		Is(s, p.Flush(s.ctx), client.ErrClosed)
		Is(s, ErrorOf(s.topic.Append(s.ctx, client.Record{})), client.ErrClosed)
		Is(s, ErrorOf(s.peer.Topics(s.ctx)), client.ErrClosed)
	})
}

func TestKeysPickPartitionsAndTheRestTakeTurns(t *testing.T) {
	withFixture(t, 4, func(s *fixture) {
		p := Must(s.topic.Producer(client.ProducerOptions{}))(s)
		counts := make([]int, 4)
		for range 40 {
			counts[Must(p.Append(s.ctx, client.Record{}))(s).Partition]++
		}
		Equal(s, "with no key", counts, []int{10, 10, 10, 10})
		var rs []client.Record
		for i := range 20 {
			rs = append(rs, client.Record{Key: fmt.Append(nil, i)})
			Equal(s, "partition", Must(p.Append(s.ctx, rs[i]))(s).Partition, int(xxhash.Sum64(rs[i].Key)%4))
		}
		Is(s, ErrorOf(s.topic.Append(s.ctx, rs...)), client.ErrInvalid, "partitions")
		Equal(s, "forced", Must(s.topic.Partition(2).AppendWith(s.ctx, client.AppendOptions{}, rs...))(s).Partition, 2)
		Equal(s, "read from all", len(s.read(s.topic)), 80)

		numbered := client.AppendOptions{Producer: "p", Sequence: 1}
		Must(s.topic.AppendWith(s.ctx, numbered, client.Record{}))(s)
		Equal(s, "a retry finds its partition", Must(s.topic.AppendWith(s.ctx, numbered, client.Record{}))(s).Duplicate, true)
		for _, missing := range []int{-1, 4} {
			Is(s, ErrorOf(s.topic.Partition(missing).Append(s.ctx, client.Record{})), client.ErrNotFound)
			Is(s, ErrorOf(s.topic.Partition(missing).Stats(s.ctx)), client.ErrNotFound)
		}
	})
}

func TestGrowthReachesRunningProducersConsumersAndFollowers(t *testing.T) {
	withFixture(t, 1, func(s *fixture) {
		p := s.producer(client.ProducerOptions{})
		elsewhere := func() *client.Topic { return Must(s.Dial(client.Options{}).LookupTopic(s.ctx, "t"))(s) }
		sub := Must(elsewhere().Subscribe(s.ctx, "s", client.SubscriptionOptions{Start: client.Latest()}))(s)
		c := Must(sub.Attach(s.ctx, client.ConsumerOptions{}))(s)
		followed, follower := make([]int, 3), elsewhere()
		var following sync.WaitGroup
		following.Go(func() {
			ctx, cancel := context.WithTimeout(s.ctx, time.Minute)
			defer cancel()
			for m, err := range follower.Follow(ctx, client.Latest()) {
				if err == nil {
					followed[m.Partition]++
				}
			}
		})
		synctest.Wait()

		Equal(s, "partitions", len(Must(elsewhere().Grow(s.ctx, 2))(s).Partitions), 3)
		synctest.Wait()
		for range 6 {
			Must(p.Append(s.ctx, client.Record{}))(s)
		}
		received := make([]int, 3)
		for _, m := range TakeAll(s, c) {
			received[m.Partition]++
		}
		following.Wait()
		Equal(s, "received", received, []int{2, 2, 2})
		Equal(s, "followed", followed, []int{2, 2, 2})
	})
}

func TestRecordsLaneComesBeforeTheContextsAndThenTheProducers(t *testing.T) {
	withFixture(t, 1, func(s *fixture) {
		p := s.producer(client.ProducerOptions{Lane: "producer"})
		ctx := client.WithLane(s.ctx, "context")
		OK(s, errors.Join(p.Send(ctx, client.Record{}), p.Send(ctx, client.Record{Meta: client.Metadata{Lane: "record"}}), p.Close()))
		var lanes []string
		for _, m := range s.read(s.topic) {
			lanes = append(lanes, m.Meta.Lane)
		}
		Equal(s, "lanes", lanes, []string{"producer", "context", "record"})
	})
}

func TestDefaultLaneLeavesADecatonEnvelopeOne(t *testing.T) {
	withFixture(t, 1, func(s *fixture) {
		Must(s.Dial(client.Options{}).Topic(s.ctx, "tasks", client.TopicOptions{Format: client.Decaton}))(s)
		topic := Must(s.peer.LookupTopic(s.ctx, "tasks"))(s)
		envelope := Must(hex.DecodeString("0a110880d095ffbc3112036170701a03692d31120568656c6c6f"))(s)
		Must(Must(topic.Producer(client.ProducerOptions{Lane: "canary"}))(s).Append(s.ctx, client.Record{Value: envelope}))(s)
		m := s.read(topic)[0]
		Equal(s, "stored", []string{string(m.Value), m.Meta.App, m.Meta.Lane}, []string{"hello", "app", "canary"})
	})
}
