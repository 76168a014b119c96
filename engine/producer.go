package engine

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/reel/reel/internal/store"
)

// A producer that loses the answer to an append cannot know whether to send it again.
// So it numbers its batches, and the topic remembers the latest numbers of each
// producer, and answers a repeat with the offset of the original.

const (
	// recentBatches is how many of a producer's batches a topic remembers the offsets of.
	recentBatches = 64
	// producerExpiry is how long a topic remembers a producer that appends nothing.
	producerExpiry = 7 * 24 * time.Hour
)

// producers is what a topic remembers of the producers that number their batches.
// Topic.mu guards it.
type producers struct {
	byName  map[string]*store.Producer
	changed map[*store.Producer]string // since the last save, with their names
	swept   int64                      // when idle producers were last forgotten
}

// LastSequence returns the highest sequence stored for a producer. One that has
// appended nothing for seven days is forgotten.
func (topic *Topic) LastSequence(producer string) (uint64, bool) {
	t := topic.current()
	t.mu.Lock()
	defer t.mu.Unlock()
	if p := t.derived.producers.byName[producer]; p != nil {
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
	// The sequence was skipped. To call the batch a duplicate would silently lose it.
	return 0, false, fmt.Errorf("%w: producer %q has gone on to sequence %d without %d",
		ErrConflict, name, p.Recent[len(p.Recent)-1].Sequence, sequence)
}

// store remembers a producer's new batch, and forgets its oldest if need be.
func (ps *producers) store(name []byte, s store.StoredBatch, now int64) {
	p := ps.byName[string(name)]
	if p == nil {
		p = new(store.Producer)
		ps.byName[string(name)] = p
	} else if s.First <= p.Recent[len(p.Recent)-1].First {
		return // a replay of what a step of an unfinished save has recorded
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

// save adds the producers that have changed to steps. Once an hour it also forgets those
// that have been idle for producerExpiry.
func (ps *producers) save(steps *saveSteps, now int64) {
	for _, name := range slices.Sorted(maps.Values(ps.changed)) {
		steps.next().SetProducer(name, ps.byName[name])
	}
	clear(ps.changed)
	if now < addClamped(ps.swept, time.Hour) {
		return
	}
	ps.swept = now
	for name, p := range ps.byName {
		if now >= addClamped(p.Time, producerExpiry) {
			steps.next().SetProducer(name, nil)
			delete(ps.byName, name)
		}
	}
}
