package engine

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/reel/reel/dispatch"
	"github.com/reel/reel/internal/store"
)

// Subscription is a named cursor on a topic, shared by its consumers.
type Subscription struct {
	topic *Topic
	name  string
	id    store.SubscriptionID
	// record is replaced under Topic.saving and mu. Its epoch is the dispatcher's.
	record atomic.Pointer[store.SubscriptionRecord]

	moving   turn // held to move messages to or from the dead-letter topic
	tickSoon alarm
	burySoon alarm
	retries  timetable

	mu          sync.Mutex
	dispatcher  *dispatch.Dispatcher
	attachments map[*dispatch.Consumer]attachment
	windows     windows
	ahead       ahead
	ended       error            // why the subscription is of no more use
	damage      error            // why its cursor could not be loaded, until a seek
	trouble     error            // what last stopped a read or a dead letter
	dirty       bool             // the topic knows that there is something to save
	watching    bool             // the topic will tell it of the next commit
	updating    bool             // a new record is being saved
	burying     bool             // burySoon is set, or has rung
	tickAt      dispatch.Instant // when tickSoon rings
	confirmed   chan struct{}    // closed at the next change in who is unconfirmed
	timers      []store.Timer    // scratch
}

// attachment is a Consumer or a Feed. Its methods are called under Subscription.mu.
type attachment interface {
	// wake says that it may have something to do.
	wake()
	// end says that it has been detached, though it did not ask to be.
	end(error)
}

func newSubscription(t *Topic, name string, record store.SubscriptionRecord) *Subscription {
	s := &Subscription{
		topic: t, name: name, id: record.ID, moving: newTurn(), tickAt: dispatch.Never,
		attachments: make(map[*dispatch.Consumer]attachment),
	}
	s.record.Store(&record)
	s.tickSoon = alarm{tasks: &t.tasks, ring: s.tick}
	s.burySoon = alarm{tasks: &t.tasks, ring: func() { s.buryAll(t.life) }}
	s.retries.init(t, &s.mu, s.retryDue)
	return s
}

// lock takes s.mu, unless the subscription is of no more use, and brings the
// dispatcher up to date with the log.
func (s *Subscription) lock() error {
	s.mu.Lock()
	if err := s.ended; err != nil {
		s.mu.Unlock()
		return err
	}
	s.dispatcher.Appended(s.topic.committedEnd())
	return nil
}

// unlock does what the dispatcher has asked for since lock, and releases s.mu.
func (s *Subscription) unlock() {
	s.act()
	s.mu.Unlock()
}

func (s *Subscription) act() {
	t, d := s.topic, s.dispatcher
	if !s.watching && d.Hungry() {
		s.watching = true
		t.watchers.addSubscription(s)
		d.Appended(t.committedEnd())
	}
	for _, c := range d.Woken() {
		if a := s.attachments[c]; a != nil {
			a.wake()
		}
	}
	if retries := d.Retries(); len(retries) > 0 {
		s.schedule(retries)
	}
	if at := d.Deadline(); at < s.tickAt {
		s.tickAt = at
		s.tickSoon.set(time.Duration(at - t.engine.instant()))
	}
	if !s.burying && d.Dying() {
		s.burying = true
		s.burySoon.set(0)
	}
	if !s.dirty && d.Progress().Changed() {
		s.dirty = true
		t.touch()
	}
}

// appended is how the topic tells a watcher of a commit.
func (s *Subscription) appended() {
	if s.lock() == nil {
		s.watching = false
		s.unlock()
	}
}

func (s *Subscription) tick() {
	if s.lock() == nil {
		s.tickAt = dispatch.Never
		s.dispatcher.Tick(s.topic.engine.instant())
		s.unlock()
	}
}

func (s *Subscription) schedule(retries []dispatch.Retry) {
	now := max(s.topic.engine.now(), 0)
	s.timers = s.timers[:0]
	for _, r := range retries {
		s.timers = appendTimer(s.timers, store.Timer{Due: later(now, r.Delay), Offsets: r.Offsets})
	}
	s.retries.add(s.timers)
}

// retryDue is called under s.mu.
func (s *Subscription) retryDue(timers []store.Timer) {
	for _, timer := range timers {
		s.dispatcher.RetryDue(timer.Offsets)
	}
	s.act()
}

// instant reads the clock only if there is an ack timeout to use it for.
func (s *Subscription) instant() dispatch.Instant {
	if s.dispatcher.Timed() {
		return s.topic.engine.instant()
	}
	return 0
}

// end refuses all further calls, and detaches the consumers at no cost to them.
func (s *Subscription) end(err error) {
	if s.lock() != nil {
		return
	}
	defer s.mu.Unlock()
	s.ended = err
	for _, c := range s.dispatcher.Consumers() {
		s.attachments[c].end(err)
	}
	s.dispatcher.Stop(s.topic.engine.instant())
	s.attachments = nil
	s.windows.clear()
	s.confirmationChanged()
	for _, a := range []*alarm{&s.tickSoon, &s.burySoon, &s.retries.alarm} {
		a.stop()
	}
}

