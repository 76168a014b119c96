// Package sequence has the refusal that the engine and the client share for an append whose
// producer may have given no sequence.
package sequence

import (
	"fmt"

	"github.com/reel/reel/wire"
)

// MaybeMissing is the error for a repeat of sequence 0 by a producer that has used no other.
// To call that a duplicate would lose every append of a caller who left the sequence out.
func MaybeMissing(producer string) error {
	return fmt.Errorf("%w: producer %q has already stored sequence 0, and a repeat cannot be told from an append with no Sequence; count from 1",
		wire.ErrConflict, producer)
}
