package pulsar

import (
	"cmp"
	"slices"
)

// The log takes a sequence at or below a producer's highest for a repeat, but
// Pulsar's clients do not always send in order: a delayed message overtakes a batch
// that is still filling, concurrent senders overtake each other, and batches by key
// interleave. To tell a late message from a repeat, the gateway remembers which ids
// a producer has skipped.

// maxGaps is how many of its latest gaps a producer may still fill.
const maxGaps = 8192

// sequenceGaps is the sequence ids that a producer has skipped since it attached.
type sequenceGaps struct {
	next uint64 // past every id so far
	open []gap  // rising
}

type gap struct{ first, end uint64 }

func (g *sequenceGaps) find(id uint64) (int, bool) {
	i, _ := slices.BinarySearchFunc(g.open, id, func(in gap, id uint64) int { return cmp.Compare(in.end-1, id) })
	return i, i < len(g.open) && g.open[i].first <= id
}

func (g *sequenceGaps) has(id uint64) bool {
	_, found := g.find(id)
	return found
}

// use notes that a message has had an id, which opens a gap below it or fills part
// of one.
func (g *sequenceGaps) use(id uint64) {
	if id >= g.next {
		if id > g.next {
			g.open = append(g.open, gap{g.next, id})
		}
		g.next = max(id, id+1)
	} else if i, found := g.find(id); found {
		parts := []gap{{g.open[i].first, id}, {id + 1, g.open[i].end}}
		g.open = slices.Replace(g.open, i, i+1, slices.DeleteFunc(parts, func(in gap) bool { return in.first == in.end })...)
	}
	if len(g.open) > maxGaps {
		g.open = g.open[1:]
	}
}
