package state

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/cespare/xxhash/v2"
	pebblevfs "github.com/cockroachdb/pebble/v2/vfs"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

// pebbleDisk gives Pebble one directory of a [vfs.FS], under the name ".".
//
// Pebble never sees a write fail. The first error is recorded as the
// failure, and from then on writes are dropped and called a success. The disk
// thus stays as if the process had died at that call, which Pebble knows how to
// recover from, and Pebble itself stays consistent enough to be closed. Reads cannot
// be faked, and Pebble handles their errors.
type pebbleDisk struct {
	fs           vfs.FS
	dir          string
	lock         io.Closer
	failure      *failure
	syncManifest *syncManifest

	mu   sync.Mutex // guards the maps
	open map[*pebbleFile]bool
	// unfinished names the tables that were never synced, and so are in no manifest.
	unfinished map[string]bool
}

var _ pebblevfs.FS = (*pebbleDisk)(nil)

func isPebbleTable(name string) bool { return strings.HasSuffix(name, ".sst") }
func isPebbleLog(name string) bool   { return strings.HasSuffix(name, ".log") }

func openPebbleDisk(fsys vfs.FS, dir string, readOnly bool, f *failure) (*pebbleDisk, error) {
	d := &pebbleDisk{fs: fsys, dir: dir, failure: f, open: map[*pebbleFile]bool{}, unfinished: map[string]bool{}}
	var err error
	if readOnly {
		var names []string
		names, err = fsys.List(dir)
		if errors.Is(err, fs.ErrNotExist) || err == nil && len(names) == 0 {
			err = wire.ErrNotFound
		}
	} else {
		err = vfs.MkdirAll(fsys, dir)
	}
	if err != nil {
		return nil, err
	}
	d.lock, err = fsys.Lock(d.path("LOCK"))
	if err != nil {
		return nil, err
	}
	d.syncManifest, err = openSyncManifest(fsys, dir, readOnly)
	if err != nil {
		return nil, errors.Join(err, d.lock.Close())
	}
	return d, nil
}

// close releases the directory, and whatever Pebble has left open.
func (d *pebbleDisk) close() {
	d.mu.Lock()
	open, unfinished := slices.Collect(maps.Keys(d.open)), slices.Sorted(maps.Keys(d.unfinished))
	d.mu.Unlock()
	for _, f := range open {
		_ = f.Close() // an error is recorded as the failure
	}
	// Pebble would remove these only at the end of the next Open, which on a full
	// disk needs their space to get that far.
	for _, name := range unfinished {
		_ = d.fs.Remove(d.path(name))
	}
	d.write(d.syncManifest.sync)
	d.failure.record(d.syncManifest.close())
	d.failure.record(d.lock.Close())
}

func (d *pebbleDisk) path(name string) string { return filepath.Join(d.dir, name) }

// write makes a call that changes the disk, unless one has failed.
func (d *pebbleDisk) write(call func() error) {
	if !d.failure.happened() {
		d.failure.record(call())
	}
}

// readError returns err, and records it as the failure unless it only says that a file
// is missing or has ended.
func (d *pebbleDisk) readError(err error) error {
	if !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, io.EOF) {
		d.failure.record(err)
	}
	return err
}

func (d *pebbleDisk) syncDir() error { return d.fs.SyncDir(d.dir) }

func (d *pebbleDisk) setUnfinished(name string, unfinished bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if unfinished {
		d.unfinished[name] = true
	} else {
		delete(d.unfinished, name)
	}
}

func (d *pebbleDisk) Create(name string, _ pebblevfs.DiskWriteCategory) (pebblevfs.File, error) {
	f := &pebbleFile{disk: d, name: name}
	d.write(func() error {
		if err := d.syncManifest.remove(name); err != nil {
			return err
		}
		if err := f.open(os.O_RDWR | os.O_CREATE | os.O_TRUNC); err != nil {
			return err
		}
		d.setUnfinished(name, isPebbleTable(name))
		if !isTracked(name) {
			return nil
		}
		// The file's name must be durable before the sync manifest lists it. The sync also
		// orders what Pebble expects a file system to keep in order: a MANIFEST before its
		// marker, and a marker before the removal of the previous one.
		if err := d.syncDir(); err != nil {
			return err
		}
		f.digest = xxhash.New()
		return f.recordSynced()
	})
	return f, nil
}

