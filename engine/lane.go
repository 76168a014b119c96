package engine

import (
	"context"

	"github.com/reel/reel/internal/store"
	"github.com/reel/reel/wire"
)

// SetLane durably replaces a lane's options. The base lane, which is "", has only
// a filter. If the lane has been promoted or retired, a new canary begins with
// the next message, and the consumers of the last one keep their standing.
func (sub *Subscription) SetLane(ctx context.Context, lane string, o LaneOptions) error {
	s := sub.current()
	if lane != "" {
		if err := wire.CheckName("lane", lane); err != nil {
			return err
		}
	}
	if err := o.Validate(); err != nil {
		return err
	}
	return s.update(ctx, func(r *store.SubscriptionRecord) (err error) {
		r.Lanes, err = r.Lanes.Set(lane, o, s.topic.committedEnd(), s.dispatcher.Vacant)
		return err
	})
}

// PromoteLane durably ends a canary that went well. The lane's consumers become
// the base ones, with its filter if it has one, and keep its messages. Former
// base consumers finish what they hold, and get nothing more.
func (sub *Subscription) PromoteLane(ctx context.Context, lane string) error {
	s := sub.current()
	if err := wire.CheckName("lane", lane); err != nil {
		return err
	}
	return s.update(ctx, func(r *store.SubscriptionRecord) (err error) {
		r.Lanes, err = r.Lanes.Promote(lane)
		return err
	})
}

// RetireLane durably ends a canary that did not. The lane's consumers finish what
// they hold, and get nothing more. Its pending messages, and any that still
// come, go where to says.
func (sub *Subscription) RetireLane(ctx context.Context, lane string, to Disposal) error {
	s := sub.current()
	if err := wire.CheckName("lane", lane); err != nil {
		return err
	}
	err := s.update(ctx, func(r *store.SubscriptionRecord) (err error) {
		r.Lanes, err = r.Lanes.Retire(lane, to, s.dispatcher.Vacant)
		return err
	})
	if err != nil || to == ToBase {
		return err
	}
	// There may be no consumer to come across them.
	if err := s.sortIntoLanes(ctx); err != nil {
		return err
	}
	return s.sync(ctx)
}
