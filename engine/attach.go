package engine

import (
	"context"
	"slices"

	"github.com/reel/reel/dispatch"
	"github.com/reel/reel/internal/store"
)

// attach adds a consumer to the dispatcher, and has bind, which runs under s.mu,
// make the attachment for it.
func (s *Subscription) attach(ctx context.Context, cc dispatch.ConsumerConfig, last Epoch, bind func(*dispatch.Consumer) attachment) error {
	serve := func(r *store.SubscriptionRecord) (changed bool, err error) {
		r.Lanes, changed, err = r.Lanes.Serve(cc.Lane, cc.Standing, s.dispatcher.Vacant)
		return changed, err
	}
	for ctx.Err() == nil {
		if err := s.lockSound(); err != nil {
			return err
		}
		record := *s.record.Load()
		firstOfLane, err := serve(&record)
		if err == nil && !firstOfLane && !s.updating {
			var c *dispatch.Consumer
			if c, err = s.dispatcher.Attach(cc, s.missed(last), s.topic.engine.instant()); err == nil {
				s.attachments[c] = bind(c)
				s.unlock()
				return nil
			}
		}
		s.unlock()
		switch {
		case err != nil:
			return s.topic.subscriptionError(s.name, err)
		case firstOfLane: // which must be remembered, or the lane would fall back at once after a restart
			err = s.update(ctx, func(r *store.SubscriptionRecord) error {
				_, err := serve(r)
				return err
			})
		default:
			if err = s.enter(ctx); err == nil {
				s.topic.saving.release()
			}
		}
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}

// missed returns the reset that a consumer is owed if it last ran in epoch last.
func (s *Subscription) missed(last Epoch) Reset {
	record := s.record.Load()
	if last == 0 || last == record.Epoch {
		return Reset{}
	}
	r := Reset{Epoch: record.Epoch, Offset: s.dispatcher.Progress().Floor()}
	if n := len(record.History); n > 0 {
		r.Offset = record.History[n-1].To
	}
	// If the history does not reach back to last, any message may have been replayed.
	if i := slices.IndexFunc(record.History, func(seek SeekRecord) bool { return seek.Epoch == last+1 }); i >= 0 {
		r.Lowest = r.Offset
		for _, seek := range record.History[i:] {
			r.Lowest = min(r.Lowest, seek.To)
		}
	}
	return r
}

// forget follows a consumer's removal from the dispatcher. s.mu is held.
func (s *Subscription) forget(c *dispatch.Consumer) {
	if delete(s.attachments, c); len(s.attachments) == 0 {
		s.windows.clear()
	}
	s.confirmationChanged()
}

func (s *Subscription) detach(c *dispatch.Consumer) {
	s.dispatcher.Detach(c, s.topic.engine.instant())
	s.forget(c)
}
