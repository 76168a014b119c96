package engine

import "github.com/reel/reel/wire"

// A message that a filter rejects is acked when a consumer comes across it. With no
// consumer it would stay unacked, and keep the log from being trimmed. So retention has
// such messages acked when they are in its way. It does so no sooner, because until then a
// new filter can still select them.

// skipUnwanted has subscriptions ack the messages below end that they would never deliver,
// until the oldest unacked message is one that is wanted. Its argument and result are those
// of oldestUnacked, before and after. saver.mu is held.
func (rt *retention) skipUnwanted(oldest *wire.RetentionHold, end Offset) *wire.RetentionHold {
	for oldest != nil && oldest.Offset < end && oldest.State != stateDamaged {
		s, err := rt.topic.findSubscription(oldest.Subscription)
		if err != nil || !s.skipUnwanted(end) {
			break
		}
		oldest = rt.oldestUnacked()
	}
	return oldest
}

// skipUnwanted acks unwanted messages from the floor on, until that reaches end or a wanted
// message. It reports whether the floor has moved.
func (s *loadedSubscription) skipUnwanted(end Offset) bool {
	if err := s.lock(); err != nil {
		return false
	}
	defer s.unlock()
	d := s.dispatcher
	first := d.Progress().Floor()
	for from := first; from < min(end, s.topic.committedEnd()) && d.Oldest().Consumer == ""; from = d.Progress().Floor() {
		w, err := s.reader.window(s.topic.lifetime, from, wire.Unlimited, false)
		if err != nil {
			break // a message that cannot be read may be wanted, and a consumer will report it
		}
		if s.ended == nil {
			d.SkipUnwanted(&w.Window)
		}
		w.release()
		if d.Progress().Floor() == from {
			break
		}
	}
	return d.Progress().Floor() > first
}
