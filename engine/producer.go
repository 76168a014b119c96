package engine

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/reel/reel/internal/store"
)

const (
	// recentBatches is how many of a producer's batches a topic can still place.
	recentBatches = 64
	// producerLife is how long a topic remembers a producer that appends nothing.
	producerLife = 7 * 24 * time.Hour
)

// producers is what a topic knows of those that number their batches.
type producers struct {
	byName  map[string]*store.Producer
	changed map[*store.Producer]string
	swept   int64
}

// LastSequence returns the highest sequence stored for a producer. One that has
// appended nothing for seven days is forgotten.
func (t *Topic) LastSequence(producer string) (uint64, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p := t.producers.byName[producer]; p != nil {
		return p.Recent[len(p.Recent)-1].Sequence, true
	}
	return 0, false
}

// find says whether a batch has been stored, and where if that is still known.
func (ps *producers) find(name []byte, sequence uint64) (first Offset, stored bool, _ error) {
	p := ps.byName[string(name)]
	if p == nil || sequence > p.Recent[len(p.Recent)-1].Sequence {
		return 0, false, nil
	}
	i, found := slices.BinarySearchFunc(p.Recent, sequence, func(s store.StoredBatch, n uint64) int {
		return cmp.Compare(s.Sequence, n)
	})
	switch {
	case found:
		return p.Recent[i].First, true, nil
	case i == 0 && len(p.Recent) == recentBatches:
		return UnknownOffset, true, nil
	}
	// Calling it a duplicate would lose it in silence.
	return 0, false, fmt.Errorf("%w: producer %q has gone on to sequence %d without %d",
		ErrConflict, name, p.Recent[len(p.Recent)-1].Sequence, sequence)
}

func (ps *producers) store(name []byte, s store.StoredBatch, now int64) {
	p := ps.byName[string(name)]
	if p == nil {
		p = new(store.Producer)
		ps.byName[string(name)] = p
	}
	if len(p.Recent) == recentBatches {
		p.Recent = slices.Delete(p.Recent, 0, 1)
	}
	p.Recent, p.Time = append(p.Recent, s), now
	if _, ok := ps.changed[p]; !ok {
		if ps.changed == nil {
			ps.changed = make(map[*store.Producer]string)
		}
		ps.changed[p] = string(name)
	}
}

func (ps *producers) save(c *store.Change, now int64) {
	for _, name := range slices.Sorted(maps.Values(ps.changed)) {
		c.SetProducer(name, ps.byName[name])
	}
	clear(ps.changed)
	if now < later(ps.swept, time.Hour) {
		return
	}
	ps.swept = now
	for name, p := range ps.byName {
		if now >= later(p.Time, producerLife) {
			c.SetProducer(name, nil)
			delete(ps.byName, name)
		}
	}
}
