package commitlog

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"github.com/reel/reel/internal/iolock"
	"github.com/reel/reel/wire"
)

// After a crash, a last file that was cut short or deleted looks like a write that never
// reached the disk. A replica must tell the two apart, because it has promised others to
// keep what it synced. So the log has its owner save the file's name and size elsewhere.
// The saved size never exceeds the durable one: it is raised after a sync, and lowered
// before the file shrinks. It is the allocated size, so that it seldom changes.

// minTailAhead is the least space that a log which saves its tail allocates ahead.
const minTailAhead = 64 << 10

// TailFile says that a segment file exists and has at least a certain size. Every batch
// that Sync has returned for lies within that size, or in an earlier file. The zero value
// says nothing.
type TailFile struct {
	// Name is the file's name within the log's directory.
	Name string `json:"name"`
	Size int64  `json:"size"`
}

// tailRecord keeps the owner's copy of the TailFile true. Its methods take the path of a
// segment file, and may wait for the owner, so their callers do not hold the log's lock.
type tailRecord struct {
	save func(TailFile) error // nil if the owner keeps no copy

	mu    iolock.Mutex // held across save, so that calls never overlap; guards the rest
	saved TailFile
	err   error // after a failed save, nobody knows which value the owner has
}

// check returns an error unless the file that was last saved is in dir, at its full size.
func (t *tailRecord) check(p *Pool, dir string) error {
	if t.saved.Name == "" {
		return nil
	}
	path := filepath.Join(dir, t.saved.Name)
	info, err := p.fs.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%w: %q is missing, so it has 0 bytes of the %d that were durable", wire.ErrCorrupt, path, t.saved.Size)
	case err == nil && info.Size() < t.saved.Size:
		return fmt.Errorf("%w: %q has %d bytes of the %d that were durable", wire.ErrCorrupt, path, info.Size(), t.saved.Size)
	}
	return err
}

// cover makes sure that the record covers the first used bytes of a file, whose name and
// size are durable.
func (t *tailRecord) cover(path string, used, size int) error {
	return t.update(func(saved TailFile) TailFile {
		name := filepath.Base(path)
		if used == 0 || (saved.Name == name && saved.Size >= int64(used)) {
			return saved
		}
		return TailFile{name, int64(size)}
	})
}

// beforeShrink lets a file be cut to size.
func (t *tailRecord) beforeShrink(path string, size int) error {
	return t.update(func(saved TailFile) TailFile {
		if saved.Name == filepath.Base(path) {
			saved.Size = min(saved.Size, int64(size))
		}
		return saved
	})
}

// beforeCut lets a file be cut to size, which is durable, and all later files be removed.
func (t *tailRecord) beforeCut(path string, size int) error {
	return t.update(func(TailFile) TailFile { return TailFile{filepath.Base(path), int64(size)} })
}

// beforeRemove lets one of the oldest files be removed.
func (t *tailRecord) beforeRemove(path string) error {
	return t.update(func(saved TailFile) TailFile {
		if saved.Name == filepath.Base(path) {
			return TailFile{}
		}
		return saved
	})
}

// update saves what change makes of the record, if that differs.
func (t *tailRecord) update(change func(saved TailFile) TailFile) error {
	if t.save == nil {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	next := change(t.saved)
	if t.err != nil || next == t.saved {
		return t.err
	}
	if err := t.save(next); err != nil {
		t.err = fmt.Errorf("save the size of the last segment: %w", err)
		return t.err
	}
	t.saved = next
	return nil
}
