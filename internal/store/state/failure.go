package state

import (
	"fmt"
	"sync"

	"github.com/reel/reel/wire"
)

// Pebble answers many disk errors by exiting, panicking on a goroutine of its own or
// retrying for ever, and a library may do none of those in its user's process. So
// [pebbleDisk] records disk errors here and does not pass them on. Should Pebble panic
// or call Fatalf all the same, its locks are in an unknown state, and it is abandoned
// instead of closed.

// failure holds the first error that stopped a DB. It is safe for concurrent use.
type failure struct {
	failed    chan struct{} // closed once err is set
	err       error
	abandoned chan struct{} // closed once Pebble must not be called or waited for

	mu     sync.Mutex // guards notify, and closing the channels
	notify func(error)
}

// failedError matches both [wire.ErrFailed] and its cause.
type failedError struct{ cause error }

func (e *failedError) Error() string   { return fmt.Sprintf("%v: %v", wire.ErrFailed, e.cause) }
func (e *failedError) Unwrap() []error { return []error{wire.ErrFailed, e.cause} }

func newFailure() *failure {
	return &failure{failed: make(chan struct{}), abandoned: make(chan struct{})}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (f *failure) happened() bool { return isClosed(f.failed) }

// or returns the failure if there is one, and otherwise err.
func (f *failure) or(err error) error {
	if f.happened() {
		return f.err
	}
	return err
}

// record makes cause the failure, unless it is nil or there is a failure already.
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

// watch arranges for notify to be called on a later failure. If there is one already,
// it returns that instead.
func (f *failure) watch(notify func(error)) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.notify = notify
	return f.or(nil)
}

// abandon fails the DB, and releases those who wait for a call on Pebble that may never
// return.
func (f *failure) abandon(reason string) {
	f.record(fmt.Errorf("pebble gave up: %s", reason))
	f.mu.Lock()
	defer f.mu.Unlock()
	if !isClosed(f.abandoned) {
		close(f.abandoned)
	}
}

// catchPanic makes a call on Pebble, and turns its panic into the failure.
func (f *failure) catchPanic(call func() error) (err error) {
	defer func() {
		if r := recover(); r != nil {
			f.abandon(fmt.Sprint(r))
			err = f.err
		}
	}()
	return call()
}

// await is catchPanic for a call that may reach Fatalf, or wait for a goroutine that
// has. Such a call never returns, so it is made on a goroutine that can be left behind.
func (f *failure) await(call func() error) error {
	if isClosed(f.abandoned) {
		return f.err
	}
	done := make(chan error, 1)
	go func() { done <- f.catchPanic(call) }()
	select {
	case err := <-done:
		return err
	case <-f.abandoned:
		return f.err
	}
}
