package sim

import (
	"cmp"
	"slices"
	"sync"
	"testing/synctest"
	"time"

	"github.com/reel/reel/internal/env"
)

// scheduler makes a run deterministic. It stops each of the engine's goroutines at
// its env.Gate, and lets them through one at a time. Timers are let through as
// soon as they fire, so that the model knows when they have run.
type scheduler struct {
	salt       uint64        // shuffles the order in which goroutines run
	timerFired chan struct{} // a timer has come to its gate

	mu     sync.Mutex
	gates  [env.Handover + 1]uint64 // how many have been made
	halt   env.Task                 // if env.Read or env.Handover, deliveries also stop at that point
	parked []parked
	events []func() // what consumers have seen, for the main goroutine to check
}

type parked struct {
	task env.Task
	gate uint64
	open chan struct{}
}

func (s *scheduler) newGate(task env.Task) env.Gate {
	s.mu.Lock()
	defer s.mu.Unlock()
	if (task == env.Read || task == env.Handover) && task != s.halt {
		return nil
	}
	if task == env.Read { // nothing has been taken yet, so it can wait like any other
		task = env.Delivery
	}
	s.gates[task]++
	gate := s.gates[task]
	return func() {
		p := parked{task, gate, make(chan struct{})}
		s.mu.Lock()
		s.parked = append(s.parked, p)
		s.mu.Unlock()
		if task == env.Timer {
			select {
			case s.timerFired <- struct{}{}:
			default:
			}
		}
		<-p.open
	}
}

// admit runs one task of a kind until it ends or waits, and reports whether there was one.
func (s *scheduler) admit(task env.Task) bool {
	synctest.Wait()
	s.mu.Lock()
	rank := func(p parked) uint64 { return (p.gate ^ s.salt) * 0x9e3779b97f4a7c15 }
	slices.SortFunc(s.parked, func(a, b parked) int { return cmp.Compare(rank(a), rank(b)) })
	i := slices.IndexFunc(s.parked, func(p parked) bool { return p.task == task })
	if i < 0 {
		s.mu.Unlock()
		return false
	}
	open := s.parked[i].open
	s.parked = slices.Delete(s.parked, i, i+1)
	s.mu.Unlock()
	close(open)
	synctest.Wait()
	return true
}

// post queues the check of something that has happened on another goroutine.
func (s *scheduler) post(event func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.events = append(s.events, event)
}

func (s *scheduler) takeEvents() []func() {
	synctest.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	events := s.events
	s.events = nil
	return events
}

func (s *scheduler) checkEvents() {
	for _, event := range s.takeEvents() {
		event()
	}
}

// runConsumer lets one consumer that has been woken run, and reports whether there was one.
func (s *sim) runConsumer() bool {
	if !s.admit(env.Delivery) {
		return false
	}
	s.observe()
	return true
}

// startDelivery wakes a consumer or starts a receive call, and stops that at halt.
func (s *sim) startDelivery(halt env.Task) {
	setHalt := func(task env.Task) {
		synctest.Wait()
		s.mu.Lock()
		defer s.mu.Unlock()
		s.halt = task
	}
	setHalt(halt)
	if !s.admit(env.Delivery) {
		s.receive()
	}
	setHalt(env.Timer)
}

// runUntilIdle runs all that can run, after which nothing may be left to deliver.
func (s *sim) runUntilIdle() {
	s.observe()
	for runs := 0; s.runConsumer(); runs++ {
		require(runs < 10_000, "consumers keep waking each other")
	}
	for _, sub := range s.subs {
		sub.checkProgress()
	}
}

// sleep lets time pass, and stops at every timer on the way.
func (s *sim) sleep(d time.Duration) {
	s.note("sleep %v", d)
	s.runUntilIdle()
	for end := s.now() + d; s.now() < end; s.runUntilIdle() {
		timer := time.NewTimer(s.nextSeekEvent(end) - s.now())
		select {
		case <-s.timerFired:
		case <-timer.C:
		}
		timer.Stop()
	}
}

func (s *sim) wait() { s.sleep(s.duration()) }
