package engine

import (
	"cmp"
	"context"
	"time"

	"github.com/reel/reel/dispatch"
	"github.com/reel/reel/internal/store"
)

const (
	// saveInterval is how long acks wait to be saved together, unless a relaxed
	// log makes them wait for its sync.
	saveInterval = 50 * time.Millisecond
	// restInterval is how long a log is idle before it gives back its buffers.
	restInterval = time.Second
)

// touch says that there is something to save.
func (t *Topic) touch() {
	if !t.dirty.Load() && t.dirty.CompareAndSwap(false, true) {
		t.saveSoon.set(cmp.Or(t.engine.options.SyncInterval, saveInterval))
	}
}

func (t *Topic) saveInBackground() {
	if t.enter(context.Background()) != nil {
		return
	}
	defer t.saving.release()
	if err := t.saveAndTrim(0); err != nil {
		t.engine.options.Logger.Error("cannot save or trim", "topic", t.name, "error", err)
	}
}

func (t *Topic) rest() {
	if t.dirty.Load() { // perhaps only with acks, whose save does not set the alarm
		t.restSoon.set(restInterval)
	} else {
		t.storage.ReleaseBuffers()
	}
}

// sync makes everything about the topic durable.
func (t *Topic) sync(ctx context.Context) error {
	if err := t.enter(ctx); err != nil {
		return err
	}
	defer t.saving.release()
	return t.saveAndTrim(0)
}

// save commits all that has changed about the topic, with whatever edit adds, in
// one write. t.saving is held. Any error fails the topic.
func (t *Topic) save(edit func(*store.Change, *store.TopicRecord)) error {
	return t.saveFrom(t.mark.Start, edit)
}

// saveFrom is save with a new start for the log, which no cursor is below.
func (t *Topic) saveFrom(start Offset, edit func(*store.Change, *store.TopicRecord)) error {
	t.dirty.Store(false)
	var c store.Change
	record := *t.record.Load()

	t.mu.Lock()
	applied := t.derived
	record.Laned = t.laned
	t.waiting.Remove(Range{End: start})
	c.SaveWaiting(&t.waiting)
	t.delays.save(&c)
	t.producers.save(&c, t.engine.now())
	t.mu.Unlock()

	heads := make(map[*Subscription]dispatch.Head)
	for _, s := range t.subscriptions() {
		if head, changed := s.collect(&c); changed {
			heads[s] = head
		}
	}
	if edit != nil {
		edit(&c, &record)
	}
	if record != *t.record.Load() {
		c.SetTopic(record)
	}
	if c.Empty() && start == t.mark.Start && applied == t.mark.Applied {
		return nil
	}

	// No row may refer past the synced log, or a power cut would leave cursors
	// ahead of it, and the next messages acked before they were appended.
	if err := t.storage.Sync(); err != nil {
		return t.fail(err)
	}
	synced, lastAppend := t.storage.Synced()
	mark := store.Mark{Start: start, Synced: synced, Applied: applied, Time: lastAppend}
	c.SetMark(mark)
	if err := t.storage.Commit(&c); err != nil {
		return unknownOutcome(t.fail(err))
	}

	if applied != t.mark.Applied {
		t.restSoon.set(restInterval)
	}
	t.mark = mark
	t.record.Store(&record)
	for s, head := range heads {
		s.mu.Lock()
		s.dispatcher.Saved(head)
		s.mu.Unlock()
	}
	return nil
}

// collect adds to c what has changed about the subscription's progress.
func (s *Subscription) collect(c *store.Change) (_ dispatch.Head, changed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.dirty = false
	if s.damage != nil {
		return dispatch.Head{}, false
	}
	s.retries.save(c)
	p := s.dispatcher.Progress()
	if changed = p.Changed(); changed {
		c.SaveProgress(s.id, s.dispatcher.Epoch(), p)
	}
	return p.Head(), changed
}
