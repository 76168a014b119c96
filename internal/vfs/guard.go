package vfs

import (
	"errors"
	"fmt"
	"runtime"
	"runtime/debug"
)

// Touching a mapped page raises a signal if its file was truncated or its disk fails,
// and Go ends the process for that. A library must return an error instead.

// ErrFault means that a mapped page could not be read or written.
var ErrFault = errors.New("fault in a mapped file: it was truncated, or its disk is full or failing")

// Guard runs f and returns its error. If f faults on a mapping, its deferred
// calls run and Guard returns [ErrFault]. Any other panic goes on, a nil
// dereference included. Only the calling goroutine is guarded.
func Guard(f func() error) (err error) {
	before := debug.SetPanicOnFault(true)
	returned := false
	defer func() {
		debug.SetPanicOnFault(before)
		if !returned {
			err = faultError(recover())
		}
	}()
	err = f()
	returned = true
	return err
}

// fault is how the runtime reports a bad address. A nil dereference has no Addr.
type fault interface {
	runtime.Error
	Addr() uintptr
}

// faultError returns the error for a recovered fault, and panics again with anything
// else.
func faultError(recovered any) error {
	switch r := recovered.(type) {
	case nil: // runtime.Goexit, which goes on by itself
		return nil
	case fault:
		return fmt.Errorf("%w (address %#x)", ErrFault, r.Addr())
	default:
		panic(r)
	}
}
