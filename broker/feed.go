package broker

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/reel/reel/engine"
	"github.com/reel/reel/wire"
)

// feed is a consumer's stream on one partition. Deliveries and resets share the
// connection's outbox, which keeps them in order.
type feed struct {
	conn     *conn
	exchange *exchange
	key      sessionKey
	feed     *engine.Feed
	release  func()
	stalled  *wire.DamageError // as the client was last told; conn.mu guards it

	// mu is held while the engine's feed starts or ends, so its sink cannot take it.
	mu   sync.Mutex
	gone bool
}

func (c *conn) attach(ctx context.Context, x *exchange, req *wire.Request) error {
	a := &req.Attach
	if a.Window < 1 || a.Window > wire.Unlimited {
		return fmt.Errorf("%w window %d: want 1 to %d", wire.ErrInvalid, a.Window, wire.Unlimited)
	}
	sub, err := c.subscription(ctx, req)
	if err != nil {
		return err
	}
	if !c.inProcess { // such a client cannot outlive the broker
		if err := c.broker.catalog.Leasing(ctx); err != nil {
			return err
		}
	}
	// The first deliveries are not to pile up behind those of other consumers.
	if err := c.awaitRoom(ctx, congestedBytes); err != nil {
		return err
	}
	key := keyOf(req)
	return c.broker.sessions.open(ctx, key, req.Session.Turn, func(release func()) (stream, error) {
		f := &feed{conn: c, exchange: x, key: key, release: release}
		if err := f.start(ctx, sub, req); err != nil {
			return nil, err
		}
		return f, nil
	})
}

func (f *feed) start(ctx context.Context, sub *engine.Subscription, req *wire.Request) (err error) {
	a, features := &req.Attach, f.conn.using()
	o := engine.FeedOptions{
		Name: a.Name, Lane: req.Lane, Priority: a.Priority, Form: a.Form,
		MaxInFlight: a.MaxInFlight, MaxInFlightBytes: a.MaxInFlightBytes, Window: a.Window,
		LastEpoch: a.Last.Epoch, Standing: a.Last.Standing,
		Prefetches: true, Avoid: features.Avoid(),
	}
	if a.Last.Incarnation != 0 && a.Last.Incarnation != sub.Incarnation() {
		o.LastEpoch, o.Standing = math.MaxUint64, 0 // no epoch is this, so a reset is owed
	}
	sink := engine.Sink{Deliver: f.deliver, Reset: f.reset, Evicted: f.evicted, Stalled: f.stall, Detached: f.detached}
	reply := &wire.Reply{Attached: wire.Attached{Notify: features.Has(wire.FeatureResetNotify)}}
	if !reply.Attached.Notify {
		sink.Reset, o.LastEpoch = nil, 0
	}

	f.mu.Lock()
	defer f.mu.Unlock()
	if f.feed, err = sub.Feed(ctx, o, sink); err != nil {
		return err
	}
	reply.Attached.Place = wire.Place{Incarnation: sub.Incarnation(), Epoch: f.feed.Epoch(), Standing: f.feed.Standing()}
	if sink.Reset == nil {
		for _, seek := range sub.History() {
			if seek.Epoch == reply.Attached.Epoch {
				reply.Offset = seek.To
			}
		}
	}
	if err := f.conn.open(ctx, f.exchange, f, reply); err != nil {
		return errors.Join(err, f.feed.Close())
	}
	// The connection may have been given a lease after the lead was lost, when it had
	// no feed here to be refused for. From now on pong sees this one.
	if err := f.checkLease(); err != nil {
		f.gone = true
		f.tell(errors.Join(err, f.feed.Close())) // it was sent nothing, so no seek need wait for it
		f.release()
		return nil
	}
	f.feed.Start()
	return nil
}

func (f *feed) deliver(d *wire.Delivery) (more bool) {
	if !f.conn.deliver(f.exchange.id, d) {
		f.giveBack(d)
	}
	return !f.conn.pause(f)
}

