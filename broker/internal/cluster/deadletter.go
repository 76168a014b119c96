package cluster

import (
	"context"
	"fmt"
	"slices"

	"github.com/reel/reel/broker/internal/catalog"
	"github.com/reel/reel/broker/internal/cluster/raftgroup"
	storereplica "github.com/reel/reel/internal/store/replica"
	"github.com/reel/reel/wire"
)

// deadLetterRequest is a call on a dead-letter topic. With no field set it only asks
// what the topic holds.
type deadLetterRequest struct {
	// Store is a batch to queue.
	Store []byte `json:"store,omitempty"`
	// Sync is the term in which batches were queued, which must now be made durable.
	Sync uint64 `json:"sync,omitzero"`
	// Read asks for batches from an offset on.
	Read *wire.Offset `json:"read,omitempty"`
}

type deadLetterReply struct {
	Term        uint64     `json:"term"`
	Offsets     wire.Range `json:"offsets"`
	Incarnation uint64     `json:"incarnation"`
	Batches     []byte     `json:"batches,omitempty"`
}

func (r *deadLetterRequest) run(ctx context.Context, s *servedPartition) (reply deadLetterReply, err error) {
	reply = deadLetterReply{Term: s.term, Offsets: s.Topic().Offsets(), Incarnation: s.Incarnation()}
	switch {
	case r.Store != nil:
		var b wire.Batch
		if b, err = wire.ParseBatch(r.Store); err == nil {
			err = s.Store(ctx, b)
		}
	case r.Sync == s.term:
		err = s.Sync()
	case r.Sync != 0:
		err = fmt.Errorf("%w: the dead-letter topic has a new leader", wire.ErrUnknownOutcome)
	case r.Read != nil:
		err = s.Topic().ViewBatches(ctx, *r.Read, raftgroup.MaxMessageBytes, func(batches []byte) error {
			reply.Batches = slices.Clone(batches)
			return nil
		})
	}
	return reply, err
}

// deadLetters is a dead-letter topic, on whichever node leads its first partition.
type deadLetters struct {
	router    *router
	partition catalog.Partition
	opened    deadLetterReply
}

// openDeadLetters implements [storereplica.OpenDeadLetters].
func (r *router) openDeadLetters(ctx context.Context, topic string, create *wire.TopicOptions) (storereplica.DeadLetters, error) {
	n := r.member.node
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
	d := &deadLetters{router: r, partition: e.Partition(topic, 0)}
	d.opened, err = d.call(ctx, deadLetterRequest{})
	return d, err
}

func (d *deadLetters) call(ctx context.Context, r deadLetterRequest) (deadLetterReply, error) {
	res, err := d.router.callLeader(ctx, &call{Topic: d.partition.Topic, Group: d.partition.Group, DeadLetters: &r})
	return res.DeadLetters, err
}

func (d *deadLetters) Extent() (wire.Range, uint64) { return d.opened.Offsets, d.opened.Incarnation }

func (d *deadLetters) Store(ctx context.Context, b wire.Batch) error {
	_, err := d.call(ctx, deadLetterRequest{Store: b.Bytes()})
	return err
}

// Sync succeeds only in the term in which the topic was opened, and so only if
// every Store went to the same leader.
func (d *deadLetters) Sync(ctx context.Context) error {
	_, err := d.call(ctx, deadLetterRequest{Sync: d.opened.Term})
	return err
}

func (d *deadLetters) Read(ctx context.Context, from wire.Offset) ([]byte, error) {
	reply, err := d.call(ctx, deadLetterRequest{Read: &from})
	return reply.Batches, err
}
