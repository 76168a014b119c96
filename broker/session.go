package broker

import (
	"context"
	"sync"

	"github.com/reel/reel/wire"
)

// sessions lets a client that has reconnected end its own earlier stream, which
// the broker may still take for alive. A producer's late batch then cannot
// overtake one that was refused, and a consumer does not wait for its own ghost.
type sessions struct {
	mu      sync.Mutex // guards entries, and their users
	entries map[sessionKey]*session
}

type sessionKey struct {
	id                  uint64
	topic, subscription string // no subscription: a producer's
	partition           int
}

type session struct {
	users int // requests for it, and streams that a later turn would have to end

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
	s, release := ss.use(key)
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

func (ss *sessions) use(key sessionKey) (s *session, release func()) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	if s = ss.entries[key]; s == nil {
		s = &session{opening: make(chan struct{}, 1)}
		ss.entries[key] = s
	}
	s.users++
	return s, sync.OnceFunc(func() {
		ss.mu.Lock()
		defer ss.mu.Unlock()
		if s.users--; s.users == 0 {
			delete(ss.entries, key)
		}
	})
}

func keyOf(req *wire.Request) sessionKey {
	key := sessionKey{id: req.Session.ID, topic: req.Topic, partition: partitionOf(req)}
	if req.Op == wire.OpAttach {
		key.subscription = req.Subscription
	}
	return key
}
