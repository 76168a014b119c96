package engine

import "github.com/reel/reel/wire"

// An embedded consumer reads the log on its own goroutine. While it works through
// a backlog, another reads and checks the next windows for it. That takes no
// message, so a seek has nothing to undo.

const (
	// A consumer that asks for less than this at a time gains too little.
	leastAheadBytes = readBytes / 4
	// Once fewer than aheadWindows are left, as many more are read. Twice that fits the cache.
	aheadWindows = windowsPerConsumer / 2
)

// readAhead follows a consumer's first take from w. s.mu is held.
func (s *Subscription) readAhead(w *window) {
	t, router := s.topic, w.Router
	if s.readingAhead || w.Bytes < leastAheadBytes || t.engine.host.Inline {
		return
	}
	if len(w.Routes) > 0 {
		return // routing is slower than consuming, so the two would end up reading the same windows
	}
	backlog := Range{First: w.Offsets.End, End: t.committedEnd()}
	for n := 1; ; n++ {
		next := s.windows.find(backlog.First, router)
		if next == nil {
			break
		}
		backlog.First = next.Offsets.End
		if next.release(); n == aheadWindows-1 {
			return
		}
	}
	if backlog.Len() < aheadWindows*w.Offsets.Len() {
		return
	}
	consumers := len(s.attachments)
	s.readingAhead = true
	t.tasks.start(func() {
		for n := 0; n < aheadWindows && backlog.Len() > 0; n++ {
			next, err := s.read(backlog, wire.Unlimited, consumers, router)
			if err != nil {
				break // the consumer will meet it
			}
			backlog.First = next.Offsets.End
			next.release()
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.readingAhead = false; len(s.attachments) == 0 {
			s.windows.clear()
		}
	})
}
