package state

import (
	"fmt"
	"sync"

	"github.com/reel/reel/wire"
)

// failure holds the first error that stopped a DB.
//
// Pebble answers many disk errors by exiting, panicking on a goroutine of its own
// or retrying for ever, so [pebbleDisk] records them here and does not pass them
// on. Should Pebble give up all the same, it is wedged: its locks are in an
// unknown state, and it is abandoned instead of closed.
type failure struct {
	failed chan struct{} // closed once err is set
	err    error
	wedged chan struct{}

	mu     sync.Mutex // guards notify, and closing the channels
	notify func(error)
}

type failedError struct{ cause error }

func (e *failedError) Error() string   { return fmt.Sprintf("%v: %v", wire.ErrFailed, e.cause) }
func (e *failedError) Unwrap() []error { return []error{wire.ErrFailed, e.cause} }

func newFailure() *failure {
	return &failure{failed: make(chan struct{}), wedged: make(chan struct{})}
}

func hasFired(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (f *failure) happened() bool { return hasFired(f.failed) }

// or returns the failure if there is one, and otherwise err.
func (f *failure) or(err error) error {
	if f.happened() {
		return f.err
	}
	return err
}

// record makes cause the failure, unless it is nil or comes second.
func (f *failure) record(cause error) {
	if cause == nil {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.happened() {
		return
	}
	f.err = &failedError{cause}
	close(f.failed)
	if f.notify != nil {
		go f.notify(f.err)
	}
}

// watch has notify told of a failure to come, or returns one that has happened.
func (f *failure) watch(notify func(error)) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.notify = notify
	return f.or(nil)
}

func (f *failure) wedge(reason string) {
	f.record(fmt.Errorf("pebble gave up: %s", reason))
	f.mu.Lock()
	defer f.mu.Unlock()
	if !hasFired(f.wedged) {
		close(f.wedged)
	}
}

// contain makes a call on Pebble, and turns its panic into the failure.
func (f *failure) contain(call func() error) (err error) {
	defer func() {
		if r := recover(); r != nil {
			f.wedge(fmt.Sprint(r))
			err = f.err
		}
	}()
	return call()
}

// await is contain for a call that may reach Fatalf, or wait for a goroutine that
// has. Such a call never returns, so it is made on a goroutine that can be left behind.
func (f *failure) await(call func() error) error {
	if hasFired(f.wedged) {
		return f.err
	}
	done := make(chan error, 1)
	go func() { done <- f.contain(call) }()
	select {
	case err := <-done:
		return err
	case <-f.wedged:
		return f.err
	}
}
