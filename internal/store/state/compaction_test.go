package state

import (
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2"
)

// offerFunc is a DB that answers each offer of the compaction slot.
type offerFunc struct {
	pebble.DBForCompaction
	accept func() bool
}

func (f offerFunc) Schedule(pebble.CompactionGrantHandle) bool { return f.accept() }

func TestNoCompactionIsLeftWaitingForAFreeSlot(t *testing.T) {
	s := &compactionScheduler{failure: newFailure()}
	ask := func(want bool) {
		t.Helper()
		if got, _ := s.TrySchedule(); got != want {
			t.Fatalf("the turn was given: %v, want %v", got, want)
		}
	}
	var answers []func() bool
	s.Register(1, offerFunc{accept: func() bool {
		answer := answers[0]
		answers = answers[1:]
		return answer()
	}})
	finish := func(offers ...func() bool) {
		t.Helper()
		answers = offers
		s.Done()
		if len(answers) > 0 {
			t.Fatalf("%d of %d offers were not made", len(answers), len(offers))
		}
	}
	accept, decline := func() bool { return true }, func() bool { return false }
	declineAndAsk := func() bool { ask(false); return false }

	ask(true)
	ask(false)
	finish(accept)
	finish(declineAndAsk, accept)
	ask(false)
	finish(decline)
	ask(true)

	s.failure.record(syscall.EIO)
	finish()
	ask(false)
	s.Unregister()
}