// giveBack undoes a delivery that was not sent. It costs no attempt and no permit.
func (f *feed) giveBack(d *wire.Delivery) {
	for _, s := range d.Spans {
		_ = f.feed.Release(d.Epoch, d.Pass, s.Range) // it fails only if a seek or the feed's end has taken them back
		f.feed.Grant(d.Epoch, int(s.Len()))
	}
}

func (f *feed) reset(r wire.Reset) {
	f.conn.out.Put(32, func(dst []byte) []byte { return wire.AppendReset(dst, f.exchange.id, r) })
}

func (f *feed) evicted(lost wire.Range) { f.conn.notify(f.exchange.id, &wire.Notice{Evicted: &lost}) }

func (f *feed) stall(err error) {
	fault := wire.NewFault(err)
	f.conn.mu.Lock()
	defer f.conn.mu.Unlock()
	f.stalled = fault.Damage
	f.conn.notify(f.exchange.id, &wire.Notice{Stalled: fault})
}

// skipped tells the client that it is no longer stalled, if r covers the damage.
// No delivery would tell it, if none follows.
func (f *feed) skipped(r wire.Range) {
	f.conn.mu.Lock()
	defer f.conn.mu.Unlock()
	if d := f.stalled; d != nil && r.First < d.Offsets.End && d.Offsets.End <= r.End {
		f.stalled = nil
		f.conn.notify(f.exchange.id, &wire.Notice{Resumed: true})
	}
}

// settle applies what the consumer says. A stale epoch is no fault of its own:
// the reset is on its way.
func (f *feed) settle(body []byte) {
	s := &f.conn.settle
	err := wire.ParseSettle(body, s)
	if err == nil {
		err = f.apply(s)
	}
	if errors.Is(err, wire.ErrInvalid) || errors.Is(err, wire.ErrUnsupported) {
		f.lose(err)
	}
}

func (f *feed) apply(s *wire.Settle) error {
	switch s.Verb {
	case wire.VerbAck:
		for i := 0; i < len(s.Ranges) && !f.conn.rangeAcks.Load(); i++ {
			if s.Ranges[i].Len() > 1 {
				return f.conn.using().Require(wire.FeatureRangeAcks)
			}
		}
		return f.feed.Ack(s.Epoch, s.Ranges...)
	case wire.VerbAckThrough:
		return f.feed.AckThrough(s.Epoch, s.Pass, s.Ranges[0].End-1)
	case wire.VerbNack:
		return f.feed.Nack(s.Epoch, s.Pass, s.Delay, s.Ranges...)
	case wire.VerbRelease:
		return f.feed.Release(s.Epoch, s.Pass, s.Ranges...)
	case wire.VerbReject:
		return f.feed.Reject(s.Epoch, s.Pass, s.Reason, s.Ranges...)
	case wire.VerbExtend:
		return f.feed.Extend(s.Epoch, s.Pass, s.Delay, s.Ranges...)
	case wire.VerbHandedOver:
		return f.feed.HandedOver(s.Epoch, s.Pass, s.Ranges...)
	case wire.VerbGrant:
		f.feed.Grant(s.Epoch, s.Permits)
	case wire.VerbConfirm:
		f.feed.Confirm(s.Epoch)
	}
	return nil
}

// tell ends the exchange, and returns when the client's lease will have ended,
// in case it never hears.
func (f *feed) tell(cause error) (leaseEnd time.Time) {
	c := f.conn
	c.finish(f.exchange, func() { c.sendEnd(f.exchange.id, cause) })
	if leaseEnd = c.leaseEnd(); cause != nil && !c.inProcess {
		c.broker.leasedUntil(leaseEnd)
	}
	return leaseEnd
}

func (f *feed) detached(cause error) {
	f.tell(cause)
	f.release()
}

func (f *feed) close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.gone {
		f.gone = true
		f.tell(f.feed.Close())
		f.release()
	}
}

func (f *feed) lose(cause error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.gone {
		f.gone = true
		lease := max(time.Until(f.tell(cause)), 0)
		f.feed.Lose(lease)
		time.AfterFunc(lease, f.release)
	}
}

// replace ends the lease early too: a client empties its queue before it attaches again.
func (f *feed) replace() {
	f.lose(errReplaced)
	_ = f.feed.Close() // it has nothing left to give back
	f.release()
}
