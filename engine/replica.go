package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/reel/reel/internal/store"
	"github.com/reel/reel/internal/store/replica"
	"github.com/reel/reel/wire"
)

// A cluster serves each partition that it leads as an ordinary Topic, over storage
// that commits through Raft. This file is all that the engine knows of that.

type replicaAccessor = replica.Accessor[*Topic]

// replicaHost implements [replica.Host], which has the contracts.
type replicaHost struct{ e *Engine }

func (h replicaHost) WithBackupLock(ctx context.Context, f func() error) error {
	return h.with(ctx, h.e.copying, f)
}

func (h replicaHost) WithAdminLock(ctx context.Context, f func() error) error {
	return h.with(ctx, h.e.admin, f)
}

func (h replicaHost) with(ctx context.Context, mu turn, f func() error) error {
	if err := h.e.enter(ctx, mu); err != nil {
		return err
	}
	defer mu.release()
	return f()
}

func (h replicaHost) CloseTopic(ctx context.Context, name string) (store.TopicID, store.Mark, error) {
	id, t, err := h.e.find(name)
	if err == nil && t == nil {
		t, err = h.e.loadTopic(ctx, name, id) // which recovers its log
	}
	if err != nil {
		return 0, store.Mark{}, err
	}
	h.e.unload(name)
	if err := t.close(fmt.Errorf("topic %q is %w: it has been given to a cluster", name, ErrClosed), true); err != nil {
		return 0, store.Mark{}, err
	}
	end, lastAppend := t.storage.Synced()
	return id, store.Mark{Start: t.mark.Start, Synced: end, Time: lastAppend}, nil
}

func (h replicaHost) Load(name string, id store.TopicID, storage store.Topic, deadLetters replica.OpenDeadLetters) (replica.Served[*Topic], error) {
	if err := h.e.Err(); err != nil {
		return nil, err
	}
	s := served{newTopic(h.e, name, id, func(ctx context.Context, name string, create *TopicOptions) (letters, error) {
		remote, err := deadLetters(ctx, name, create)
		return remoteLetters{remote}, err
	})}
	return s, h.e.keepLoaded(s.t.life, s.key(), s.t, storage)
}

// served implements [replica.Served].
type served struct{ t *Topic }

// key is one that no topic's name can be.
func (s served) key() string { return fmt.Sprintf("\x00%d", s.t.id) }

func (s served) Topic() *Topic         { return s.t }
func (s served) Committed()            { s.t.committed() }
func (s served) Life() context.Context { return s.t.life }
func (s served) Incarnation() uint64   { return s.t.record.Load().Incarnation }
func (s served) Sync() error           { return s.t.storage.Sync() }

func (s served) Close(reason error, save bool) error {
	defer s.t.engine.unload(s.key())
	return s.t.close(reason, save)
}

func (s served) Store(ctx context.Context, b wire.Batch) error {
	a := appenders.Get().(*appender)
	defer a.release()
	_, _, err := s.t.write(ctx, a, b, s.t.engine.now())
	return err
}

// remoteLetters is the dead-letter topic of a replica.
type remoteLetters struct{ replica.DeadLetters }

func (l remoteLetters) extent() (Range, uint64)         { return l.Extent() }
func (l remoteLetters) flush(ctx context.Context) error { return l.Sync(ctx) }

func (l remoteLetters) store(ctx context.Context, r Record, address store.SubscriptionID) error {
	a := appenders.Get().(*appender)
	defer a.release()
	if err := a.rebuild(r, address); err != nil {
		return err
	}
	return l.Store(ctx, a.builder.Batch())
}

func (l remoteLetters) scan(ctx context.Context, r Range, f func(Message) bool) error {
	var unpacker wire.Unpacker
	for r.First < r.End {
		batches, err := l.Read(ctx, r.First)
		if err != nil {
			return err
		}
		next := r.First
		for b := range wire.Batches(batches) {
			next = b.Offsets().End
		}
		if next <= r.First {
			return errors.New("the dead-letter topic's leader sent no messages")
		}
		if more, err := eachMessage(&unpacker, batches, r, f); !more {
			return err
		}
		r.First = next
	}
	return nil
}
