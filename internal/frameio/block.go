package frameio

import (
	"math/bits"
	"sync"
	"sync/atomic"
)

// Block is a buffer from a pool. Its owner gives it back with Free.
type Block struct {
	B []byte
	// loan is set if B is a caller's memory, lent through [Outbox.Lend], and not the
	// pool's.
	loan *Loan
}

// Loan tracks bytes that were given to [Outbox.Lend], by counting the queued frames
// that refer to them. The zero Loan is ready for use.
type Loan struct{ frames atomic.Int32 }

// Out reports whether a queued frame still refers to the bytes, so that they must not
// change. If a connection has failed, that may stay true for ever.
func (l *Loan) Out() bool { return l.frames.Load() > 0 }

const (
	minBlockBits = 8
	// Larger blocks are left to the garbage collector, so that one rare frame does not
	// hold much memory for long.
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
