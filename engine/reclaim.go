package engine

import (
	"time"

	"github.com/reel/reel/dispatch"
)

// When a consumer of a Shared subscription waits while others sit on prefetched messages,
// the dispatcher has those asked to give some back. dispatch/share.go has the rules.

// reclaimDelay is the time between rounds of asking. Messages that take microseconds are
// used up before then, so they are not sent twice for nothing. It is longer than the Go
// client takes to report a hand-over.
const reclaimDelay = 2 * time.Millisecond

func (s *loadedSubscription) reclaim() {
	if err := s.lock(); err == nil {
		s.reclaiming = false
		s.dispatcher.Reclaim()
		s.unlock()
	}
}

// Want says that the consumer's application is waiting for a message, and holds until the
// next delivery or seek. Report all hand-overs first. In Shared mode the feed then comes
// before those that would only prefetch, and is given some of what they have prefetched.
func (f *Feed) Want() {
	f.update(func(d *dispatch.Dispatcher) { d.Want(f.state) })
}

// Reclaimed answers Sink.Reclaim, after the consumer has released what it can spare, which
// may be nothing. Until then it is not asked again.
func (f *Feed) Reclaimed() {
	f.update(func(d *dispatch.Dispatcher) { d.Reclaimed(f.state) })
}
