// Package seam is how Reel's own tests and its cluster reach under the engine,
// without the engine exporting anything for them.
package seam

import (
	"context"
	"time"

	"github.com/reel/reel/internal/commitlog"
	"github.com/reel/reel/internal/state"
	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

// Host is what an engine runs on. The zero Host is this machine.
type Host struct {
	FS vfs.FS
	// Now is the wall clock, which may jump. Timeouts do not use it.
	Now func() time.Time
	// Inline turns off the work ahead of writers and of consumers, which is the only
	// disk access that no call and no timer causes.
	Inline bool
	// Gates lets a simulation choose the order in which goroutines run.
	Gates Gates
}

// Slot holds a Host. The engine's options embed one, under an unexported name.
type Slot struct{ host *Host }

func (s *Slot) slot() *Slot { return s }

// Set puts h in an engine's options.
func Set(options interface{ slot() *Slot }, h Host) { options.slot().host = &h }

// Get returns what Set put in s, with this machine's parts for any that are missing.
func Get(s Slot) Host {
	var h Host
	if s.host != nil {
		h = *s.host
	}
	if h.FS == nil {
		h.FS = vfs.OS()
	}
	if h.Now == nil {
		h.Now = newClock().now
	}
	return h
}

// Journal commits everything that is durable about one topic: to the local disk,
// or to a quorum. The engine reads what is committed from the local log and
// rows. Methods other than Commit are as those of [commitlog.Log].
type Journal interface {
	Write(b wire.Batch, now int64) (first wire.Offset, err error)
	Wait(ctx context.Context, end wire.Offset) error
	Notify(end, first wire.Offset, done func(first wire.Offset, err error))
	Written() wire.Offset
	Committed() wire.Offset
	Sync() error
	Roll() error
	Trim(start wire.Offset) error
	// Commit applies c to the topic's rows, atomically and durably. After an
	// error that may or may not have happened, and the topic must be loaded anew.
	Commit(c *state.Change) error
}

// Local is the Journal of a topic that is on one disk.
type Local struct {
	*commitlog.Log
	Rows state.Topic
}

// Commit implements Journal.
func (l Local) Commit(c *state.Change) error { return l.Rows.Commit(c) }
