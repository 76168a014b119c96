package pulsar

import (
	"cmp"
	"context"
	"fmt"

	"github.com/reel/reel/broker/internal/pulsar/entry"
	"github.com/reel/reel/broker/internal/pulsar/protocol"
	"github.com/reel/reel/broker/internal/pulsar/registry"
	"github.com/reel/reel/wire"
)

var errNotHeld = fmt.Errorf("%w ack: the message has not been sent to this consumer since it last subscribed", wire.ErrInvalid)

func (c *conn) ack(cmd *protocol.Ack) {
	consumer := c.consumers.get(cmd.Consumer)
	var err error
	if consumer == nil {
		err = noConsumer(cmd.Consumer)
	} else if err = consumer.ack(cmd); consumer.group.ledger.overgrown() {
		c.tasks.run(unordered, func() { consumer.group.ledger.prune(context.WithoutCancel(c.ctx), consumer.sub) })
	}
	if !cmd.Request.Set {
		return
	}
	reply := &protocol.AckReply{Consumer: cmd.Consumer, Request: cmd.Request.Value} // cmd may be large, and is not kept
	c.answer(func() protocol.Command {
		if err == nil {
			err = consumer.sub.Sync(c.ctx)
		}
		reply.Failure = failureOf(err)
		return reply
	})
}

func (c *consumer) ack(cmd *protocol.Ack) error {
	c.mu.Lock()
	t := c.tap
	var sent wire.Offset
	if t != nil {
		sent = t.sent
	}
	c.mu.Unlock()
	switch {
	case cmd.TxnLow.Set || cmd.TxnHigh.Set:
		return registry.ErrTransactions
	case t == nil:
		return errNotHeld
	case cmd.Type == protocol.Cumulative:
		return c.ackThrough(t, sent, cmd.IDs)
	}
	if cmd.Fault.Set && !c.faulted {
		c.faulted = true
		c.conn.logger.Warn("a consumer has begun to discard entries that it cannot read",
			"topic", c.group.partition.Topic, "subscription", c.group.name, "fault", cmd.Fault.Value)
	}
	var refused error
	var covered coverage
	var singles []wire.Range
	for _, id := range cmd.IDs {
		// Acks carry no epoch. This, and the engine's record of what each feed was
		// given, are the fence against those from before a seek.
		first, ok := entry.Offset(&id)
		if !ok || first >= sent {
			refused = errNotHeld
			continue
		}
		if covered = c.group.ledger.covers(covered.offsets, first, id.AckSet); !covered.listed {
			singles = append(singles, covered.offsets...)
		} else if err := t.feed.Ack(t.feed.Epoch(), covered.offsets...); err != nil {
			refused = err
		} else {
			c.group.ledger.record(first, id.AckSet)
		}
	}
	return cmp.Or(t.feed.Ack(t.feed.Epoch(), singles...), refused)
}

func (c *consumer) ackThrough(t *tap, sent wire.Offset, ids []protocol.MessageID) error {
	if c.mode == wire.Shared || c.mode == wire.KeyShared || len(ids) != 1 {
		return fmt.Errorf("%w cumulative ack: it takes one id, on an Exclusive or Failover subscription", wire.ErrInvalid)
	}
	first, ok := entry.Offset(&ids[0])
	if !ok {
		return nil // the entry before the first
	}
	epoch := t.feed.Epoch()
	if first >= sent {
		// After a reconnect, the client will hide what it has acked and never ack it
		// again. Where there has been no seek, the ack can wait for the message.
		if epoch == 1 && first < c.group.partition.log.Offsets().End {
			floor := c.group.ledger.covers(nil, first, ids[0].AckSet).floor
			c.mu.Lock()
			t.ackedAhead = max(t.ackedAhead, floor)
			c.conn.out.schedule(c)
			c.mu.Unlock()
		}
		return errNotHeld
	}
	if floor := c.group.ledger.covers(nil, first, ids[0].AckSet).floor; floor > 0 {
		if err := t.feed.AckThrough(epoch, wire.AnyPass, floor-1); err != nil {
			return err
		}
	}
	c.group.ledger.record(first, ids[0].AckSet)
	return nil
}

func (c *conn) redeliver(cmd *protocol.Redeliver) {
	consumer := c.consumers.get(cmd.Consumer)
	if consumer == nil {
		return
	}
	if len(cmd.IDs) == 0 {
		c.tasks.run(ofConsumer(cmd.Consumer), func() { consumer.rewind(cmd.Epoch) })
		return
	}
	var ranges []wire.Range
	consumer.mu.Lock()
	t := consumer.tap
	for i := 0; t != nil && i < len(cmd.IDs); i++ {
		if first, ok := entry.Offset(&cmd.IDs[i]); ok && first < t.sent {
			ranges = append(ranges, consumer.group.ledger.extent(first))
		}
	}
	consumer.mu.Unlock()
	if len(ranges) > 0 {
		_ = t.feed.Nack(t.feed.Epoch(), wire.AnyPass, 0, ranges...) // if the feed has ended, they come again anyway
	}
}

// rewind has all that c holds sent again. A new feed does that in order, with no
// delivery of the old one still on its way. It costs no attempt, since most of
// those messages were only in the client's queue.
func (c *consumer) rewind(epoch protocol.Optional[uint64]) {
	c.group.control.Lock()
	defer c.group.unlock()
	t := c.takeTap()
	c.mu.Lock()
	if epoch.Set {
		c.clientEpoch = epoch
	}
	c.mu.Unlock()
	if t != nil {
		t.close()
		c.retap()
	}
}
