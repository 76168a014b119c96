// Package checksum checks that what was received is what was sent, cheaply enough
// to run inside a measurement.
package checksum

import (
	"sync/atomic"

	"github.com/cespare/xxhash/v2"
)

// Sum is a checksum of a set of values that does not depend on their order.
// Losing, repeating or changing a value changes it.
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
