package store

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"maps"
	"path/filepath"
	"slices"
	"sync"

	"github.com/reel/reel/internal/env"
	"github.com/reel/reel/internal/store/commitlog"
	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

// Options configure a [Dir].
type Options struct {
	// Env has the file system, and says whether the logs may work in the background.
	Env env.Env
	// Logger is told of recoveries and failures. It must not be nil.
	Logger *slog.Logger
	// MustExist gives wire.ErrNotFound instead of making a new directory.
	MustExist bool
	// Relaxed is what [Topic.Relaxed] reports of each local topic.
	Relaxed bool
	// ReserveBytes is the free space that appends leave on the disk, and MaxOpenFiles
	// caps the descriptors held for logs. Zero means the default.
	ReserveBytes int64
	MaxOpenFiles int
	// OnFailure is called once, on a goroutine of its own, if a disk error stops the
	// saved state. All topics share that, so none can go on.
	OnFailure func(error)
}

// Dir is an open data directory. It is safe for concurrent use, except that the
// caller makes one change to the list of topics at a time, and does not call
// MarkReplicated during a backup.
type Dir struct {
	options  Options
	layout   layout
	manifest manifest
	lock     io.Closer
	db       *state.DB
	logs     *commitlog.Pool

	mu     sync.Mutex
	topics state.Directory // guarded by mu
}

// Open locks and opens the directory at path, which it creates if need be. It
// finishes the deletions that a crash cut short, and opens no log.
func Open(path string, o Options) (*Dir, error) {
	d := &Dir{options: o, layout: layout{o.Env.FS, path}}
	if absolute, err := filepath.Abs(path); err == nil && path != "" && o.Env.FS == vfs.OS() {
		d.layout.path = absolute // files are opened long after this, perhaps from another working directory
	}
	d.logs = commitlog.NewPool(o.Env.FS, commitlog.PoolOptions{
		MaxFiles: o.MaxOpenFiles, ReserveBytes: o.ReserveBytes, Inline: o.Env.Inline,
	})
	if err := d.open(); err != nil {
		_ = d.Close() // it could only repeat err
		return nil, err
	}
	return d, nil
}

func (d *Dir) open() (err error) {
	d.lock, d.manifest, err = d.layout.lock(!d.options.MustExist)
	if err != nil {
		return err
	}
	if err := vfs.MkdirAll(d.layout.fs, d.layout.join(topicsDir)); err != nil {
		return err
	}
	d.db, err = state.Open(d.layout.fs, d.layout.join(stateDir), state.Options{Logger: d.options.Logger, OnFailure: d.options.OnFailure})
	if err != nil {
		return err
	}
	d.topics, err = d.db.Directory()
	if err != nil {
		return err
	}
	if err := d.layout.checkLogs(d.topics.NextID); err != nil {
		return err
	}
	for _, id := range d.topics.Deleted {
		if err := d.RemoveFiles(id); err != nil {
			return err
		}
	}
	if d.manifest.Copy {
		return d.adoptBackup()
	}
	return nil
}

// Close closes the saved state and unlocks the directory. The caller has closed
// every [Topic].
func (d *Dir) Close() (err error) {
	if d.db != nil {
		err = d.db.Close()
	}
	if d.lock != nil {
		err = errors.Join(err, d.lock.Close())
	}
	return err
}

// Topics returns the names of all topics, damaged ones included, sorted.
func (d *Dir) Topics() []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	names := slices.AppendSeq(slices.Collect(maps.Keys(d.topics.Topics)), maps.Keys(d.topics.Damaged))
	slices.Sort(names)
	return names
}

// FindTopic returns a topic's id. It gives wire.ErrNotFound, or the damage that
// hides the id. It reads nothing from the disk.
func (d *Dir) FindTopic(name string) (TopicID, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if id, ok := d.topics.Topics[name]; ok {
		return id, nil
	}
	if err := d.topics.Damaged[name]; err != nil {
		return 0, err
	}
	return 0, wire.ErrNotFound
}

// TopicRecord reads a topic's settings without opening its log.
func (d *Dir) TopicRecord(_ context.Context, id TopicID) (TopicRecord, error) {
	return d.db.Topic(id).Record()
}

// CreateTopic durably adds an empty topic, under a name that no topic has.
func (d *Dir) CreateTopic(name string, o wire.TopicOptions) (TopicID, error) {
	id := d.topics.NextID // only this caller may be changing it
	if err := d.db.CreateTopic(id, TopicRecord{Name: name, Options: o, Incarnation: NewIncarnation()}); err != nil {
		return 0, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.topics.Topics[name], d.topics.NextID = id, id+1
	return id, nil
}

// HideTopic keeps Topics and FindTopic from giving a name. It changes nothing on the
// disk, so that the caller can hide a topic, close it, and only then delete it.
func (d *Dir) HideTopic(name string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.topics.Topics, name)
}

// DeleteTopic durably removes a topic that has been hidden and closed.
func (d *Dir) DeleteTopic(id TopicID, name string) error {
	if err := d.db.DeleteTopic(id, name); err != nil {
		return err
	}
	return d.RemoveFiles(id)
}

// RemoveFiles removes the log of an id that the saved state lists as deleted, and
// then takes it off that list. After a crash in between, Open does it again.
func (d *Dir) RemoveFiles(id TopicID) error {
	if err := vfs.RemoveAll(d.layout.fs, d.layout.topic(id)); err != nil {
		return err
	}
	if err := d.layout.fs.SyncDir(d.layout.join(topicsDir)); err != nil {
		return err
	}
	return d.db.ForgetTopic(id)
}

// SetProperty durably stores a value of the embedding program's. A nil value deletes.
func (d *Dir) SetProperty(key string, value []byte) error { return d.db.SetProperty(key, value) }

// Property returns what SetProperty stored under key, or wire.ErrNotFound.
func (d *Dir) Property(key string) ([]byte, error) { return d.db.Property(key) }

// Properties returns the properties whose keys start with prefix.
func (d *Dir) Properties(prefix string) (map[string][]byte, error) { return d.db.Properties(prefix) }
