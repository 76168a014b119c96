package state

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"github.com/cockroachdb/pebble/v2"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

// Checkpoint makes dir, which must not exist, a durable copy of the DB as it was
// at one moment during the call. After a crash or an error dir is whole or
// absent. Commits may go on meanwhile, and a fault in dir does not fail the DB.
//
// It copies rows and does not link files, so the copy is checked as it is made,
// and shares no sector with the original.
func (db *DB) Checkpoint(dir string) error {
	if err := db.enter(); err != nil {
		return err
	}
	defer db.leave()
	fsys, dir := db.disk.fs, filepath.Clean(dir)
	if _, err := fsys.Stat(dir); err == nil {
		return fmt.Errorf("%w: %q exists", wire.ErrConflict, dir)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	temp := dir + vfs.TempSuffix
	err := vfs.RemoveAll(fsys, temp)
	if err == nil {
		err = db.copyTo(temp)
	}
	if err == nil {
		err = fsys.Rename(temp, dir)
	}
	if err != nil {
		_ = vfs.RemoveAll(fsys, temp) // only to give its space back
		return err
	}
	return fsys.SyncDir(filepath.Dir(dir))
}

// copyTo copies every row into a new DB in dir.
func (db *DB) copyTo(dir string) error {
	const batchBytes = 32 << 10
	dest, destErr := Open(db.disk.fs, dir, Options{})
	var err error
	if destErr == nil {
		var c Change
		err = db.scan(nil, nil, func(key, value []byte) (bool, error) {
			if len(c.Bytes()) >= batchBytes {
				destErr = dest.writeChange(nil, &c, pebble.NoSync)
				c.Reset()
			}
			c.set(key, value)
			return destErr == nil, nil
		})
		if err == nil && destErr == nil {
			destErr = dest.commit(nil, &c)
		}
		if closeErr := dest.Close(); destErr == nil {
			destErr = closeErr
		}
	}
	if err != nil || destErr == nil {
		return err
	}
	return fmt.Errorf("copying the state to %q: %w", dir, withoutFailed(destErr))
}

// withoutFailed strips [wire.ErrFailed] from the error of a checkpoint's copy. The
// caller would take it to mean that its own DB had failed.
func withoutFailed(err error) error {
	if f, ok := errors.AsType[*failedError](err); ok {
		return f.cause
	}
	return err
}
