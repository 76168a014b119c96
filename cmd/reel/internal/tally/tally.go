// Package tally checks that what was received is what was sent, cheaply enough
// to run inside a measurement.
package tally

import (
	"sync/atomic"

	"github.com/cespare/xxhash/v2"
)

// Sum stands for some values, whatever their order. One that is lost, doubled or
// changed gives another Sum.
type Sum struct{ Count, Hash uint64 }

// Add adds a value.
func (s *Sum) Add(value []byte) { s.Count, s.Hash = s.Count+1, s.Hash+xxhash.Sum64(value) }

// Total is a Sum that goroutines share.
type Total struct{ count, hash atomic.Uint64 }

// Add adds s, and returns the new count.
func (t *Total) Add(s Sum) uint64 {
	t.hash.Add(s.Hash)
	return t.count.Add(s.Count)
}

// Sum returns what has been added.
func (t *Total) Sum() Sum { return Sum{Count: t.count.Load(), Hash: t.hash.Load()} }
