package store

import (
	"github.com/reel/reel/internal/store/commitlog"
	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

// Run is committed batches that lie end to end in memory that the store owns.
// Reading a log copies nothing, so the reader pins that memory while it uses it.
type Run struct {
	// Bytes is read-only. It may be touched only while the run is pinned, and only
	// inside [Guard].
	Bytes   []byte
	Offsets wire.Range
	// Flags has every flag that one of the batches has.
	Flags wire.Flags

	pin commitlog.Run
}

// Retain pins the run again, even after Release. It reports false if the store has
// taken the memory back, and the batches must then be read again.
func (r *Run) Retain() bool { return r.pin.Retain() }

// Release gives up one pin. It does nothing to the zero Run.
func (r *Run) Release() { r.pin.Release() }

// SharesMemory reports whether the store takes back the memory of both runs at once.
func (r *Run) SharesMemory(other *Run) bool { return r.pin.SameMapping(other.pin) }

// Guard runs f, which may touch the bytes of a pinned [Run] on this goroutine. Those
// are mapped from a file, so a failing disk or a truncated file makes the access
// fault. Guard returns that as an error, where it would otherwise crash the process.
func Guard(f func() error) error { return vfs.Guard(f) }