// enter takes Topic.saving, unless the subscription is of no more use.
func (s *Subscription) enter(ctx context.Context) error {
	if err := s.topic.enter(ctx); err != nil {
		return err
	}
	if err := s.lock(); err != nil {
		s.topic.saving.release()
		return err
	}
	s.unlock()
	return nil
}

// update durably changes the record. Edit runs under s.mu, and consumers can
// neither come nor go between it and the change taking effect, but by Close.
func (s *Subscription) update(ctx context.Context, edit func(*store.SubscriptionRecord) error) error {
	if err := s.enter(ctx); err != nil {
		return err
	}
	defer s.topic.saving.release()
	record := *s.record.Load()
	s.mu.Lock()
	err := edit(&record)
	s.updating = err == nil
	s.mu.Unlock()
	if err != nil {
		return s.topic.subscriptionError(s.name, err)
	}
	err = s.topic.save(func(c *store.Change, _ *store.TopicRecord) { c.SetSubscription(s.name, record) })
	if err == nil {
		s.apply(record)
	}
	return err
}

// apply puts a saved record into effect. Topic.saving is held.
func (s *Subscription) apply(record store.SubscriptionRecord) {
	if s.lock() == nil {
		defer s.unlock()
		s.record.Store(&record)
		s.dispatcher.Configure(s.config(&record), s.topic.engine.instant())
		s.updating = false
	}
}

func (s *Subscription) config(r *store.SubscriptionRecord) dispatch.Config {
	return dispatch.Config{Options: s.topic.inForce(s.name, r.Options), Lanes: r.Lanes, Paused: r.Paused}
}

// Name returns the subscription's name.
func (s *Subscription) Name() string { return s.name }

// Incarnation is random, and differs after the subscription has been made anew
// or restored from a backup. Epochs compare only within one.
func (s *Subscription) Incarnation() uint64 { return s.record.Load().Incarnation }

func (s *Subscription) epoch() Epoch { return s.record.Load().Epoch }

// Options returns the stored options.
func (s *Subscription) Options() SubscriptionOptions { return s.record.Load().Options }

// Configure durably replaces the stored options, zero values included. Start is
// ignored. Changing Mode or StrictOrder gives ErrBusy while a consumer is attached.
func (s *Subscription) Configure(ctx context.Context, o SubscriptionOptions) error {
	o, err := s.topic.toStore(s.name, o)
	if err != nil {
		return err
	}
	return s.update(ctx, func(r *store.SubscriptionRecord) error {
		if (o.Mode != r.Options.Mode || o.StrictOrder != r.Options.StrictOrder) && len(s.attachments) > 0 {
			return fmt.Errorf("%w: its mode cannot change while consumers are attached", ErrBusy)
		}
		r.Options = o
		return nil
	})
}

// Pause stops deliveries until Resume, across seeks and restarts. Acks still count.
func (s *Subscription) Pause(ctx context.Context) error { return s.setPaused(ctx, true) }

// Resume undoes Pause.
func (s *Subscription) Resume(ctx context.Context) error { return s.setPaused(ctx, false) }

func (s *Subscription) setPaused(ctx context.Context, paused bool) error {
	return s.update(ctx, func(r *store.SubscriptionRecord) error {
		r.Paused = paused
		return nil
	})
}

// Sync makes all earlier acks, nacks, rejections and hand-overs durable. The
// exception is a rejected message that the dead-letter topic refuses: it stays
// pending, Describe says why, and a restart delivers it again.
func (s *Subscription) Sync(ctx context.Context) error {
	s.awaitBurials(ctx)
	if err := s.enter(ctx); err != nil {
		return err
	}
	defer s.topic.saving.release()
	return s.topic.save(nil)
}

// Skip durably acks the messages of r that are in the log, unseen. It is the way
// past damage. Unlike a seek it begins no epoch, so a consumer may still hand
// out those that it has already been sent.
func (s *Subscription) Skip(ctx context.Context, r Range) error {
	if err := s.enter(ctx); err != nil {
		return err
	}
	defer s.topic.saving.release()
	if err := s.lockSound(); err != nil {
		return err
	}
	s.dispatcher.Skip(r)
	s.trouble = nil
	for _, c := range s.dispatcher.Consumers() {
		s.attachments[c].wake() // it may be stalled on what was skipped
	}
	s.unlock()
	return s.topic.saveAndTrim(0)
}

// lockSound is lock, for calls that need the cursor to be true.
func (s *Subscription) lockSound() error {
	if err := s.lock(); err != nil {
		return err
	}
	err := s.damage
	if err != nil {
		s.unlock()
	}
	return err
}
