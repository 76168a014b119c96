package sim

import (
	"cmp"
	"slices"
	"sync"
	"testing/synctest"
	"time"

	"github.com/reel/reel/internal/seam"
)

// scheduler holds the engine's goroutines at their gates, and lets them through
// one at a time. Alarms go as soon as they ring, so the model knows when they have.
type scheduler struct {
	salt uint64        // shuffles the order of turns
	rang chan struct{} // an alarm has come to its gate

	mu     sync.Mutex
	gates  [seam.Handover + 1]uint64 // how many have been made
	halt   seam.Task                 // a delivery stops here, if this is a place in the middle of one
	parked []parked
	events []func() // what consumers have seen, for the main goroutine to check
}

type parked struct {
	task seam.Task
	gate uint64
	open chan struct{}
}

func (s *scheduler) newGate(task seam.Task) seam.Gate {
	s.mu.Lock()
	defer s.mu.Unlock()
	if (task == seam.Read || task == seam.Handover) && task != s.halt {
		return nil
	}
	if task == seam.Read { // nothing has been taken yet, so it can wait like any other
		task = seam.Delivery
	}
	s.gates[task]++
	gate := s.gates[task]
	return func() {
		p := parked{task, gate, make(chan struct{})}
		s.mu.Lock()
		s.parked = append(s.parked, p)
		s.mu.Unlock()
		if task == seam.Alarm {
			select {
			case s.rang <- struct{}{}:
			default:
			}
		}
		<-p.open
	}
}

// admit runs one task of a kind until it ends or waits, and reports whether there was one.
func (s *scheduler) admit(task seam.Task) bool {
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

// turn lets one consumer that has been woken run, and reports whether there was one.
func (s *sim) turn() bool {
	if !s.admit(seam.Delivery) {
		return false
	}
	s.observe()
	return true
}

// startDelivery wakes a consumer or starts a receive call, and stops that at halt.
func (s *sim) startDelivery(halt seam.Task) {
	setHalt := func(task seam.Task) {
		synctest.Wait()
		s.mu.Lock()
		defer s.mu.Unlock()
		s.halt = task
	}
	setHalt(halt)
	if !s.admit(seam.Delivery) {
		s.receive()
	}
	setHalt(seam.Alarm)
}

// rest runs all that can run, after which nothing may be left to deliver.
func (s *sim) rest() {
	s.observe()
	for turns := 0; s.turn(); turns++ {
		require(turns < 10_000, "consumers keep waking each other")
	}
	for _, sub := range s.subs {
		sub.checkProgress()
	}
}

// sleep lets time pass, and stops at every alarm on the way.
func (s *sim) sleep(d time.Duration) {
	s.note("sleep %v", d)
	s.rest()
	for end := s.now() + d; s.now() < end; s.rest() {
		timer := time.NewTimer(s.nextSeekEvent(end) - s.now())
		select {
		case <-s.rang:
		case <-timer.C:
		}
		timer.Stop()
	}
}

func (s *sim) wait() { s.sleep(s.duration()) }
