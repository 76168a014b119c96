// Package env holds the file system, the clock and the scheduling that an engine
// runs on, so that Reel's own tests can replace them.
package env

import (
	"time"

	"github.com/reel/reel/internal/vfs"
)

// Env is what an engine runs on. The zero Env is this machine.
type Env struct {
	FS vfs.FS
	// Now is the wall clock, which may jump. Timeouts do not use it.
	Now func() time.Time
	// Inline turns off the work ahead of writers and of consumers, which is the only
	// disk access that no call and no timer causes.
	Inline bool
	// Gates lets a simulation choose the order in which goroutines run.
	Gates Gates
}

// Slot holds an Env. The engine's options embed one, under an unexported name.
type Slot struct{ host *Env }

func (s *Slot) slot() *Slot { return s }

// Set puts h in an engine's options.
func Set(options interface{ slot() *Slot }, h Env) { options.slot().host = &h }

// Get returns what Set put in s, with this machine's parts for any that are missing.
func Get(s Slot) Env {
	var h Env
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
