package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/internal/vfs"
)

// Backup makes in dest, which must be missing or empty, a durable copy of the
// running engine that Open can use. The copy has everything that was appended or
// acked before the call, and no cursor in it is ahead of its log.
//
// Appends and consumers go on meanwhile, but nothing is trimmed or deleted, so an
// append that needs a topic to be trimmed waits. Open refuses an unfinished copy,
// which an error leaves for the caller to remove.
func (e *Engine) Backup(ctx context.Context, dest string) error {
	if err := e.backup(ctx, directory{e.host.FS, dest}); err != nil {
		return fmt.Errorf("back up to %q: %w", dest, err)
	}
	return nil
}

func (e *Engine) backup(ctx context.Context, dest directory) error {
	if e.dir.manages(dest.path) {
		return fmt.Errorf("%w directory: it is among the engine's own files", ErrInvalid)
	} else if names, err := dest.list(); len(names) > 0 || dest.path == "" {
		return fmt.Errorf("%w directory: a backup needs a new or empty one", ErrInvalid)
	} else if err != nil {
		return err
	}
	if err := e.Sync(ctx); err != nil {
		return err
	}
	if err := e.enter(ctx, e.copying); err != nil {
		return err
	}
	defer e.copying.release()
	if err := e.manifest.checkAlone(); err != nil {
		return err
	}
	e.keepAll.Store(true)
	defer e.keepAll.Store(false)

	topics, err := e.checkpoint(ctx, dest)
	if err != nil {
		return err
	}
	// The logs are copied after the state, so they reach at least as far.
	for _, t := range topics {
		end := t.committedEnd()
		if err := errors.Join(ctx.Err(), e.Err(), t.journal.Sync()); err != nil {
			return err
		}
		if err := t.log.Backup(dest.topic(t.id), end); err != nil {
			return fmt.Errorf("topic %q: %w", t.name, err)
		}
	}
	m := e.manifest
	m.Copy = true
	return dest.writeManifest(m)
}

// checkpoint copies the saved state, and returns all the topics that are in it.
func (e *Engine) checkpoint(ctx context.Context, dest directory) ([]*Topic, error) {
	if err := e.enter(ctx, e.admin); err != nil {
		return nil, err
	}
	defer e.admin.release()
	for _, name := range e.Topics() {
		id, t, err := e.find(name)
		if err == nil && t == nil {
			t, err = e.loadTopic(name, id)
		}
		if err == nil {
			err = t.sync(ctx) // which waits for a trim that began before the backup
		}
		if err != nil {
			return nil, fmt.Errorf("topic %q: %w", name, err)
		}
	}
	if err := vfs.MkdirAll(dest.fs, dest.join(topicsDir)); err != nil {
		return nil, err
	}
	return e.loadedTopics(), e.db.Checkpoint(dest.join(stateDir))
}

// adoptCopy makes a backup an engine in its own right. The original has gone on
// using epochs that this one will use again, so clients must be able to tell them apart.
func (e *Engine) adoptCopy() error {
	for _, id := range e.known.Topics {
		rows := e.db.Topic(id)
		records, _, err := rows.Subscriptions()
		if err != nil {
			return err
		}
		var c state.Change
		for name, r := range records {
			r.Incarnation = newIncarnation()
			c.SetSubscription(name, r)
		}
		if err := rows.Commit(&c); err != nil {
			return err
		}
	}
	e.manifest.Copy = false
	return e.dir.writeManifest(e.manifest)
}
