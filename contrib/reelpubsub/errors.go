package reelpubsub

import (
	"errors"

	"gocloud.dev/gcerrors"

	"github.com/reel/reel/wire"
)

// errorCodes is searched in order. An unknown outcome comes first, since it wraps a
// cause whose own code would say that nothing was stored.
var errorCodes = []struct {
	err  error
	code gcerrors.ErrorCode
}{
	{wire.ErrUnknownOutcome, gcerrors.Unknown},
	{wire.ErrNotFound, gcerrors.NotFound},
	{wire.ErrInvalid, gcerrors.InvalidArgument},
	{wire.ErrTooLarge, gcerrors.InvalidArgument},
	{wire.ErrFull, gcerrors.ResourceExhausted},
	{wire.ErrDenied, gcerrors.PermissionDenied},
	{wire.ErrUnsupported, gcerrors.Unimplemented},
	{wire.ErrClosed, gcerrors.FailedPrecondition},
	{wire.ErrBusy, gcerrors.FailedPrecondition},
	{wire.ErrConflict, gcerrors.FailedPrecondition},
	{wire.ErrCorrupt, gcerrors.Internal},
	{wire.ErrFailed, gcerrors.Internal},
}

// errorMapper has the methods on errors that driver topics and subscriptions share.
type errorMapper struct{}

func (errorMapper) ErrorAs(err error, target any) bool { return errors.As(err, target) }

func (errorMapper) ErrorCode(err error) gcerrors.ErrorCode {
	for _, c := range errorCodes {
		if errors.Is(err, c.err) {
			return c.code
		}
	}
	return gcerrors.Unknown
}
