package work

import (
	"context"
	"slices"
)

// Contexts is the handlers' contexts that a consumer must cancel when its receipts stop
// counting. The consumer's lock guards it. The zero value is empty.
type Contexts struct{ live []cancellable }

type cancellable struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
}

// New returns a child of parent that the next Cancel ends.
func (cs *Contexts) New(parent context.Context) context.Context {
	cs.live = slices.DeleteFunc(cs.live, func(c cancellable) bool { return c.ctx.Err() != nil })
	ctx, cancel := context.WithCancelCause(parent)
	cs.live = append(cs.live, cancellable{ctx, cancel})
	return ctx
}

// Cancel ends all the contexts with cause.
func (cs *Contexts) Cancel(cause error) {
	for _, c := range cs.live {
		c.cancel(cause)
	}
	cs.live = nil
}

// Cancelled returns a child of parent that has already ended with cause.
func Cancelled(parent context.Context, cause error) context.Context {
	ctx, cancel := context.WithCancelCause(parent)
	cancel(cause)
	return ctx
}
