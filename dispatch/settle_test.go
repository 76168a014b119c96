package dispatch

import (
	"math"
	"testing"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/wire"
)

func TestPackRangesTakesOnlyRangesThatLieWhollyInTheFirstWord(t *testing.T) {
	r := func(first, end wire.Offset) wire.Range { return wire.Range{First: first, End: end} }
	for name, c := range map[string]struct {
		ranges []wire.Range
		bits   uint64
		n      int
	}{
		"scattered":   {[]wire.Range{r(66, 68), r(64, 65), r(127, 128), r(128, 129)}, 1<<63 | 0b1101, 3},
		"repeated":    {[]wire.Range{r(64, 65), r(64, 65)}, 1, 2},
		"reaching on": {[]wire.Range{r(64, 65), r(127, 129)}, 1, 1},
		"from before": {[]wire.Range{r(64, 65), r(63, 66)}, 1, 1},
		"endless":     {[]wire.Range{r(64, math.MaxUint64)}, 0, 0},
		"backwards":   {[]wire.Range{r(70, 65), r(64, 65)}, 0, 0},
	} {
		if word, n := packRanges(c.ranges); word != (cursor.Word{Base: 64, Bits: c.bits}) || n != c.n {
			t.Errorf("%s: got %d ranges as %+v", name, n, word)
		}
	}
}
