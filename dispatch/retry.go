package dispatch

import (
	"math"
	"time"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/wire"
)

// backOff, as a delay, stands for the subscription's back-off.
const backOff time.Duration = -1

// Retry asks for a call of [Dispatcher.RetryDue] after a delay, unless there is
// a seek first. It must be saved with the Progress.
type Retry struct {
	Offsets wire.Range
	Delay   time.Duration
}

// Retries returns those asked for since the last call. The slice is valid until
// the next event.
func (d *Dispatcher) Retries() []Retry {
	retries := d.retries
	d.retries = d.retries[:0]
	return retries
}

// fail charges an attempt to messages that have landed.
func (d *Dispatcher) fail(w cursor.Word, delay time.Duration, reason string) {
	d.progress.failures.Increment(w)
	d.totals.Failed += uint64(w.Len())
	for w.Bits != 0 {
		failures, same := d.progress.failures.Group(w)
		w.Bits &^= same.Bits
		wait := delay
		if wait == backOff {
			wait = backOffAfter(failures, &d.config.Options)
		}
		switch {
		case d.exhausted(failures):
			d.condemn(same, reason)
		case wait == 0:
			d.giveBack(same)
		default:
			d.progress.retrying.AddWord(same)
			for r := range same.Ranges() {
				d.retries = append(d.retries, Retry{r, wait})
			}
		}
	}
}

func backOffAfter(failures int, o *wire.SubscriptionOptions) time.Duration {
	most := time.Duration(math.MaxInt64)
	if o.MaxBackoff > 0 {
		most = o.MaxBackoff
	}
	if doublings := max(failures-1, 0); o.Backoff <= most>>doublings {
		return o.Backoff << doublings
	}
	return most
}

func (d *Dispatcher) exhausted(failures int) bool {
	return d.config.Options.MaxAttempts > 0 && failures >= d.config.Options.MaxAttempts
}

// deadWord is messages that are dying for one reason.
type deadWord struct {
	cursor.Word
	reason string
}

// condemn starts messages that have been taken out of wherever they were on
// their way to the dead-letter topic.
func (d *Dispatcher) condemn(w cursor.Word, reason string) {
	d.progress.retrying.RemoveWord(w)
	d.dying.AddWord(w)
	d.dead = append(d.dead, deadWord{w, reason})
}

// condemnExhausted finds the messages that have no attempt left, after a
// restart or under a new limit.
func (d *Dispatcher) condemnExhausted() {
	if d.config.Options.MaxAttempts == 0 {
		return
	}
	had := d.dying.Len()
	for _, plane := range d.progress.failures.Planes() {
		for w := range plane.Words(cursor.Everything()) {
			d.cull(w.And(^(d.held.Bits(w.Base) | d.dying.Bits(w.Base))))
		}
	}
	if d.dying.Len() > had {
		d.rescan()
	}
}

// cull condemns the messages of w that have no attempt left, and returns the others.
func (d *Dispatcher) cull(w cursor.Word) cursor.Word {
	for rest := w; rest.Bits != 0; {
		failures, same := d.progress.failures.Group(rest)
		if rest.Bits &^= same.Bits; d.exhausted(failures) {
			d.condemn(same, "no attempts left")
			w.Bits &^= same.Bits
		}
	}
	return w
}

// requeue gives back messages that have landed at no cost. The limit on attempts
// may have been lowered while they were in flight.
func (d *Dispatcher) requeue(w cursor.Word) { d.giveBack(d.cull(w)) }

// Dead is a message to be moved to the dead-letter topic.
type Dead struct {
	Offset   wire.Offset
	Attempts int
	Reason   string
}

// Dying reports whether any message awaits its move.
func (d *Dispatcher) Dying() bool { return d.dying.Len() > 0 }

// NextDead appends to dst about n messages that await their move, the first
// condemned first. They are given again until they are Buried.
func (d *Dispatcher) NextDead(dst []Dead, n int) []Dead {
	for len(d.dead) > 0 && d.dead[0].Bits&d.dying.Bits(d.dead[0].Base) == 0 {
		d.dead = d.dead[1:]
	}
	for i := 0; i < len(d.dead) && len(dst) < n; i++ {
		w := d.dead[i]
		for o := range w.And(d.dying.Bits(w.Base)).Offsets() {
			failures, _ := d.progress.failures.Group(cursor.WordOf(o))
			dst = append(dst, Dead{o, failures, w.reason})
		}
	}
	return dst
}

// Buried says that a message that NextDead gave in epoch e is durable in the
// dead-letter topic.
func (d *Dispatcher) Buried(e wire.Epoch, o wire.Offset) {
	if e != d.epoch {
		return
	}
	w := d.dying.RemoveWord(cursor.WordOf(o))
	d.totals.DeadLettered += uint64(w.Len())
	d.done(w)
	d.rouse()
}
