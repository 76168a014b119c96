package state

import (
	"sync"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2"
)

// compactionScheduler lets one compaction run at a time, and none start after a
// failure. Pebble's own scheduler has a ticker that keeps an idle process awake, and
// retries for ever a compaction that cannot read its input.
//
// There is one slot. Pebble asks for it with TrySchedule, and when a compaction is Done
// the scheduler offers it to Pebble with db.Schedule. The scheduler is also the grant
// handle of the compaction that has the slot.
type compactionScheduler struct {
	failure *failure
	db      pebble.DBForCompaction
	offers  sync.WaitGroup // calls of db.Schedule

	mu sync.Mutex // guards the rest, and is never held in a call on db
	// taken says that a compaction has the slot, or that it is being offered.
	taken bool
	// refused says that TrySchedule has said no since the last offer began. Pebble will
	// not ask again until it has declined an offer, so it is owed one.
	refused      bool
	unregistered bool
}

func (s *compactionScheduler) Register(_ int, db pebble.DBForCompaction) { s.db = db }

func (s *compactionScheduler) Unregister() {
	s.mu.Lock()
	s.unregistered = true
	s.mu.Unlock()
	s.offers.Wait()
}

func (s *compactionScheduler) stopped() bool { return s.unregistered || s.failure.happened() }

func (s *compactionScheduler) TrySchedule() (bool, pebble.CompactionGrantHandle) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.taken || s.stopped() {
		s.refused = true
		return false, nil
	}
	s.taken = true
	return true, s
}

// Done offers the slot to the next compaction. If Pebble declines, but asks for the
// slot before it is free again, Done repeats the offer so that the request is not lost.
func (s *compactionScheduler) Done() {
	for again := false; s.beginOffer(again); again = true {
		accepted := s.db.Schedule(s)
		s.offers.Done()
		if accepted {
			return
		}
	}
}

// beginOffer reports whether to offer the slot to Pebble, and frees the slot if not.
func (s *compactionScheduler) beginOffer(onlyIfRefused bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.taken, s.refused = !s.stopped() && (s.refused || !onlyIfRefused), false
	if s.taken {
		s.offers.Add(1)
	}
	return s.taken
}

// The rest serve schedulers that weigh one compaction against another.

func (*compactionScheduler) UpdateGetAllowedWithoutPermission()                {}
func (*compactionScheduler) Started()                                          {}
func (*compactionScheduler) MeasureCPU(pebble.CompactionGoroutineKind)         {}
func (*compactionScheduler) CumulativeStats(pebble.CompactionGrantHandleStats) {}

// maxSublevels bounds the overlapping tables of level 0, each of which costs a
// read one more seek and one more open file.
const maxSublevels = 16

// compactionThrottle holds commits back while compactions are too far behind.
type compactionThrottle struct {
	flushes, checked atomic.Int64                  // only a flush can deepen level 0
	progress         atomic.Pointer[chan struct{}] // closed when a compaction ends
}

func newCompactionThrottle() *compactionThrottle {
	t := new(compactionThrottle)
	t.progress.Store(new(make(chan struct{})))
	return t
}

func (t *compactionThrottle) flushed()   { t.flushes.Add(1) }
func (t *compactionThrottle) compacted() { close(*t.progress.Swap(new(make(chan struct{})))) }

// wait returns once level 0 is shallow enough, or the DB has failed. It asks Pebble for
// its metrics only if there was a flush since they were last found good.
func (t *compactionThrottle) wait(db *pebble.DB, f *failure) error {
	for {
		flushes, progress := t.flushes.Load(), *t.progress.Load()
		if flushes == t.checked.Load() {
			return nil
		}
		if db.Metrics().Levels[0].Sublevels < maxSublevels {
			t.checked.Store(flushes)
			return nil
		}
		select {
		case <-progress:
		case <-f.failed:
			return f.err
		}
	}
}
