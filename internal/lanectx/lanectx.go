// Package lanectx carries a lane in a context. The engine and the client share its key,
// so a lane passes from a handler of either to an append of the other.
package lanectx

import "context"

type key struct{}

// With returns a context that carries lane.
func With(ctx context.Context, lane string) context.Context {
	return context.WithValue(ctx, key{}, lane)
}

// From returns the lane that ctx carries, or "".
func From(ctx context.Context) string {
	lane, _ := ctx.Value(key{}).(string)
	return lane
}
