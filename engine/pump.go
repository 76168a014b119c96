package engine

import (
	"errors"
	"time"

	"github.com/reel/reel/internal/store"
	"github.com/reel/reel/wire"
)

// A feed's pump is a goroutine that pulls messages on its behalf, and exists
// only while there are some. A slow read thus holds up no other consumer.

// retryInterval is the wait before a failed read or dead letter is tried again.
const retryInterval = time.Second

func (f *Feed) wake() {
	if f.woken = true; f.started && !f.pumping {
		f.pumping = true
		f.sub.topic.tasks.start(f.pump)
	}
}

func (f *Feed) end(err error) {
	f.ended = err
	f.retry.stop()
	f.wake()
}

func (f *Feed) pump() {
	s := f.sub
	s.mu.Lock()
	defer s.mu.Unlock()
	for f.woken {
		f.woken = false
		var h haul
		var err error
		if f.ended == nil {
			s.dispatcher.Appended(s.topic.committedEnd())
			h, err = s.take(s.topic.life, f.state, wire.Unlimited, f.delivery.Spans[:0], func() bool { return f.ended == nil })
		}
		again := errors.Is(err, errAgain)
		f.woken = f.woken || again || h.window != nil
		s.unlock()

		if h.window != nil {
			if err = f.deliver(&h); err != nil {
				s.putBack(f.state, &h, err)
			}
		} else {
			f.tell()
		}
		stalled := err != nil && !again
		if stalled {
			f.stall(err)
		}
		s.mu.Lock()
		if stalled && f.ended == nil && s.trouble != nil { // a seek, a skip or a good read clears that
			f.woken = false
		}
	}
	f.pumping = false
}

// deliver passes a haul to the sink, unless a seek has overtaken it.
func (f *Feed) deliver(h *haul) error {
	defer h.window.release()
	if err := f.sub.saveFirst(h); err != nil {
		return err
	}
	f.delivery = Delivery{Epoch: h.Epoch, Pass: h.Pass, Spans: h.Spans, Suspect: h.Suspect}
	if err := h.window.decode(f.pack); err != nil {
		return err
	}
	f.out.Lock()
	defer f.out.Unlock()
	// A seek that comes after this check needs f.out to tell the sink, so its
	// notice follows the delivery.
	if epoch := f.tellLocked(); f.silent || epoch != h.Epoch {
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

// pack sets the delivery's batches: the stored bytes if it can.
func (f *Feed) pack(u *wire.Unpacker) (err error) {
	d := &f.delivery
	var verbatim bool
	if f.options.WholeBatches {
		d.Batches = u.Covering(d.Spans)
	} else if d.Batches, verbatim = u.Verbatim(d.Spans, f.options.Avoid); !verbatim {
		f.repacked, err = u.Repack(f.repacked[:0], d.Spans, f.options.Avoid)
		d.Batches = f.repacked
	}
	return err
}

// throttle stops deliveries, unless Resume was called since the last notices.
func (f *Feed) throttle() {
	if s := f.sub; s.lock() == nil {
		defer s.unlock()
		if !f.resumed && f.ended == nil {
			s.dispatcher.Throttle(f.state, true)
		}
	}
}

func (f *Feed) stall(err error) {
	f.out.Lock()
	defer f.out.Unlock()
	if f.tellLocked(); f.silent {
		return
	}
	if err.Error() != f.lastStall && f.sink.Stalled != nil {
		f.sink.Stalled(err)
	}
	f.lastStall = err.Error()
	f.retry.set(retryInterval)
}

// tell gives the sink the notices that it is owed.
func (f *Feed) tell() {
	f.out.Lock()
	defer f.out.Unlock()
	f.tellLocked()
}

// tellLocked returns the epoch that the sink now knows of.
func (f *Feed) tellLocked() Epoch {
	s, d := f.sub, f.sub.dispatcher
	s.mu.Lock()
	if f.silent || !f.started {
		s.mu.Unlock()
		return 0
	}
	epoch, ended := d.Epoch(), f.ended
	reset, owed := d.TakeReset(f.state)
	var lost Range
	if ended == nil && f.sink.Evicted != nil {
		lost, _ = d.TakeEviction(f.state)
	}
	active := d.Active(f.state)
	f.resumed = false
	s.unlock()

	if ended != nil {
		if f.silent = true; f.sink.Detached != nil {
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
	if f.sink.Active != nil && s.Options().Mode == Failover && (!f.toldRole || active != f.active) {
		f.toldRole, f.active = true, active
		f.sink.Active(active)
	}
	return epoch
}
