package client

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestAnOffsetSetAgreesWithAPlainOne(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	var s offsetSet
	var model [80]bool
	anyRange := func() Range {
		first := Offset(rng.IntN(70))
		return Range{First: first, End: first + 1 + Offset(rng.IntN(10))}
	}
	for step := range 5000 {
		r, adding := anyRange(), rng.IntN(2) == 0
		if adding {
			s.add(r)
		} else {
			s.remove(r)
		}
		for o := r.First; o < r.End; o++ {
			model[o] = adding
		}
		for _, asked := range []Range{anyRange(), allOffsets, {First: r.End, End: r.First}} {
			var want []Range
			for o := asked.First; o < min(asked.End, Offset(len(model))); o++ {
				if n := len(want); model[o] && n > 0 && want[n-1].End == o {
					want[n-1].End++
				} else if model[o] {
					want = append(want, Range{First: o, End: o + 1})
				}
			}
			if got := s.within(asked); !slices.Equal(got, want) {
				t.Fatalf("step %d: within %v are %v, want %v", step, asked, got, want)
			}
		}
	}
}
