package engine

import (
	"errors"
	"time"

	"github.com/reel/reel/internal/store"
	"github.com/reel/reel/wire"
)

// A Feed has no receive calls to do its work, so a goroutine takes messages on its
// behalf and passes them to the Sink. That goroutine exists only while there is
// something to pass on. Each feed has its own, so a slow read holds up no other.
//
// The sink must never be given a delivery after the reset that makes it stale. Both
// are passed on under Feed.sinkMu, and a delivery checks its epoch under that lock.

// retryInterval is the wait before a failed read or dead letter is tried again.
const retryInterval = time.Second

// wake starts deliverLoop, or has it go round once more. Subscription.mu is held.
func (f *Feed) wake() {
	f.woken = true
	if f.started && !f.delivering {
		f.delivering = true
		f.sub.topic.tasks.start(f.deliverLoop)
	}
}

func (f *Feed) end(err error) {
	f.ended = err
	f.retry.stop()
	f.wake()
}

// deliverLoop passes messages and notices to the sink until there are none left.
func (f *Feed) deliverLoop() {
	s := f.sub
	s.mu.Lock()
	defer s.mu.Unlock()
	for f.woken {
		f.woken = false
		var taken takenBatch
		var err error
		if f.ended == nil {
			s.dispatcher.Appended(s.topic.committedEnd())
			taken, err = s.take(s.topic.lifetime, f.state, wire.Unlimited, f.delivery.Spans[:0], func() bool { return f.ended == nil })
		}
		again := errors.Is(err, errAgain)
		f.woken = f.woken || again || taken.window != nil
		s.unlock()

		if taken.window != nil {
			err = f.deliver(&taken)
			if err != nil {
				s.putBack(f.state, &taken, err)
			}
		} else {
			f.notify()
			if err == nil {
				f.clearStall()
			}
		}
		stalled := err != nil && !again
		if stalled {
			f.stall(err)
		}
		s.mu.Lock()
		// After a failure, wait for f.retry instead of spinning. But go on at once if a
		// seek, a skip or a good read has cleared the error meanwhile.
		if stalled && f.ended == nil && s.lastError != nil {
			f.woken = false
		}
	}
	f.delivering = false
}

// deliver passes taken messages to the sink, unless a seek has made them stale.
func (f *Feed) deliver(taken *takenBatch) error {
	defer taken.window.release()
	if err := f.sub.saveFirst(taken); err != nil {
		return err
	}
	f.delivery = Delivery{Epoch: taken.Epoch, Pass: taken.Pass, Spans: taken.Spans, Suspect: taken.Suspect}
	if err := taken.window.decode(f.pack); err != nil {
		return err
	}
	f.sinkMu.Lock()
	defer f.sinkMu.Unlock()
	// A seek that comes after this check needs f.sinkMu to notify the sink, so its
	// notice follows the delivery.
	epoch := f.notifyLocked()
	if f.sinkClosed || epoch != taken.Epoch {
		return nil
	}
	f.lastStall = ""
	more := true
	err := store.Guard(func() error {
		more = f.sink.Deliver(&f.delivery)
		return nil
	})
	if !more {
		f.throttle()
	}
	if cap(f.repacked) > plainWindowBytes {
		f.repacked = nil
	}
	return err
}

// pack sets the delivery's batches. It uses the stored bytes if it can, and otherwise
// encodes the selected messages again.
func (f *Feed) pack(u *wire.Unpacker) (err error) {
	d := &f.delivery
	if f.options.WholeBatches {
		d.Batches = u.Covering(d.Spans)
		return nil
	}
	var verbatim bool
	d.Batches, verbatim = u.Verbatim(d.Spans, f.options.Avoid)
	if !verbatim {
		f.repacked, err = u.Repack(f.repacked[:0], d.Spans, f.options.Avoid)
		d.Batches = f.repacked
	}
	return err
}

// throttle stops deliveries after Deliver has returned false, unless Resume was called
// while Deliver ran.
func (f *Feed) throttle() {
	s := f.sub
	if err := s.lock(); err == nil {
		defer s.unlock()
		if !f.resumed && f.ended == nil {
			s.dispatcher.Throttle(f.state, true)
		}
	}
}

// stall tells the sink of a failed read, unless it failed in the same way last time,
// and arranges another attempt.
func (f *Feed) stall(err error) {
	f.sinkMu.Lock()
	defer f.sinkMu.Unlock()
	f.notifyLocked()
	if f.sinkClosed {
		return
	}
	if err.Error() != f.lastStall && f.sink.Stalled != nil {
		f.sink.Stalled(err)
	}
	f.lastStall = err.Error()
	f.retry.set(retryInterval)
}

// clearStall tells the sink that the feed is not stalled, and reports whether it was.
func (f *Feed) clearStall() (was bool) {
	f.sinkMu.Lock()
	defer f.sinkMu.Unlock()
	was = f.lastStall != "" && !f.sinkClosed
	f.lastStall = ""
	if was && f.sink.Resumed != nil {
		f.sink.Resumed()
	}
	return was
}

// notify gives the sink the notices that it is owed.
func (f *Feed) notify() {
	f.sinkMu.Lock()
	defer f.sinkMu.Unlock()
	f.notifyLocked()
}

// notifyLocked is notify for a caller that holds f.sinkMu. It returns the epoch that
// the sink now knows of, or zero if the sink is not to be called.
func (f *Feed) notifyLocked() Epoch {
	s, d := f.sub, f.sub.dispatcher
	s.mu.Lock()
	if f.sinkClosed || !f.started {
		s.mu.Unlock()
		return 0
	}
	epoch, ended := d.Epoch(), f.ended
	reset, owed := d.TakeReset(f.state)
	var lost Range
	if ended == nil && f.sink.Evicted != nil {
		lost, _ = d.TakeEviction(f.state)
	}
	active, reclaim := d.Active(f.state), d.TakeReclaim(f.state)
	f.resumed = false
	s.unlock()

	if ended != nil {
		f.sinkClosed = true
		if f.sink.Detached != nil {
			f.sink.Detached(ended)
		}
		return 0
	}
	if owed && f.sink.Reset != nil {
		f.lastStall = ""
		f.sink.Reset(reset)
	}
	if lost.Len() > 0 {
		f.sink.Evicted(lost)
	}
	if reclaim > 0 {
		f.sink.Reclaim(reclaim)
	}
	if f.sink.Active != nil && s.options().Mode == Failover && (!f.roleSent || active != f.active) {
		f.roleSent, f.active = true, active
		f.sink.Active(active)
	}
	return epoch
}
