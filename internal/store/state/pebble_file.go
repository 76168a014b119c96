package state

import (
	"io"

	"github.com/cespare/xxhash/v2"
	pebblevfs "github.com/cockroachdb/pebble/v2/vfs"

	"github.com/reel/reel/internal/vfs"
)

// pebbleFile is a file of a [pebbleDisk]. Pebble either reads it, or writes it
// from start to end on one goroutine at a time.
type pebbleFile struct {
	disk   *pebbleDisk
	name   string
	file   vfs.File       // nil if it was created after a failure
	at     int64          // where Read or Write goes on
	digest *xxhash.Digest // of all that was written, if the sync manifest tracks the file
}

func (f *pebbleFile) open(flag int) (err error) {
	f.file, err = f.disk.fs.OpenFile(f.disk.path(f.name), flag)
	if err != nil {
		return err
	}
	f.disk.mu.Lock()
	defer f.disk.mu.Unlock()
	f.disk.open[f] = true
	return nil
}

func (f *pebbleFile) Close() error {
	f.disk.mu.Lock()
	open := f.disk.open[f]
	delete(f.disk.open, f)
	f.disk.mu.Unlock()
	if open {
		f.disk.failure.record(f.file.Close())
	}
	return nil
}

func (f *pebbleFile) ReadAt(p []byte, off int64) (int, error) {
	n, err := f.file.ReadAt(p, off)
	return n, f.disk.readError(err)
}

func (f *pebbleFile) Read(p []byte) (int, error) {
	n, err := f.ReadAt(p, f.at)
	f.at += int64(n)
	if n > 0 && err == io.EOF { //nolint:errorlint // a reader returns io.EOF itself
		err = nil
	}
	return n, err
}

func (f *pebbleFile) Write(p []byte) (int, error) {
	f.disk.write(func() error {
		_, err := f.file.WriteAt(p, f.at)
		return err
	})
	f.at += int64(len(p))
	if f.digest != nil {
		return f.digest.Write(p)
	}
	return len(p), nil
}

func (f *pebbleFile) WriteAt([]byte, int64) (int, error) { return 0, unusedCall("WriteAt", f.name) }

func (f *pebbleFile) Sync() error {
	f.disk.write(func() error {
		if err := f.file.Sync(); err != nil {
			return err
		}
		if f.digest != nil {
			return f.recordSynced()
		}
		f.disk.setUnfinished(f.name, false)
		return nil
	})
	return nil
}

// recordSynced tells the sync manifest that all that was written so far is durable.
func (f *pebbleFile) recordSynced() error {
	return f.disk.syncManifest.record(f.name, syncedPrefix{size: f.at, sum: f.digest.Sum64()})
}

func (f *pebbleFile) SyncData() error                   { return f.Sync() }
func (f *pebbleFile) Stat() (pebblevfs.FileInfo, error) { return f.disk.Stat(f.name) }
func (f *pebbleFile) Fd() uintptr                       { return pebblevfs.InvalidFd }

// These three are hints. Allocating ahead would waste a small disk.

func (f *pebbleFile) Preallocate(_, _ int64) error            { return nil }
func (f *pebbleFile) Prefetch(_, _ int64) error               { return nil }
func (f *pebbleFile) SyncTo(int64) (fullSync bool, err error) { return false, nil }

// pebbleDir is the directory, which Pebble opens only to sync it.
type pebbleDir struct{ *pebbleFile }

func (d pebbleDir) Sync() error {
	d.disk.write(d.disk.syncDir)
	return nil
}
