package pulsar

import (
	"fmt"
	"time"

	"github.com/reel/reel/broker/internal/pulsar/entry"
	"github.com/reel/reel/broker/internal/pulsar/protocol"
	"github.com/reel/reel/wire"
)

// seek moves c's subscription, and sends its own answer. Holding control keeps
// the consumers that the seek dismisses from coming back before it is over.
func (c *consumer) seek(cmd *protocol.Seek) error {
	g := c.group
	g.control.Lock()
	defer g.unlock()

	// The seeker must hear nothing until the end, so the engine does not get to detach it.
	c.mu.Lock()
	c.seeking = true
	c.mu.Unlock()
	c.takeTap().close()
	to, err := c.target(cmd)
	if err == nil {
		_, err = c.conn.catalog.Seek(c.conn.ctx, g.partition.target(g.name), wire.SeekOptions{To: to})
	}
	if err == nil {
		for _, other := range g.members() {
			if other != c {
				other.dismiss(true).close()
			}
		}
	}

	// Clients resume only by subscribing again, even after a failure, and older
	// C++ ones hang if they start on that before the answer has come.
	c.mu.Lock()
	defer c.mu.Unlock()
	c.seeking = false
	c.depart(true)
	if err != nil {
		c.conn.out.send(&protocol.Error{Request: cmd.Request, Failure: failureOf(err)}, c.closure())
	} else {
		c.conn.out.send(c.closure(), &protocol.Success{Request: cmd.Request})
	}
	return nil
}

func (c *consumer) target(cmd *protocol.Seek) (wire.Position, error) {
	switch {
	case cmd.ID != nil:
		// A seeker drops the start of its target's batch itself. Those who share its
		// subscription would not.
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
	// A reader compares this with the ids that it gets, and those differ if it
	// started inside the last batch.
	last, err := entry.Last(ctx, g.partition.log, func(first wire.Offset) bool {
		return info.Floor <= first || info.Backlog == 0 || g.ledger.wentWhole(first)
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
