package wire

import (
	"errors"
	"slices"
)

// Fault is an error in the form in which it crosses a connection. [errors.Is]
// and [errors.As] find in it what they found in the error that it was made from.
type Fault struct {
	// Message is the error's text.
	Message string `json:"message"`
	// Codes name the sentinels that the error matches. Unknown ones are ignored.
	Codes []string `json:"codes,omitempty"`
	// Damage is the [DamageError] that the error wraps, if any.
	Damage *DamageError `json:"damage,omitempty"`
	// Eviction is the [EvictionError] that the error wraps, if any.
	Eviction *EvictionError `json:"eviction,omitempty"`
	// NotLeader is the [NotLeaderError] that the error wraps, if any.
	NotLeader *NotLeaderError `json:"not_leader,omitempty"`
	// Untouched says that the broker turned the request away before it began, so
	// that it is safe to repeat, whatever it was.
	Untouched bool `json:"untouched,omitzero"`
}

var faultCodes = []struct {
	code     string
	sentinel error
}{
	{"closed", ErrClosed},
	{"locked", ErrLocked},
	{"stale-epoch", ErrStaleEpoch},
	{"out-of-range", ErrOutOfRange},
	{"too-large", ErrTooLarge},
	{"full", ErrFull},
	{"busy", ErrBusy},
	{"conflict", ErrConflict},
	{"not-found", ErrNotFound},
	{"corrupt", ErrCorrupt},
	{"failed", ErrFailed},
	{"unknown-outcome", ErrUnknownOutcome},
	{"invalid", ErrInvalid},
	{"unsupported", ErrUnsupported},
	{"denied", ErrDenied},
	{"not-leader", ErrNotLeader},
	{"unavailable", ErrUnavailable},
}

// NewFault returns the Fault for err, or nil for nil.
func NewFault(err error) *Fault {
	if err == nil {
		return nil
	}
	f := &Fault{Message: err.Error()}
	for _, c := range faultCodes {
		if errors.Is(err, c.sentinel) {
			f.Codes = append(f.Codes, c.code)
		}
	}
	f.Damage, _ = errors.AsType[*DamageError](err)
	f.Eviction, _ = errors.AsType[*EvictionError](err)
	f.NotLeader, _ = errors.AsType[*NotLeaderError](err)
	if inner, ok := err.(*Fault); ok { //nolint:errorlint // an error that wraps a refusal may come from a call that had other effects
		f.Untouched = inner.Untouched
	}
	return f
}

func (f *Fault) Error() string { return f.Message }

// Unwrap returns the details and the sentinels that f carries.
func (f *Fault) Unwrap() []error {
	var errs []error
	if f.Damage != nil {
		errs = append(errs, f.Damage)
	}
	if f.Eviction != nil {
		errs = append(errs, f.Eviction)
	}
	if f.NotLeader != nil {
		errs = append(errs, f.NotLeader)
	}
	for _, c := range faultCodes {
		if slices.Contains(f.Codes, c.code) {
			errs = append(errs, c.sentinel)
		}
	}
	return errs
}
