package client

import (
	"context"
	"errors"
	"sync"

	"github.com/reel/reel/internal/cond"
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

// signal is a [cond.Signal].
type signal struct{ cond.Signal }

func (s *signal) wait(ctx context.Context, mu *sync.Mutex) error { return s.Wait(ctx, mu) }
func (s *signal) broadcast()                                     { s.Broadcast() }
