package engine

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"

	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

// Topic opens the topic with this name, or creates it with o. If it exists, an
// option that is set and differs from the stored one gives ErrConflict.
func (e *Engine) Topic(ctx context.Context, name string, o TopicOptions) (*Topic, error) {
	if err := errors.Join(wire.CheckName("topic", name), o.Validate()); err != nil {
		return nil, err
	}
	t, err := e.topic(ctx, name, &o)
	if err == nil {
		err = topicConflict(o, t.Options())
	}
	if err != nil {
		return nil, fmt.Errorf("topic %q: %w", name, err)
	}
	return t, nil
}

// LookupTopic opens the topic with this name, or gives ErrNotFound.
func (e *Engine) LookupTopic(ctx context.Context, name string) (*Topic, error) {
	t, err := e.topic(ctx, name, nil)
	if err != nil {
		return nil, fmt.Errorf("topic %q: %w", name, err)
	}
	return t, nil
}

// Topics returns the names of all topics, sorted.
func (e *Engine) Topics() []string {
	e.mu.Lock()
	defer e.mu.Unlock()
	names := slices.AppendSeq(slices.Collect(maps.Keys(e.known.Topics)), maps.Keys(e.known.Damaged))
	slices.Sort(names)
	return names
}

// find returns a topic's id, and the topic if it is loaded.
func (e *Engine) find(name string) (state.TopicID, *Topic, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.Err(); err != nil {
		return 0, nil, err
	}
	if id, ok := e.known.Topics[name]; ok {
		return id, e.loaded[name], nil
	}
	if err := e.known.Damaged[name]; err != nil {
		return 0, nil, err
	}
	return 0, nil, ErrNotFound
}

// topic returns a topic, which is loaded at its first use, and is created if
// there are options to do it with.
func (e *Engine) topic(ctx context.Context, name string, create *TopicOptions) (*Topic, error) {
	if _, t, err := e.find(name); t != nil || err != nil && create == nil {
		return t, err
	}
	if err := e.enter(ctx, e.admin); err != nil {
		return nil, err
	}
	defer e.admin.release()
	id, t, err := e.find(name)
	if errors.Is(err, ErrNotFound) && create != nil {
		id, err = e.createTopic(name, *create)
	}
	if t != nil || err != nil {
		return t, err
	}
	return e.loadTopic(name, id)
}

func (e *Engine) createTopic(name string, o TopicOptions) (state.TopicID, error) {
	id := e.known.NextID
	if err := e.db.CreateTopic(id, state.TopicRecord{Name: name, Options: o, Incarnation: newIncarnation()}); err != nil {
		return 0, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.known.Topics[name], e.known.NextID = id, id+1
	return id, nil
}

func newIncarnation() uint64 { return rand.Uint64() | 1 }

func (e *Engine) loadTopic(name string, id state.TopicID) (*Topic, error) {
	t := newTopic(e, name, id)
	if err := e.keepLoaded(name, t); err != nil {
		return nil, err
	}
	return t, nil
}

// keepLoaded loads a new Topic, and lists it under a key.
func (e *Engine) keepLoaded(key string, t *Topic) error {
	if err := t.load(); err != nil {
		_ = t.close(err, false) // it could only repeat err
		return err
	}
	e.mu.Lock()
	e.loaded[key] = t
	e.mu.Unlock()
	if err := e.Err(); errors.Is(err, ErrFailed) { // and it may have missed t
		t.end(err)
	}
	return nil
}

// loadAging loads the topics that must be trimmed even if nobody opens them.
// One that cannot be loaded must not keep the others from being used.
func (e *Engine) loadAging() {
	for _, name := range slices.Sorted(maps.Keys(e.known.Topics)) {
		r, err := e.db.Topic(e.known.Topics[name]).Record()
		if err == nil && r.Options.MaxAge > 0 {
			_, err = e.topic(context.Background(), name, nil)
		}
		if err != nil {
			e.options.Logger.Error("cannot load topic", "topic", name, "error", err)
		}
	}
}

// DeleteTopic removes a topic with its messages and subscriptions. Its
// consumers, and later calls on its handles, get ErrNotFound.
func (e *Engine) DeleteTopic(ctx context.Context, name string) error {
	for _, t := range []turn{e.copying, e.admin} {
		if err := e.enter(ctx, t); err != nil {
			return err
		}
		defer t.release()
	}
	id, t, err := e.find(name)
	if err != nil {
		return fmt.Errorf("topic %q: %w", name, err)
	}
	e.mu.Lock()
	delete(e.known.Topics, name)
	delete(e.loaded, name)
	e.mu.Unlock()
	if t != nil {
		_ = t.close(fmt.Errorf("topic %q %w: it has been deleted", name, ErrNotFound), false) // its files are about to go
	}
	if err := e.db.DeleteTopic(id, name); err != nil {
		return err
	}
	return e.removeFiles(id)
}

func (e *Engine) removeFiles(id state.TopicID) error {
	if err := vfs.RemoveAll(e.host.FS, e.dir.topic(id)); err != nil {
		return err
	}
	if err := e.host.FS.SyncDir(e.dir.join(topicsDir)); err != nil {
		return err
	}
	return e.db.ForgetTopic(id)
}
