package wire

import (
	"errors"
	"fmt"
)

// Errors are wrapped with their details, so test for them with [errors.Is].
var (
	// ErrClosed means that the engine, connection or consumer has been closed.
	ErrClosed = errors.New("closed")
	// ErrLocked means that the directory is open elsewhere.
	ErrLocked = errors.New("directory is in use")
	// ErrStaleEpoch means that a receipt or a condition is from before a seek.
	ErrStaleEpoch = errors.New("stale epoch")
	// ErrOutOfRange means that the log does not hold an offset.
	ErrOutOfRange = errors.New("out of range")
	// ErrTooLarge means that input is past a limit.
	ErrTooLarge = errors.New("too large")
	// ErrFull means that a topic's size limit or the disk leaves no room.
	ErrFull = errors.New("full")
	// ErrBusy means that a consumer is in the way.
	ErrBusy = errors.New("busy")
	// ErrConflict means that a request contradicts what is stored.
	ErrConflict = errors.New("conflict")
	// ErrNotFound means that the thing named does not exist.
	ErrNotFound = errors.New("not found")
	// ErrCorrupt means that bytes fail their checksum or cannot be decoded.
	ErrCorrupt = errors.New("corrupt data")
	// ErrFailed means that a disk error has stopped a topic or the engine, until it has reloaded.
	ErrFailed = errors.New("storage failed")
	// ErrUnknownOutcome means that a write may or may not have taken effect.
	ErrUnknownOutcome = errors.New("outcome unknown")
	// ErrInvalid means that a name, an option or a record is malformed.
	ErrInvalid = errors.New("invalid")
	// ErrUnsupported means that a format or feature is unknown to one side.
	ErrUnsupported = errors.New("unsupported")
)

// DamageError reports stored messages that cannot be read. Those from
// Offsets.End on can be reached by a seek or a read. It matches [ErrCorrupt].
type DamageError struct {
	// File is the file that has the damage.
	File string `json:"file"`
	// Offsets is the messages that cannot be read.
	Offsets Range `json:"offsets"`
	// At is the position in File of the first bad batch.
	At int64 `json:"at"`
	// Reason says what is wrong with the bytes there.
	Reason string `json:"reason"`
}

func (e *DamageError) Error() string {
	return fmt.Sprintf("%v: offsets %v, at byte %d of %q: %s", ErrCorrupt, e.Offsets, e.At, e.File, e.Reason)
}

// Unwrap returns [ErrCorrupt].
func (e *DamageError) Unwrap() error { return ErrCorrupt }

// EvictionError tells a consumer that a topic's size limit removed messages
// which its subscription had not acked. It is a notice: the next receive call
// goes on after them. It matches [ErrOutOfRange].
type EvictionError struct {
	// Partition is the partition that lost the messages.
	Partition int `json:"partition"`
	// Lost spans the removed messages. Some within it may have been acked.
	Lost Range `json:"lost"`
}

func (e *EvictionError) Error() string {
	return fmt.Sprintf("offsets %v were evicted before all of them were acked", e.Lost)
}

// Unwrap returns [ErrOutOfRange].
func (e *EvictionError) Unwrap() error { return ErrOutOfRange }
