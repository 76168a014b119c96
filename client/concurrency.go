package client

import (
	"context"
	"errors"
	"sync"
)

// inParallel runs f for 0 to n-1, a bounded number at a time, and joins the errors.
func inParallel(n int, f func(i int) error) error {
	if n == 1 {
		return f(0)
	}
	errs := make([]error, n)
	slots := make(chan struct{}, 256)
	var wg sync.WaitGroup
	for i := range n {
		slots <- struct{}{}
		wg.Go(func() {
			errs[i] = f(i)
			<-slots
		})
	}
	wg.Wait()
	return errors.Join(errs...)
}

// signal is a condition variable whose wait can be cancelled by a context. The
// caller's mutex guards it. It allocates nothing while nobody waits.
type signal struct{ changed chan struct{} }

// wait unlocks mu until the next broadcast, or until ctx ends.
func (s *signal) wait(ctx context.Context, mu *sync.Mutex) error {
	if s.changed == nil {
		s.changed = make(chan struct{})
	}
	changed := s.changed
	mu.Unlock()
	defer mu.Lock()
	select {
	case <-changed:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *signal) broadcast() {
	if s.changed != nil {
		close(s.changed)
		s.changed = nil
	}
}
