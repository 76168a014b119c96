package state

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs/atomicfs"

	"github.com/reel/reel/wire"
)

// pebbleFormat is the first whose log records how far it was synced and whose
// tables have a checksum on every part.
const pebbleFormat = pebble.FormatTableFormatV6

func (db *DB) openPebble(o Options) error {
	space, err := db.disk.fs.Space(db.disk.dir)
	if err != nil {
		return err
	}
	db.options = db.pebbleOptions(o, space.TotalBytes)
	var opened *pebble.DB
	err = db.failure.await(func() (err error) {
		err = prepareFormat(db.disk, o.ReadOnly)
		if err == nil {
			opened, err = pebble.Open(".", db.options)
		}
		return err
	})
	switch {
	case err == nil:
		db.pebble = opened
	case errors.Is(err, pebble.ErrDBDoesNotExist):
		err = fmt.Errorf("%w: %w", wire.ErrNotFound, err)
	case !errors.Is(err, wire.ErrUnsupported):
		err = asDamage(err)
	}
	return db.failure.or(err)
}

func (db *DB) pebbleOptions(o Options, volumeBytes int64) *pebble.Options {
	// Two logs and a flush can be on the disk at once, each the size of a
	// memtable, and they must fit in a small volume's reserve.
	memTableBytes := min(max(volumeBytes/64, 128<<10), 2<<20)
	log := pebbleLogger{o.Logger, db.failure}
	p := &pebble.Options{
		FS:                  db.disk,
		ReadOnly:            o.ReadOnly,
		FormatMajorVersion:  pebbleFormat,
		Logger:              log,
		Cleaner:             noRecycling{},
		CacheSize:           16 << 20, // the memtables count towards it
		MemTableSize:        uint64(memTableBytes),
		MaxManifestFileSize: memTableBytes / 2,
		MaxOpenFiles:        64,
		BytesPerSync:        math.MaxInt32, // a table is synced once, when it is finished

		// A writer that Pebble had stalled could not be woken after a failure, so
		// compactionThrottle does that job.
		L0StopWritesThreshold: math.MaxInt32,
		// The loader of table statistics retries an unreadable table in a loop that nothing can stop.
		DisableTableStats: true,

		EventListener: &pebble.EventListener{
			BackgroundError: func(err error) {
				// A table that is missing or ends early is damage too.
				if pebble.IsCorruptionError(err) || errors.Is(err, fs.ErrNotExist) || errors.Is(err, io.EOF) {
					err = asDamage(err)
				}
				db.failure.record(err)
			},
			DataCorruption: func(info pebble.DataCorruptionInfo) { log.Errorf("%s is damaged: %v", info.Path, info.Details) },
			FlushEnd:       func(pebble.FlushInfo) { db.throttle.flushed() },
			CompactionEnd:  func(pebble.CompactionInfo) { db.throttle.compacted() },
		},
	}
	p.Experimental.FileCacheShards = 1
	p.Experimental.CompactionScheduler = &compactionScheduler{failure: db.failure}
	p.EnsureDefaults()
	return p
}

// prepareFormat checks that Pebble will understand the directory, and not take a
// damaged one for a new one and clear it. It marks a new one with the pinned
// format, which Pebble would reach by a dozen synced steps from its oldest.
func prepareFormat(disk *pebbleDisk, readOnly bool) (err error) {
	names, _ := disk.List(".") // an error fails the DB
	hasData := slices.ContainsFunc(names, func(name string) bool { return isPebbleTable(name) || isPebbleLog(name) })
	hasManifest := slices.ContainsFunc(names, func(name string) bool { return strings.HasPrefix(name, "marker.manifest.") })
	if hasData && !hasManifest {
		return errors.New("the marker of the manifest is missing")
	}
	marker, format, err := atomicfs.LocateMarkerInListing(disk, ".", "format-version", names)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, marker.Close()) }()
	if v, err := strconv.ParseUint(format, 10, 64); err == nil && v > uint64(pebble.FormatNewest) {
		return fmt.Errorf("%w format %d of Pebble: a newer version of Reel wrote it", wire.ErrUnsupported, v)
	}
	if format == "" && !readOnly {
		return marker.Move(pebbleFormat.String())
	}
	return nil
}

// pebbleLogger passes Pebble's messages to slog, and turns a fatal one into the
// failure.
type pebbleLogger struct {
	log     *slog.Logger
	failure *failure
}

func (l pebbleLogger) Infof(format string, args ...any)  { l.logf(slog.LevelDebug, format, args) }
func (l pebbleLogger) Errorf(format string, args ...any) { l.logf(slog.LevelError, format, args) }

func (l pebbleLogger) logf(level slog.Level, format string, args []any) {
	if ctx := context.Background(); l.log.Enabled(ctx, level) {
		l.log.Log(ctx, level, "pebble", "detail", fmt.Sprintf(format, args...))
	}
}

// Fatalf parks its goroutine for good. If it returned, Pebble would report a
// failed commit as a success, and a panic on one of Pebble's goroutines would
// end the process.
func (l pebbleLogger) Fatalf(format string, args ...any) {
	l.failure.abandon(fmt.Sprintf(format, args...))
	select {}
}

// noRecycling deletes obsolete files. Pebble keeps old logs for reuse, at the
// cost of their space, unless its cleaner is an ArchiveCleaner or embeds one.
type noRecycling struct {
	deleting
	archiving
}

type (
	deleting  = pebble.DeleteCleaner
	archiving struct{ pebble.ArchiveCleaner } // a level deeper, so that the Clean of DeleteCleaner wins
)
