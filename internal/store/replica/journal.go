package replica

import (
	"context"

	"github.com/reel/reel/internal/store/commitlog"
	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

// Journal commits everything that is durable about one topic: to the local disk,
// or to a quorum. The engine reads what is committed from the local log and
// rows. Methods other than Commit are as those of [commitlog.Log].
type Journal interface {
	Write(b wire.Batch, now int64) (first wire.Offset, err error)
	Wait(ctx context.Context, end wire.Offset) error
	Notify(end, first wire.Offset, done func(first wire.Offset, err error))
	Written() wire.Offset
	Committed() wire.Offset
	Sync() error
	Roll() error
	Trim(start wire.Offset) error
	// Commit applies c to the topic's rows, atomically and durably. After an
	// error that may or may not have happened, and the topic must be loaded anew.
	Commit(c *state.Change) error
}

// Local is the Journal of a topic that is on one disk.
type Local struct {
	*commitlog.Log
	Rows state.Topic
}

// Commit implements Journal.
func (l Local) Commit(c *state.Change) error { return l.Rows.Commit(c) }
