// Package frameio moves the native protocol's frames over a connection, for
// both the client and the broker. An idle connection holds one small buffer.
package frameio

import (
	"math/bits"
	"sync"
	"sync/atomic"
)

// Block is pooled memory.
type Block struct {
	B []byte
	// loan is set if B is somebody else's.
	loan *Loan
}

// Loan counts the frames that refer to some bytes, and have yet to be written.
type Loan struct{ frames atomic.Int32 }

// Out reports whether the bytes must still be left alone. That may be for ever, if
// a connection has failed.
func (l *Loan) Out() bool { return l.frames.Load() > 0 }

const (
	minBlockBits = 8
	// Larger blocks are left to the collector, lest one rare frame be kept for long.
	maxBlockBits = 22
)

// pools[i] holds blocks of 1<<i bytes.
var pools [maxBlockBits + 1]sync.Pool

// NewBlock returns a block of n bytes, of any content.
func NewBlock(n int) *Block {
	class := bits.Len(uint(max(n, 1<<minBlockBits) - 1))
	if class > maxBlockBits {
		return &Block{B: make([]byte, n)}
	}
	if b, ok := pools[class].Get().(*Block); ok {
		b.B = b.B[:n]
		return b
	}
	return &Block{B: make([]byte, n, 1<<class)}
}

// Free gives the block back. Nothing may refer to its bytes afterwards.
func (b *Block) Free() {
	if b.loan != nil {
		b.loan.frames.Add(-1)
	} else if class := bits.Len(uint(cap(b.B))) - 1; minBlockBits <= class && class <= maxBlockBits {
		pools[class].Put(b)
	}
}
