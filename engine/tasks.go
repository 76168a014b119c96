package engine

import (
	"sync"
	"time"

	"github.com/reel/reel/internal/env"
)

// An engine may have thousands of topics, most of them idle. So a topic keeps no
// goroutine of its own: each piece of background work starts one, directly or from a
// timer, and closing the topic waits for those that are running.

// taskGroup counts a topic's goroutines.
type taskGroup struct {
	gates env.Gates

	mu      sync.Mutex
	stopped bool
	running sync.WaitGroup
}

// tryAdd counts one more task, unless the group has been stopped.
func (g *taskGroup) tryAdd() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.stopped {
		g.running.Add(1)
	}
	return !g.stopped
}

// start runs f on a new goroutine, unless the group has been stopped.
func (g *taskGroup) start(f func()) {
	if !g.tryAdd() {
		return
	}
	gate := g.gates.New(env.Delivery)
	go func() {
		defer g.running.Done()
		gate.Pass()
		f()
	}()
}

// stop waits for the tasks that are running, and lets no more start.
func (g *taskGroup) stop() {
	g.mu.Lock()
	g.stopped = true
	g.mu.Unlock()
	g.running.Wait()
}

// taskTimer runs a task at the earliest of the times that it has been set for.
type taskTimer struct {
	tasks *taskGroup
	run   func()

	mu      sync.Mutex
	timer   *time.Timer
	at      time.Time // zero unless it is set
	stopped bool
}

// set has the task run after a time, unless it is already set to run sooner.
func (tt *taskTimer) set(after time.Duration) {
	tt.mu.Lock()
	defer tt.mu.Unlock()
	at := time.Now().Add(after)
	switch {
	case tt.stopped || !tt.at.IsZero() && !at.Before(tt.at):
		return
	case tt.timer == nil:
		gate := tt.tasks.gates.New(env.Timer)
		tt.timer = time.AfterFunc(after, func() {
			gate.Pass()
			tt.fire()
		})
	default:
		tt.timer.Reset(after)
	}
	tt.at = at
}

// setWall sets the timer for a time on the wall clock. That clock can jump, so the
// timer fires within a minute at most, and the task sets it again if it is early.
func (tt *taskTimer) setWall(due, now int64) {
	if due != never {
		tt.set(min(time.Duration(due-now), time.Minute))
	}
}

func (tt *taskTimer) fire() {
	tt.mu.Lock()
	tt.at = time.Time{}
	tt.mu.Unlock()
	if tt.tasks.tryAdd() {
		defer tt.tasks.running.Done()
		tt.run()
	}
}

// stop cancels the timer for good. It does not wait for a task that is running.
func (tt *taskTimer) stop() {
	tt.mu.Lock()
	defer tt.mu.Unlock()
	tt.stopped = true
	if tt.timer != nil {
		tt.timer.Stop()
	}
}
