package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/reel/reel/dispatch"
	"github.com/reel/reel/internal/env"
	"github.com/reel/reel/internal/store"
	"github.com/reel/reel/internal/store/replica"
)

// Options last until the engine is closed. The zero value is the safest.
type Options struct {
	// SyncInterval, if zero, makes each append durable before it returns or is
	// delivered. Otherwise appends return once the kernel has them, and are synced
	// this often: they then survive the death of the process, but a power cut can
	// lose that much.
	SyncInterval time.Duration
	// Logger is told of recoveries and failures. By default nothing is logged.
	Logger *slog.Logger
	// MustExist gives ErrNotFound instead of making a new directory.
	MustExist bool
	// ReserveBytes is the free space that appends leave on the disk, so that acks,
	// seeks and trimming still work. The default is 64 MiB, or a quarter of the
	// volume if that is less.
	ReserveBytes int64
	// MaxOpenFiles caps the descriptors held for logs. The default is about 100.
	MaxOpenFiles int

	slot
}

type slot = env.Slot

// Engine is an open directory of topics.
type Engine struct {
	replicaAccessor

	options Options
	host    env.Env
	opened  time.Time
	dir     *store.Dir

	fault     fault // ErrClosed, or the failure of the saved state
	closeOnce sync.Once

	copying turn        // held by a backup, which nothing may be removed under
	keepAll atomic.Bool // a backup is running
	admin   turn        // held to create, load or delete a topic

	mu     sync.Mutex
	loaded map[string]*Topic
}

// Open opens the engine in dir, which it creates if need be. It gives ErrLocked
// at once if dir is open elsewhere, and refuses one that holds anything else.
func Open(dir string, o Options) (*Engine, error) {
	if o.SyncInterval < 0 || o.ReserveBytes < 0 || o.MaxOpenFiles < 0 {
		return nil, fmt.Errorf("%w options: SyncInterval, ReserveBytes and MaxOpenFiles cannot be negative", ErrInvalid)
	}
	if o.Logger == nil {
		o.Logger = slog.New(slog.DiscardHandler)
	}
	e := &Engine{
		options: o, host: env.Get(o.slot), opened: time.Now(),
		copying: newTurn(), admin: newTurn(), loaded: make(map[string]*Topic),
	}
	if err := e.open(dir); err != nil {
		return nil, fmt.Errorf("open %q: %w", dir, err)
	}
	return e, nil
}

func (e *Engine) open(dir string) (err error) {
	o := e.options
	e.dir, err = store.Open(dir, store.Options{
		Env: e.host, Logger: o.Logger, MustExist: o.MustExist, Relaxed: o.SyncInterval > 0,
		ReserveBytes: o.ReserveBytes, MaxOpenFiles: o.MaxOpenFiles, OnFailure: e.fail,
	})
	if err != nil {
		e.fault.set(err)
		return err
	}
	e.replicaAccessor = replica.NewAccessor(e.dir, replicaHost{e})
	e.loadAging()
	if err := e.Err(); err != nil {
		_ = e.shutDown() // it could only repeat err
		return err
	}
	return nil
}

// now returns the time on the wall clock, and instant that on a monotonic one.
func (e *Engine) now() int64                { return nanos(e.host.Now()) }
func (e *Engine) instant() dispatch.Instant { return dispatch.Instant(time.Since(e.opened)) }

// Err returns nil while the engine works, and then ErrClosed, or ErrFailed with
// the disk error that stopped it. An error in one topic's log stops only that topic.
func (e *Engine) Err() error { return e.fault.get() }

func (e *Engine) fail(err error) {
	if e.fault.set(err) {
		e.options.Logger.Error("engine failed", "error", err)
	}
	for _, t := range e.loadedTopics() {
		t.end(err)
	}
}

func (e *Engine) loadedTopics() []*Topic {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.SortedFunc(maps.Values(e.loaded), func(a, b *Topic) int { return int(a.id - b.id) })
}

// eachTopic runs f for all loaded topics, several at once so that they share syncs.
func (e *Engine) eachTopic(f func(*Topic) error) error {
	topics := e.loadedTopics()
	errs := make([]error, len(topics))
	var group errgroup.Group
	group.SetLimit(32)
	if e.host.Inline {
		group.SetLimit(1)
	}
	for i, t := range topics {
		group.Go(func() error {
			errs[i] = f(t)
			return errs[i]
		})
	}
	if group.Wait() == nil {
		return nil
	}
	return errs[slices.IndexFunc(errs, func(err error) bool { return err != nil })]
}

// Sync makes all earlier appends, acks and nacks durable.
func (e *Engine) Sync(ctx context.Context) error {
	if err := e.Err(); err != nil {
		return err
	}
	return e.eachTopic(func(t *Topic) error {
		for _, s := range t.subscriptions() {
			s.awaitBurials(ctx)
		}
		if err := t.sync(ctx); !errors.Is(err, ErrNotFound) { // deleted meanwhile
			return err
		}
		return nil
	})
}

// Close syncs and closes the engine. Calls that are waiting, and later ones, get
// ErrClosed. What consumers held comes again after the next Open, at no cost.
// It returns the disk error, if one has failed the engine, and ErrClosed if it has
// been called before. It must not be called from a Sink.
func (e *Engine) Close() error {
	err := ErrClosed
	e.closeOnce.Do(func() {
		for _, t := range e.loadedTopics() {
			for _, s := range t.subscriptions() {
				s.awaitBurials(context.Background())
			}
		}
		failure := e.Err()
		e.fault.set(fmt.Errorf("engine %w", ErrClosed))
		if err = e.shutDown(); failure != nil {
			err = failure
		}
	})
	return err
}

// shutDown closes whatever has been opened. The fault has been set.
func (e *Engine) shutDown() error {
	// Whoever has a turn now saw no fault, and must finish. Whoever is next will see it.
	for _, t := range []turn{e.copying, e.admin} {
		t.wait()
		t.release()
	}
	err := e.eachTopic(func(t *Topic) error { return t.close(e.Err(), true) })
	return errors.Join(err, e.dir.Close())
}

// enter takes one of the engine's turns, unless it is closed or has failed.
func (e *Engine) enter(ctx context.Context, t turn) error {
	if err := t.take(ctx); err != nil {
		return err
	}
	err := e.Err()
	if err != nil {
		t.release()
	}
	return err
}
