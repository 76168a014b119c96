package engine

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/reel/reel/internal/env"
)

// turn is a lock that may be held across I/O, so waiting for it can be cancelled.
type turn chan struct{}

func newTurn() turn { return make(turn, 1) }

func (t turn) take(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case t <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (t turn) wait()    { t <- struct{}{} }
func (t turn) release() { <-t }

// fault is an error that is set once, and read without a lock.
type fault struct{ err atomic.Pointer[error] }

func (f *fault) get() error {
	if p := f.err.Load(); p != nil {
		return *p
	}
	return nil
}

func (f *fault) set(err error) (first bool) { return f.err.CompareAndSwap(nil, &err) }

// tasks runs a topic's goroutines, which exist only while they have work.
type tasks struct {
	gates env.Gates

	mu      sync.Mutex
	stopped bool
	running sync.WaitGroup
}

func (ts *tasks) enter() bool {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if !ts.stopped {
		ts.running.Add(1)
	}
	return !ts.stopped
}

func (ts *tasks) start(f func()) {
	if ts.enter() {
		gate := ts.gates.New(env.Delivery)
		go func() {
			defer ts.running.Done()
			gate.Pass()
			f()
		}()
	}
}

// stop waits for the tasks that are running, and lets no more start.
func (ts *tasks) stop() {
	ts.mu.Lock()
	ts.stopped = true
	ts.mu.Unlock()
	ts.running.Wait()
}

// alarm runs a task at the earliest of the times that it has been set for.
type alarm struct {
	tasks *tasks
	ring  func()

	mu      sync.Mutex
	timer   *time.Timer
	at      time.Time // zero unless it is set
	stopped bool
}

func (a *alarm) set(after time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	at := time.Now().Add(after)
	switch {
	case a.stopped || !a.at.IsZero() && !at.Before(a.at):
		return
	case a.timer == nil:
		gate := a.tasks.gates.New(env.Timer)
		a.timer = time.AfterFunc(after, func() {
			gate.Pass()
			a.fire()
		})
	default:
		a.timer.Reset(after)
	}
	a.at = at
}

// setWall sets the alarm for a time on the wall clock. That can jump, so the
// alarm rings early if the time is far off, and is then set again.
func (a *alarm) setWall(due, now int64) {
	if due != never {
		a.set(min(time.Duration(due-now), time.Minute))
	}
}

func (a *alarm) fire() {
	a.mu.Lock()
	a.at = time.Time{}
	a.mu.Unlock()
	if a.tasks.enter() {
		defer a.tasks.running.Done()
		a.ring()
	}
}

func (a *alarm) stop() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.stopped = true; a.timer != nil {
		a.timer.Stop()
	}
}

// Times on the wall clock are Unix nanoseconds.
const never = math.MaxInt64

// nanos is t.UnixNano, held within the years that it can express.
func nanos(t time.Time) int64 {
	const limit = never/int64(time.Second) - 1
	if s := t.Unix(); s > limit {
		return never - 1
	} else if s < -limit {
		return -never
	}
	return t.UnixNano()
}

func later(t int64, d time.Duration) int64 { return t + min(int64(d), never-1-max(t, 0)) }
