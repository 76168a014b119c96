package native

// A client may reconnect while the broker still takes its old connection for alive. A
// batch that is delayed on the old stream could then be stored after one that the new
// stream refused, and a consumer could be kept out by its own old attachment. So each
// producer and consumer has a session id, and numbers its streams with a rising turn.
// Opening a stream first ends the session's earlier one.

import (
	"context"
	"sync"

	"github.com/reel/reel/wire"
)

// sessions has those that are in use, across all connections.
type sessions struct {
	mu      sync.Mutex // guards entries, and their users
	entries map[sessionKey]*session
}

type sessionKey struct {
	id                  uint64
	topic, subscription string // subscription is empty for a producer
	partition           int
}

type session struct {
	users int // requests that are opening a stream, and streams that have yet to release it

	opening chan struct{} // held while a stream opens; guards the rest
	turn    uint32
	stream  stream
}

// open ends the session's earlier stream, and has start open the next. Unless
// start fails, that stream must call release once nothing of it is left.
func (ss *sessions) open(ctx context.Context, key sessionKey, turn uint32, start func(release func()) (stream, error)) (err error) {
	if key.id == 0 {
		_, err = start(func() {})
		return err
	}
	s, release := ss.acquire(key)
	defer func() {
		if err != nil {
			release()
		}
	}()
	select {
	case s.opening <- struct{}{}:
		defer func() { <-s.opening }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if turn < s.turn {
		return errReplaced
	}
	if s.stream != nil {
		s.stream.replace()
	}
	s.turn = turn
	s.stream, err = start(release)
	return err
}

// acquire returns the session of a key, and keeps it until release, which is safe to repeat.
func (ss *sessions) acquire(key sessionKey) (s *session, release func()) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	s = ss.entries[key]
	if s == nil {
		s = &session{opening: make(chan struct{}, 1)}
		ss.entries[key] = s
	}
	s.users++
	return s, sync.OnceFunc(func() {
		ss.mu.Lock()
		defer ss.mu.Unlock()
		s.users--
		if s.users == 0 {
			delete(ss.entries, key)
		}
	})
}

// Sessions counts those that the server remembers, so that a test can look for a leak.
func (s *Server) Sessions() int {
	s.sessions.mu.Lock()
	defer s.sessions.mu.Unlock()
	return len(s.sessions.entries)
}

func sessionKeyOf(req *wire.Request) sessionKey {
	key := sessionKey{id: req.Session.ID, topic: req.Topic, partition: partitionOf(req)}
	if req.Op == wire.OpAttach {
		key.subscription = req.Subscription
	}
	return key
}