func (d *pebbleDisk) Open(name string, _ ...pebblevfs.OpenOption) (pebblevfs.File, error) {
	if err := d.failure.or(nil); err != nil {
		return nil, err // the file may be one that was never written
	}
	if strings.HasPrefix(name, "OPTIONS-") {
		// Pebble reads this only to compare settings that Reel never changes, and then writes
		// another. It has no checksum, so damage that no scrub can find would stop the next Open.
		return pebblevfs.NewMemFile(nil), nil
	}
	f := &pebbleFile{disk: d, name: name}
	if err := f.open(os.O_RDONLY); err != nil {
		return nil, d.readError(err)
	}
	return f, nil
}

func (d *pebbleDisk) OpenDir(name string) (pebblevfs.File, error) {
	return pebbleDir{&pebbleFile{disk: d, name: name}}, nil
}

func (d *pebbleDisk) Remove(name string) error {
	d.write(func() error {
		err := d.syncManifest.remove(name)
		if err == nil {
			err = d.fs.Remove(d.path(name))
			if errors.Is(err, fs.ErrNotExist) {
				return nil
			}
		}
		return err
	})
	return nil
}

func (d *pebbleDisk) Rename(from, to string) error {
	d.write(func() error { return d.fs.Rename(d.path(from), d.path(to)) })
	return nil
}

// List records an error as the failure, and shows Pebble an empty directory. Pebble's
// Open lists the directory at a point where it cannot stop the goroutines that it has
// started.
func (d *pebbleDisk) List(dir string) ([]string, error) {
	names, err := d.fs.List(d.path(dir))
	d.failure.record(err)
	return names, nil
}

func (d *pebbleDisk) Stat(name string) (pebblevfs.FileInfo, error) {
	info, err := d.fs.Stat(d.path(name))
	if err != nil {
		return nil, d.readError(err)
	}
	return pebbleFileInfo{info}, nil
}

// GetDiskUsage only guides the size of compactions, so its error fails nothing.
func (d *pebbleDisk) GetDiskUsage(string) (pebblevfs.DiskUsage, error) {
	s, err := d.fs.Space(d.dir)
	if err != nil {
		return pebblevfs.DiskUsage{}, pebblevfs.ErrUnsupported
	}
	total, free := uint64(s.TotalBytes), uint64(s.FreeBytes)
	return pebblevfs.DiskUsage{TotalBytes: total, AvailBytes: free, UsedBytes: total - free}, nil
}

// MkdirAll and Lock have nothing to do, since openPebbleDisk has done both.

func (d *pebbleDisk) MkdirAll(string, os.FileMode) error { return nil }
func (d *pebbleDisk) Lock(string) (io.Closer, error)     { return io.NopCloser(nil), nil }

func (d *pebbleDisk) PathBase(path string) string    { return filepath.Base(path) }
func (d *pebbleDisk) PathDir(path string) string     { return filepath.Dir(path) }
func (d *pebbleDisk) PathJoin(elem ...string) string { return filepath.Join(elem...) }
func (d *pebbleDisk) Unwrap() pebblevfs.FS           { return nil }

// The rest serve ingestion, checkpoints, remote storage and the reuse of logs,
// none of which a DB asks Pebble for.

func (d *pebbleDisk) Link(_, to string) error     { return unusedCall("Link", to) }
func (d *pebbleDisk) RemoveAll(name string) error { return unusedCall("RemoveAll", name) }

func (d *pebbleDisk) OpenReadWrite(name string, _ pebblevfs.DiskWriteCategory, _ ...pebblevfs.OpenOption) (pebblevfs.File, error) {
	return nil, unusedCall("OpenReadWrite", name)
}

func (d *pebbleDisk) ReuseForWrite(_, to string, _ pebblevfs.DiskWriteCategory) (pebblevfs.File, error) {
	return nil, unusedCall("ReuseForWrite", to)
}

func unusedCall(call, name string) error {
	return fmt.Errorf("%s of %q: %w", call, name, errors.ErrUnsupported)
}

type pebbleFileInfo struct{ fs.FileInfo }

func (pebbleFileInfo) DeviceID() pebblevfs.DeviceID { return pebblevfs.DeviceID{} }
