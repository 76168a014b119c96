package dispatch

import (
	"math/rand/v2"
	"testing"

	"github.com/reel/reel/wire"
)

func TestEveryOffsetFindsTheRouteOfItsRun(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		w := Window{Offsets: wire.Range{First: wire.Offset(random.IntN(1000))}}
		var want []uint64
		least, spread := random.IntN(2), 1<<random.IntN(8)
		for key := range random.Uint64N(40) {
			n := least + random.IntN(spread)
			w.AddRoutes(Route{key: key}, n)
			for range n {
				want = append(want, key)
			}
		}
		for i, key := range want {
			if got := w.route(w.Offsets.First + wire.Offset(i)).key; got != key {
				t.Fatalf("place %d of %v has the route %d", i, want, got)
			}
		}
	}
}
