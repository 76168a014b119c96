package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/internal/store"
	"github.com/reel/reel/wire"
)

// Topic is a log of messages, and the subscriptions to it.
type Topic struct {
	engine          *Engine
	name            string
	id              store.TopicID
	storage         store.Topic
	relaxed         bool // storage.Relaxed(), kept here for the path of an append
	openDeadLetters deadLetterOpener

	fault fault           // why the topic is of no more use
	life  context.Context // ends after fault is set
	die   context.CancelFunc
	tasks tasks

	// saving is held to write rows, and so to change the settings, an epoch, or
	// the start of the log. Whoever holds it has all offsets pinned.
	saving   turn
	record   atomic.Pointer[store.TopicRecord]
	subs     atomic.Pointer[[]*Subscription] // in order of name; replaced under mu too
	damaged  map[string]error                // subscriptions that cannot be read; as subs
	dirty    atomic.Bool                     // a save is on its way
	mark     store.Mark                      // as last saved
	early    []earlyStamp
	heldBy   atomic.Pointer[wire.RetentionHold]
	saveSoon alarm
	trimSoon alarm
	restSoon alarm

	// mu orders appends, and guards what is derived from them.
	mu        sync.Mutex
	derived   Offset        // the end of what these account for
	horizon   atomic.Uint64 // see withhold
	waiting   cursor.Set    // messages whose NotBefore is still to come
	delays    timetable
	producers producers
	laned     bool
	forms     wire.FormCounts

	watchers watchers
}

func newTopic(e *Engine, name string, id store.TopicID, openDeadLetters deadLetterOpener) *Topic {
	t := &Topic{
		engine: e, name: name, id: id, openDeadLetters: openDeadLetters, saving: newTurn(),
	}
	t.tasks.gates = e.host.Gates
	t.life, t.die = context.WithCancel(context.Background())
	t.subs.Store(new([]*Subscription))
	t.saveSoon = alarm{tasks: &t.tasks, ring: t.saveInBackground}
	t.trimSoon = alarm{tasks: &t.tasks, ring: t.saveInBackground}
	t.restSoon = alarm{tasks: &t.tasks, ring: t.rest}
	t.delays.init(t, &t.mu, t.release)
	return t
}

func (t *Topic) load(ctx context.Context, storage store.Topic) error {
	t.storage, t.relaxed = storage, storage.Relaxed()
	t.saving.wait()
	defer t.saving.release()
	record, err := t.storage.Record(ctx)
	if err != nil {
		return err
	}
	t.record.Store(&record)
	t.mark, err = t.storage.Mark(ctx)
	if err != nil {
		return err
	}
	if err := t.loadDerived(ctx); err != nil {
		return err
	}
	if err := t.loadSubscriptions(ctx); err != nil {
		return err
	}
	if record.Options.MaxAge > 0 || record.Options.MaxBytes > 0 || t.mark.Applied != t.committedEnd() {
		t.touch()
	}
	return nil
}

// committed runs when the log has committed more, or has failed.
func (t *Topic) committed() {
	if err := t.storage.Err(); err != nil {
		_ = t.fail(err) // which every later call reports
	}
	t.watchers.announce()
}

// fail stops the topic after a disk error, and returns the error to report.
// What is durable may now differ from what is in memory, and only loading the
// topic again can tell.
func (t *Topic) fail(err error) error {
	if errors.Is(err, wire.ErrNotLeader) { // no fault of the disk's: another node goes on
		t.end(err)
		return err
	}
	if !errors.Is(err, ErrFailed) && !errors.Is(err, ErrClosed) {
		err = fmt.Errorf("%w: %w", ErrFailed, err)
	}
	err = fmt.Errorf("topic %q: %w", t.name, err)
	if t.end(err) {
		t.engine.options.Logger.Error("topic failed", "topic", t.name, "error", err)
	}
	return err
}

// end refuses all further calls, and ends those that wait. It reports whether
// this was the first reason to.
func (t *Topic) end(err error) bool {
	first := t.fault.set(err)
	t.die()
	for _, s := range t.subscriptions() {
		s.end(t.fault.get())
	}
	for _, a := range []*alarm{&t.saveSoon, &t.trimSoon, &t.restSoon, &t.delays.alarm} {
		a.stop()
	}
	return first
}

func (t *Topic) close(reason error, save bool) (err error) {
	sound := t.end(reason)
	t.saving.wait() // for whoever saw no fault, and may yet add a subscription
	t.end(reason)
	if !sound {
		err = t.fault.get()
	} else if save {
		err = t.save(nil)
	}
	t.saving.release()
	t.tasks.stop()
	return cmp.Or(err, t.storage.Close())
}

// enter takes t.saving, unless the topic is of no more use.
func (t *Topic) enter(ctx context.Context) error {
	if err := t.saving.take(ctx); err != nil {
		return err
	}
	err := t.fault.get()
	if err != nil {
		t.saving.release()
	}
	return err
}

// Name returns the topic's name.
func (t *Topic) Name() string { return t.name }

// Options returns the stored options.
func (t *Topic) Options() TopicOptions { return t.record.Load().Options }

// Configure durably replaces the stored options, zero values included.
func (t *Topic) Configure(ctx context.Context, o TopicOptions) error {
	if err := o.Validate(); err != nil {
		return err
	}
	if err := t.enter(ctx); err != nil {
		return err
	}
	defer t.saving.release()
	if err := t.save(func(_ *store.Change, r *store.TopicRecord) { r.Options = o }); err != nil {
		return err
	}
	t.storage.Configure(o)
	for _, s := range t.subscriptions() {
		s.apply(*s.record.Load())
	}
	return t.saveAndTrim(0)
}

// committedEnd returns the end of what consumers may see.
func (t *Topic) committedEnd() Offset {
	committed := t.storage.Committed() // first, as a batch is withheld before it is written
	return min(committed, Offset(t.horizon.Load()))
}

// Offsets returns those of the messages that are retained and committed.
func (t *Topic) Offsets() Range { return Range{First: t.storage.Start(), End: t.committedEnd()} }

// Stats describes the topic.
func (t *Topic) Stats() TopicStats {
	t.mu.Lock()
	defer t.mu.Unlock()
	stats := TopicStats{
		Name: t.name, Options: t.Options(), Offsets: t.Offsets(), Bytes: t.storage.Bytes(),
		Delayed: t.waiting.Len(), Forms: t.forms,
	}
	if hold := t.heldBy.Load(); hold != nil {
		stats.HeldBy = new(*hold)
	}
	return stats
}
