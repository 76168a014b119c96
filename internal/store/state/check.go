package state

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"

	"github.com/cockroachdb/pebble/v2/sstable"
	pebblevfs "github.com/cockroachdb/pebble/v2/vfs"

	"github.com/reel/reel/wire"
)

// Pace is told the size of each read before it is made. It may wait, to limit the rate,
// and its error ends the work.
type Pace = func(bytes int) error

func unpaced(int) error { return nil }

// Check reads every file from the disk, past the cache, and then every row. It gives
// [wire.ErrCorrupt] if a file is damaged. Commits may go on meanwhile.
func (db *DB) Check() error {
	if err := db.checkFiles(unpaced); err != nil {
		return err
	}
	return db.scan(nil, nil, func(_, _ []byte) (bool, error) { return true, nil })
}

// Scrub reads every file as Check does, at the rate that pace allows, and fails the DB
// if one is damaged or missing. pace may be nil. Close waits for a call of it that is
// under way.
func (db *DB) Scrub(ctx context.Context, pace Pace) error {
	var stopped error // kept apart, since an error that has passed through Pebble looks like damage
	err := db.checkFiles(func(bytes int) error {
		stopped = cmp.Or(stopped, ctx.Err(), db.usable())
		if stopped == nil && pace != nil {
			stopped = pace(bytes)
		}
		return stopped
	})
	if stopped != nil {
		return stopped
	}
	if errors.Is(err, wire.ErrCorrupt) {
		db.failure.record(err)
	}
	return db.failure.or(err)
}

func (db *DB) checkFiles(pace Pace) error {
	if err := db.enter(); err != nil {
		return err
	}
	defer db.leave()
	if err := db.disk.syncManifest.verifyOwnFile(); err != nil {
		return db.failure.or(err)
	}
	if err := db.disk.syncManifest.verify(pace); err != nil {
		return db.failure.or(err)
	}
	tables, err := db.liveTables()
	if err != nil {
		return err
	}
	for _, name := range tables {
		err := db.tryRead(func() error { return db.checkTable(name, pace) })
		if errors.Is(err, fs.ErrNotExist) {
			if live, _ := db.liveTables(); !slices.Contains(live, name) {
				err = nil // a compaction has read it and removed it
			}
		}
		if err != nil {
			return fmt.Errorf("checking %q: %w", db.disk.path(name), err)
		}
		if err := db.usable(); err != nil {
			return err
		}
	}
	return nil
}

// liveTables returns the names of the table files that Pebble is using.
func (db *DB) liveTables() (names []string, err error) {
	err = db.read(func() error {
		levels, err := db.pebble.SSTables()
		for _, t := range slices.Concat(levels...) {
			names = append(names, t.BackingSSTNum.String()+".sst")
		}
		return err
	})
	return names, err
}

func (db *DB) checkTable(name string, pace Pace) error {
	f, err := db.disk.Open(name)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }() // an error fails the DB, and closing twice is harmless
	readable, err := sstable.NewSimpleReadable(pacedTable{f, pace})
	if err != nil {
		return err
	}
	r, err := sstable.NewReader(context.Background(), readable, db.options.MakeReaderOptions())
	if err != nil {
		return err
	}
	return errors.Join(r.ValidateBlockChecksums(), r.Close())
}

// pacedReader calls pace before each read.
type pacedReader struct {
	file io.ReaderAt
	pace Pace
}

func (r pacedReader) ReadAt(p []byte, off int64) (int, error) {
	if err := r.pace(len(p)); err != nil {
		return 0, err
	}
	return r.file.ReadAt(p, off)
}

// pacedTable is a table's file that is read as by a pacedReader.
type pacedTable struct {
	pebblevfs.File
	pace Pace
}

func (t pacedTable) ReadAt(p []byte, off int64) (int, error) {
	return pacedReader{t.File, t.pace}.ReadAt(p, off)
}
