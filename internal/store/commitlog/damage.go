package commitlog

import (
	"errors"
	"strings"
	"syscall"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

// isUnreadable reports whether err says that the disk cannot give back some bytes, as
// opposed to a passing trouble such as a lack of descriptors.
func isUnreadable(err error) bool {
	return errors.Is(err, vfs.ErrFault) || errors.Is(err, syscall.EIO)
}

// reasonOf returns the text of err for a message that names the kind of error itself.
func reasonOf(err error) string { return strings.TrimPrefix(err.Error(), wire.ErrCorrupt.Error()+": ") }

// damage describes an extent that is corrupt.
func (w *walker) damage(p *extent) wire.DamageError {
	return wire.DamageError{File: w.segment.path(logSuffix), Offsets: p.offsets(), At: int64(p.from.pos), Reason: reasonOf(p.corruption)}
}

// unreadableDamage describes a failure to read s somewhere between at and the offset end.
func unreadableDamage(s *segment, at boundary, end wire.Offset, err error) wire.DamageError {
	offsets := wire.Range{First: at.offset, End: max(at.offset, end)}
	return wire.DamageError{File: s.path(logSuffix), Offsets: offsets, At: int64(at.pos), Reason: err.Error()}
}

// met tells the log's owner of an extent that is corrupt.
func (w *walker) met(p *extent) {
	if w.watcher != nil {
		w.watcher.reportDamage(w.segment, w.damage(p))
	}
}

// reportDamage calls OnDamage, unless the log itself may have removed or cut the file.
// The caller holds no lock.
func (sl *segmentList) reportDamage(s *segment, damage wire.DamageError) {
	if sl.onDamage != nil && !sl.closed.Load() && !s.dropped.Load() {
		sl.onDamage(damage)
	}
}

// reportUnreadable is reportDamage for an error, which may be of any kind, of a read
// between at and the offset end.
func (sl *segmentList) reportUnreadable(s *segment, at boundary, end wire.Offset, err error) {
	if isUnreadable(err) {
		sl.reportDamage(s, unreadableDamage(s, at, end, err))
	}
}
