package pulsar

import (
	"fmt"
	"time"

	"github.com/reel/reel/broker/internal/pulsar/entry"
	"github.com/reel/reel/broker/internal/pulsar/protocol"
	"github.com/reel/reel/wire"
)

// seek moves c's subscription, and sends its own answer. It holds group.control
// throughout, so that the consumers that the seek closes cannot subscribe again
// before it is over.
func (c *consumer) seek(cmd *protocol.Seek) error {
	g := c.group
	g.control.Lock()
	defer g.unlock()

	// This consumer's CLOSE_CONSUMER must go out together with the answer. Close its
	// feed now, or the engine would detach it and so send that early.
	c.mu.Lock()
	c.seeking = true
	c.mu.Unlock()
	c.takeFeed().close()
	to, err := c.target(cmd)
	if err == nil {
		err = c.conn.catalog.SeekPartition(c.conn.ctx, g.partition.target(g.name), to)
	}
	if err == nil {
		for _, other := range g.members() {
			if other != c {
				other.forceResubscribe(true).close()
			}
		}
	}

	// Clients resume only by subscribing again, even after a failure, and older
	// C++ ones hang if they start on that before the answer has come.
	c.mu.Lock()
	defer c.mu.Unlock()
	c.seeking = false
	c.markClosed(true)
	if err != nil {
		c.conn.out.send(&protocol.Error{Request: cmd.Request, Failure: failureOf(err)}, c.closeCommand())
	} else {
		c.conn.out.send(c.closeCommand(), &protocol.Success{Request: cmd.Request})
	}
	return nil
}

func (c *consumer) target(cmd *protocol.Seek) (wire.Position, error) {
	switch {
	case cmd.ID != nil:
		// The client that seeks drops the messages before its target in the target's batch.
		// Other consumers of the subscription would not, so seek exactly for them.
		exact := c.mode == wire.Shared || c.mode == wire.KeyShared
		return entry.Position(c.conn.ctx, c.group.partition.log, cmd.ID, exact)
	case cmd.Time.Set:
		return wire.AtTime(time.UnixMilli(cmd.Time.Value)), nil
	}
	return wire.Position{}, fmt.Errorf("%w seek: it names neither a message nor a time", wire.ErrInvalid)
}

func (c *consumer) lastID(cmd *protocol.LastID) error {
	ctx, g := c.conn.ctx, c.group
	info, err := c.sub.Describe(ctx)
	if err != nil {
		return err
	}
	// A reader compares this id with those of the messages that it gets. If it started
	// inside the last batch, it gets them one by one, each with an id of its own.
	last, err := entry.Last(ctx, g.partition.log, func(first wire.Offset) bool {
		return info.Floor <= first || info.Backlog == 0 || g.batches.wentWhole(first)
	})
	if err != nil {
		return err
	}
	if g.partition.OfPartition {
		last.Partition = protocol.Some(int32(g.partition.Partition))
	}
	c.conn.out.send(&protocol.LastIDReply{Request: cmd.Request, Last: last, AckedThrough: entry.Before(info.Floor)})
	return nil
}
