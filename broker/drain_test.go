package broker_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

func TestDrainLetsConsumersSettleWhatTheyHold(t *testing.T) {
	withBroker(t, 10, broker.Options{}, func(s *fixture) {
		c := s.attach(client.Options{}, 0)
		held, began := Take(s, c, 3), time.Now()
		acked := make(chan error, 1)
		time.AfterFunc(time.Second, func() { acked <- c.Ack(Receipts(held)...) })
		s.Stop()
		Equal(s, "the drain took", time.Since(began), time.Second)
		s.Start()
		rest := Take(s, c, 7)
		Equal(s, "the rest", Offsets(rest), Count(3, 10))
		Equal(s, "attempt", rest[0].Attempt, 1)
		OK(s, <-acked)
		OK(s, c.Sync(s.ctx))
	})
}

func TestDrainFinishesRequestsAndEndsWaitingReads(t *testing.T) {
	withBroker(t, 10, broker.Options{}, func(s *fixture) {
		r := s.handshake("a", wire.FeatureResetNotify)
		r.request(1, `{"op":"read","topic":"t","range":{"first":10,"end":11}}`)
		r.open(2, attachRequest)
		r.expect(wire.FrameDeliver)
		recordSeek := s.seekLater(10)
		r.expect(wire.FrameReset)

		stopped := make(chan error)
		go func() { stopped <- s.Broker.Shutdown(s.ctx) }()
		Is(s, r.fault(1), wire.ErrUnavailable, "shutting down")
		r.request(3, publishRequest)
		Is(s, r.fault(3), wire.ErrUnavailable, "shutting down")
		r.send(wire.FrameCancel, 2, nil)
		r.expect(wire.FrameEnd)
		Is(s, r.connectionFault(), wire.ErrUnavailable, "shutting down")
		Equal(s, "the seek", (<-recordSeek).Epoch, 2)
		OK(s, <-stopped)
		Is(s, ErrorOf(s.Broker.Dial(s.ctx, "")), wire.ErrClosed)
	})
}

func TestShutdownCutsWhoeverIsLeftAndRemembersTheirLease(t *testing.T) {
	withBroker(t, 10, broker.Options{}, func(s *fixture) {
		c := s.attach(client.Options{}, 0)
		c.peer.Link().Hold()
		ctx, cancel := context.WithTimeout(s.ctx, time.Second)
		defer cancel()
		began := time.Now()
		OK(s, s.Broker.Shutdown(ctx))
		Equal(s, "the shutdown took", time.Since(began), time.Second)
		c.peer.SetOffline(true)
		s.Stop()
		s.Start()
		synctest.Wait()
		_, waited := s.seek(5, 0)
		Equal(s, "the seek waited", waited, lease)
	})
}

func TestBadOptionsAreRefused(t *testing.T) {
	withBroker(t, 0, broker.Options{}, func(s *fixture) {
		for _, o := range []broker.Options{{Lease: -1}, {MaxBufferedBytes: 1 << 20}, {Disable: []wire.Feature{"lane"}}} {
			Is(s, ErrorOf(broker.New(s.Engine, o)), wire.ErrInvalid)
		}
	})
}

func TestAnAckCountsForAsLongAsTheDrainLasts(t *testing.T) {
	withBroker(t, 2, broker.Options{}, func(s *fixture) {
		c := s.attach(client.Options{}, 0)
		held, acked := Take(s, c, 1), make(chan error, 1)
		time.AfterFunc(25*time.Second, func() { acked <- c.Ack(Receipts(held)...) })
		ctx, cancel := context.WithTimeout(s.ctx, 30*time.Second)
		defer cancel()
		OK(s, s.Broker.Shutdown(ctx))
		s.Stop()
		s.Start()
		OK(s, <-acked)
		Equal(s, "next", Offsets(Take(s, c, 1)), Count(1, 2))
	})
}
