package cluster

import (
	"context"
	"fmt"
	"slices"

	"github.com/reel/reel/broker/internal/catalog"
	storereplica "github.com/reel/reel/internal/store/replica"
	"github.com/reel/reel/wire"
)

// lettersRequest is a call on a dead-letter topic. With no field set it only asks
// what the topic holds.
type lettersRequest struct {
	// Store is a batch to queue.
	Store []byte `json:"store,omitempty"`
	// Sync is the term in which batches were queued, which must now be made durable.
	Sync uint64 `json:"sync,omitzero"`
	// Read asks for batches from an offset on.
	Read *wire.Offset `json:"read,omitempty"`
}

type lettersReply struct {
	Term        uint64     `json:"term"`
	Offsets     wire.Range `json:"offsets"`
	Incarnation uint64     `json:"incarnation"`
	Batches     []byte     `json:"batches,omitempty"`
}

func (r *lettersRequest) run(ctx context.Context, reign *reign) (reply lettersReply, err error) {
	reply = lettersReply{Term: reign.term, Offsets: reign.topic.Offsets(), Incarnation: reign.served.Incarnation()}
	switch {
	case r.Store != nil:
		var b wire.Batch
		if b, err = wire.ParseBatch(r.Store); err == nil {
			err = reign.served.Store(ctx, b)
		}
	case r.Sync == reign.term:
		err = reign.served.Sync()
	case r.Sync != 0:
		err = fmt.Errorf("%w: the dead-letter topic has a new leader", wire.ErrUnknownOutcome)
	case r.Read != nil:
		err = reign.topic.ViewBatches(ctx, *r.Read, maxMessageBytes, func(batches []byte) error {
			reply.Batches = slices.Clone(batches)
			return nil
		})
	}
	return reply, err
}

// deadLetters is a dead-letter topic, on whichever node leads its first partition.
type deadLetters struct {
	node      *Node
	partition catalog.Partition
	opened    lettersReply
}

func (n *Node) openDeadLetters(ctx context.Context, topic string, create *wire.TopicOptions) (storereplica.DeadLetters, error) {
	var err error
	if n.Lookup(topic) == nil && create != nil {
		_, _, err = n.catalog.CreateTopic(ctx, topic, wire.Layout{}, *create)
	} else if create == nil {
		err = n.Refresh(ctx)
	}
	e := n.Lookup(topic)
	if e == nil {
		if err == nil {
			err = fmt.Errorf("topic %q: %w", topic, wire.ErrNotFound)
		}
		return nil, err
	}
	d := &deadLetters{node: n, partition: e.Partition(topic, 0)}
	d.opened, err = d.call(ctx, lettersRequest{})
	return d, err
}

func (d *deadLetters) call(ctx context.Context, r lettersRequest) (lettersReply, error) {
	res, err := d.node.call(ctx, &call{Topic: d.partition.Topic, Group: d.partition.Group, Letters: &r})
	return res.Letters, err
}

func (d *deadLetters) Extent() (wire.Range, uint64) { return d.opened.Offsets, d.opened.Incarnation }

func (d *deadLetters) Store(ctx context.Context, b wire.Batch) error {
	_, err := d.call(ctx, lettersRequest{Store: b.Bytes()})
	return err
}

// Sync succeeds only in the term in which the topic was opened, and so only if
// every Store went to the same leader.
func (d *deadLetters) Sync(ctx context.Context) error {
	_, err := d.call(ctx, lettersRequest{Sync: d.opened.Term})
	return err
}

func (d *deadLetters) Read(ctx context.Context, from wire.Offset) ([]byte, error) {
	reply, err := d.call(ctx, lettersRequest{Read: &from})
	return reply.Batches, err
}
