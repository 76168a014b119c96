package commitlog

import (
	"context"
	"slices"
	"time"

	"github.com/reel/reel/wire"
)

// fallbackDelay is the longest that a write waits for a Wait that never comes.
const fallbackDelay = 2 * time.Millisecond

// announcer is the state of telling others about commits.
//
// One goroutine at a time is the driver: it commits what is queued, and runs
// every callback. It is started on demand, and exits when there is nothing to do.
type announcer struct {
	driver        func() // l.drive, bound once so that starting it allocates nothing
	kicked        bool   // a goroutine has been started, and has yet to run
	driving       bool
	failureIsNews bool

	waiterDrove bool        // the latest writer was its own driver
	fallback    *time.Timer // see kickUnlessWaitFollows
	fallbackSet bool

	waiters     []*waiter
	idleWaiters []*waiter
	notices     []notice // in the order of the calls
	due         []notice // spare room for those being run
	noticing    bool     // some are being run
}

type waiter struct {
	end  wire.Offset
	done chan error // has room for the one result
}

type notice struct {
	end, first wire.Offset
	done       func(wire.Offset, error)
}

// Wait returns once Committed is at least end, or else with the log's failure,
// [wire.ErrClosed] or the context's error. If ctx cannot end, the caller may be
// the one to sync and to run callbacks, so it must hold no lock that they take.
func (l *Log) Wait(ctx context.Context, end wire.Offset) error {
	if l.announced.Load() >= uint64(end) {
		return nil
	}
	l.mu.Lock()
	w := l.addWaiter(end)
	switch {
	case l.driving:
	case ctx.Done() == nil:
		// Handing over to another goroutine and back would add two wake-ups.
		l.driving, l.waiterDrove = true, true
		for len(w.done) == 0 && l.step() {
		}
		if l.driving = false; l.hasWork() {
			l.kick()
		}
		l.changed.Broadcast()
	case l.hasWork():
		l.waiterDrove = false
		l.kick()
	}
	l.mu.Unlock()

	select {
	case err := <-w.done:
		l.mu.Lock()
		defer l.mu.Unlock()
		l.idleWaiters = append(l.idleWaiters, w)
		return err
	case <-ctx.Done():
		return l.abandon(w, ctx.Err())
	}
}

func (l *Log) addWaiter(end wire.Offset) *waiter {
	var w *waiter
	if n := len(l.idleWaiters); n > 0 {
		w, l.idleWaiters = l.idleWaiters[n-1], l.idleWaiters[:n-1]
	} else {
		w = &waiter{done: make(chan error, 1)}
	}
	if w.end = end; l.announced.Load() >= uint64(end) {
		w.done <- nil
	} else {
		l.waiters = append(l.waiters, w)
	}
	return w
}

// abandon ends a wait whose context has ended, unless its result has just come.
func (l *Log) abandon(w *waiter, err error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := slices.Index(l.waiters, w); i >= 0 {
		l.waiters = slices.Delete(l.waiters, i, i+1)
	} else {
		err = <-w.done
	}
	l.idleWaiters = append(l.idleWaiters, w)
	return err
}

// Notify is Wait by callback; first is only handed back. Callbacks run in the
// order of the calls, with no lock held, and must not block. One runs inside
// Notify only if end is committed and no other is pending.
func (l *Log) Notify(end, first wire.Offset, done func(first wire.Offset, err error)) {
	l.mu.Lock()
	if l.announced.Load() >= uint64(end) && len(l.notices) == 0 && !l.noticing {
		l.mu.Unlock()
		done(first, nil)
		return
	}
	l.waiterDrove = false
	if l.notices = append(l.notices, notice{end, first, done}); l.hasWork() {
		l.kick()
	}
	l.mu.Unlock()
}

// kick makes sure that a driver will look at the log's state.
func (l *Log) kick() {
	if !l.driving && !l.kicked {
		l.kicked = true
		go l.driver()
	}
}

// kickUnlessWaitFollows is kick for a write that may well be followed by a Wait
// which commits it. Waking a thread only to find nothing to do would add a good
// part to the cost of a sync, so a timer stands by instead.
func (l *Log) kickUnlessWaitFollows() {
	switch {
	case !l.waiterDrove || l.pool.Inline:
		l.kick()
	case l.fallbackSet || l.driving:
	case l.fallback == nil:
		l.fallback, l.fallbackSet = time.AfterFunc(fallbackDelay, l.fallBack), true
	default:
		l.fallback.Reset(fallbackDelay)
		l.fallbackSet = true
	}
}

func (l *Log) fallBack() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.fallbackSet = false; l.hasQueue() && !l.driving {
		l.waiterDrove = false
		l.kick()
	}
}

func (l *Log) drive() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.kicked = false; !l.driving {
		l.driving = true
		for l.step() {
		}
		l.driving = false
	}
	l.changed.Broadcast()
}

// step does the driver's next job, and reports whether there was one.
func (l *Log) step() bool {
	switch {
	case l.hasNews():
		l.announce()
	case !l.hasQueue():
		return false
	case l.syncing:
		l.changed.Wait()
	default:
		if l.gather(); l.hasQueue() && !l.syncing {
			l.commit()
		}
	}
	return true
}

func (l *Log) awaited() bool  { return len(l.waiters)+len(l.notices) > 0 }
func (l *Log) hasQueue() bool { return len(l.queue) > 0 && l.Err() == nil }
func (l *Log) hasWork() bool  { return l.hasQueue() || l.hasNews() }

// hasNews reports whether announce has anybody to tell.
func (l *Log) hasNews() bool {
	committed := l.Committed()
	if l.failureIsNews || l.announced.Load() < uint64(committed) {
		return true
	}
	if l.Err() != nil || l.closed.Load() {
		return l.awaited()
	}
	if len(l.notices) > 0 && l.notices[0].end <= committed {
		return true
	}
	// A durable log's waiters are all past what it has announced.
	return l.relaxed && slices.ContainsFunc(l.waiters, func(w *waiter) bool { return w.end <= committed })
}

// announce runs OnCommit, and then completes the waits that have an outcome.
func (l *Log) announce() {
	committed, stopped := l.Committed(), l.Err()
	if stopped == nil && l.closed.Load() {
		stopped = l.errClosed()
	}
	advanced := l.announced.Load() < uint64(committed)
	if failed := l.failureIsNews; advanced || failed {
		l.failureIsNews = false
		l.unlocked(func() {
			if failed {
				l.logger.Error("log has failed, and refuses writes until it is reopened", "error", stopped)
			}
			if l.onCommit != nil {
				l.onCommit()
			}
		})
	}
	if advanced {
		l.announced.Store(uint64(committed))
	}
	outcome := func(end wire.Offset) (settled bool, err error) {
		if end <= committed {
			return true, nil
		}
		return stopped != nil, stopped
	}

	waiting := len(l.waiters)
	l.waiters = slices.DeleteFunc(l.waiters, func(w *waiter) bool {
		settled, err := outcome(w.end)
		if settled {
			w.done <- err
		}
		return settled
	})
	l.expected = l.writes + uint64(waiting-len(l.waiters))

	n := 0
	for ; n < len(l.notices); n++ {
		if settled, _ := outcome(l.notices[n].end); !settled {
			break
		}
	}
	if n == 0 {
		return
	}
	due := l.notices[:n]
	l.notices, l.due = append(l.due[:0], l.notices[n:]...), nil
	l.noticing = true
	l.unlocked(func() {
		for _, n := range due {
			_, err := outcome(n.end)
			n.done(n.first, err)
		}
		clear(due[:cap(due)])
	})
	l.noticing, l.due = false, due
}
