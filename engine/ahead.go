package engine

import "github.com/reel/reel/wire"

// An embedded consumer reads the log on its own goroutine. While it works through
// a backlog, another reads and checks the next windows for it. That takes no
// message, so a seek has nothing to undo.

const (
	// A consumer that asks for less than this at a time gains too little.
	leastAheadBytes = readBytes / 4
	// Reading starts when fewer than lowAhead windows are ready, and stops at
	// highAhead. The cache also has room for the one in use.
	lowAhead  = windowsPerConsumer / 2
	highAhead = windowsPerConsumer - 2
)

// ahead is the state of a subscription's reading ahead, under its lock.
type ahead struct {
	running bool
	from    Offset // the end of the window that a consumer last began
	reads   int    // how many more may be made before one begins another
}

// readAhead follows a consumer's first take from w. s.mu is held.
func (s *Subscription) readAhead(w *window) {
	if w.Bytes < leastAheadBytes || s.topic.engine.host.Inline {
		return
	}
	if len(w.Routes) > len(w.Ends) {
		return // routing each record is slower than consuming it, so the two would read the same windows
	}
	if s.ahead.from, s.ahead.reads = w.Offsets.End, highAhead; s.ahead.running {
		return
	}
	if backlog := s.unread(lowAhead); backlog.Len() >= lowAhead*w.Offsets.Len() {
		s.ahead.running = true
		s.topic.tasks.start(s.keepAhead)
	}
}

// unread returns the backlog past the windows that are ready for the consumer,
// or nothing if enough are. s.mu is held.
func (s *Subscription) unread(enough int) Range {
	backlog := Range{First: s.ahead.from, End: s.topic.committedEnd()}
	for range enough {
		next := s.windows.find(backlog.First, s.dispatcher.Router())
		if next == nil {
			return backlog
		}
		backlog.First = next.Offsets.End
		next.release()
	}
	return Range{}
}

func (s *Subscription) keepAhead() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.ahead.reads > 0 && s.ended == nil && len(s.attachments) > 0 {
		backlog, consumers, router := s.unread(highAhead), len(s.attachments), s.dispatcher.Router()
		if backlog.Len() == 0 {
			break
		}
		s.ahead.reads--
		s.mu.Unlock()
		next, err := s.read(s.topic.life, backlog, wire.Unlimited, consumers, router)
		if s.mu.Lock(); err != nil {
			break // the consumer will meet it
		}
		next.release()
	}
	if s.ahead.running = false; len(s.attachments) == 0 {
		s.windows.clear()
	}
}
