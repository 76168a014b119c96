package catalog

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/reel/reel/engine"
	"github.com/reel/reel/wire"
)

// op names an operation. The names travel between nodes, so they never change.
type op string

const (
	opTopicStats     op = "topic-stats"
	opConfigureTopic op = "configure-topic"
	opTemplate       op = "template"
	opImitate        op = "imitate"
	opList           op = "list"
	opSubscribe      op = "subscribe"
	opConfigure      op = "configure"
	opDelete         op = "delete"
	opPause          op = "pause"
	opResume         op = "resume"
	opStats          op = "stats"
	opDescribe       op = "describe"
	opSeek           op = "seek"
	opHistory        op = "history"
	opSkip           op = "skip"
	opRedrive        op = "redrive"
	opSetLane        op = "set-lane"
	opPromote        op = "promote"
	opRetire         op = "retire"
)

// Request is an operation on one partition, in a form that can be sent to its leader.
type Request struct {
	Op                  op                       `json:"op"`
	Subscription        string                   `json:"subscription,omitzero"`
	Lane                string                   `json:"lane,omitzero"`
	TopicOptions        wire.TopicOptions        `json:"topic_options,omitzero"`
	SubscriptionOptions wire.SubscriptionOptions `json:"subscription_options,omitzero"`
	LaneOptions         wire.LaneOptions         `json:"lane_options,omitzero"`
	Disposal            wire.Disposal            `json:"disposal,omitzero"`
	Seek                wire.SeekOptions         `json:"seek,omitzero"`
	Range               wire.Range               `json:"range,omitzero"`
	Template            *template                `json:"template,omitzero"`
	Earlier             *template                `json:"earlier,omitzero"`
}

// Reply is the outcome of a [Request].
type Reply struct {
	Partition int `json:"-"`
	// Absent says that the partition lacks the subscription.
	Absent     bool                  `json:"absent,omitzero"`
	TopicStats wire.TopicStats       `json:"topic_stats,omitzero"`
	Names      []string              `json:"names,omitzero"`
	Info       wire.SubscriptionInfo `json:"info,omitzero"`
	Seek       wire.SeekResult       `json:"seek,omitzero"`
	History    []wire.SeekRecord     `json:"history,omitzero"`
	Moved      int                   `json:"moved,omitzero"`
	Template   *template             `json:"template,omitzero"`
}

// Repeatable reports whether running r twice does no more than running it once.
func (r *Request) Repeatable() bool {
	switch r.Op {
	case opSeek:
		return r.Seek.DryRun
	case opRedrive, opPromote, opDelete:
		return false
	default:
		return true
	}
}

// checkOffsets refuses a request that names offsets, unless it is for one partition.
func (r *Request) checkOffsets(topic string, partitions int) error {
	_, seeks := r.Seek.To.Offset()
	_, starts := r.SubscriptionOptions.Start.Offset()
	if partitions > 1 && (seeks || starts || r.Op == opSkip) {
		return fmt.Errorf("%w position: each partition of topic %q has its own offsets, so name one partition, or give a time", wire.ErrInvalid, topic)
	}
	return nil
}

// Run carries r out on t, which is partition p on its leader. A seek first waits
// for seekableAt.
func (r *Request) Run(ctx context.Context, p Partition, t *engine.Topic, seekableAt time.Time) (reply Reply, err error) {
	switch r.Op {
	case opTopicStats:
		reply.TopicStats = t.Stats()
		reply.TopicStats.Name, reply.TopicStats.Partition = p.Topic, p.Number
	case opConfigureTopic:
		err = t.Configure(ctx, r.TopicOptions)
	case opTemplate:
		reply.Template, err = templateOf(ctx, t)
	case opImitate:
		err = r.Template.imitate(ctx, p, t, r.Earlier)
	case opList:
		reply.Names = t.Subscriptions()
	case opSubscribe:
		_, err = p.subscribe(ctx, t, r.Subscription, r.SubscriptionOptions)
	default:
		var s *engine.Subscription
		if s, err = t.LookupSubscription(ctx, r.Subscription); err == nil {
			return r.runOn(ctx, p, t, s, seekableAt)
		} else if errors.Is(err, wire.ErrNotFound) {
			return Reply{Absent: true}, nil
		} else if r.Op == opDelete {
			err = t.DeleteSubscription(ctx, r.Subscription) // it may be damaged
		}
	}
	return reply, err
}

func (r *Request) runOn(ctx context.Context, p Partition, t *engine.Topic, s *engine.Subscription, seekableAt time.Time) (reply Reply, err error) {
	switch r.Op {
	case opConfigure:
		err = s.Configure(ctx, p.withDeadLetter(r.Subscription, r.SubscriptionOptions))
	case opDelete:
		err = t.DeleteSubscription(ctx, r.Subscription)
	case opPause:
		err = s.Pause(ctx)
	case opResume:
		err = s.Resume(ctx)
	case opStats:
		reply.Info.SubscriptionStats = s.Stats()
	case opDescribe:
		reply.Info, err = s.Describe(ctx)
		reply.Info.Partition = p.Number
	case opSeek:
		if wait := time.Until(seekableAt); wait > 0 && !r.Seek.DryRun {
			select {
			case <-time.After(wait):
			case <-ctx.Done():
				return reply, ctx.Err()
			}
		}
		reply.Seek, err = s.SeekWith(ctx, r.Seek)
		reply.Seek.Partition = p.Number
	case opHistory:
		reply.History = s.History()
	case opSkip:
		err = s.Skip(ctx, r.Range)
	case opRedrive:
		reply.Moved, err = s.Redrive(ctx)
	case opSetLane:
		err = s.SetLane(ctx, r.Lane, r.LaneOptions)
	case opPromote:
		err = s.PromoteLane(ctx, r.Lane)
	case opRetire:
		err = s.RetireLane(ctx, r.Lane, r.Disposal)
	default:
		err = fmt.Errorf("%w operation %q", wire.ErrUnsupported, r.Op)
	}
	return reply, err
}

func (p Partition) subscribe(ctx context.Context, t *engine.Topic, name string, o wire.SubscriptionOptions) (*engine.Subscription, error) {
	// On one that exists, a dead-letter topic that the caller left out is no conflict.
	if _, err := t.LookupSubscription(ctx, name); err != nil {
		o = p.withDeadLetter(name, o)
	}
	return t.Subscribe(ctx, name, o)
}

// withDeadLetter gives a later partition the default dead-letter topic of the
// first, where the engine would name one after the partition.
func (p Partition) withDeadLetter(subscription string, o wire.SubscriptionOptions) wire.SubscriptionOptions {
	if name := p.Topic + "/" + subscription + "/dead"; p.Number > 0 && o.DeadLetter == "" && len(name) <= wire.MaxNameBytes {
		o.DeadLetter = name
	}
	return o
}
