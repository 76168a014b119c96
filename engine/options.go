package engine

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/reel/reel/dispatch"
	"github.com/reel/reel/internal/store"
	"github.com/reel/reel/wire"
)

const (
	defaultLaneGrace        = 30 * time.Second
	defaultMaxInFlight      = 1000
	defaultMaxInFlightBytes = 64 << 20
	defaultSeekWait         = time.Second
)

// effectiveOptions returns the options of a subscription to t, with their defaults
// filled in.
func (t *loadedTopic) effectiveOptions(subscription string, o SubscriptionOptions) SubscriptionOptions {
	o.DeadLetter = cmp.Or(o.DeadLetter, t.name+"/"+subscription+"/dead")
	o.LanePolicy = cmp.Or(o.LanePolicy, t.options().LanePolicy, Fallback)
	o.LaneGrace = cmp.Or(o.LaneGrace, defaultLaneGrace)
	return o
}

// storedOptions checks the options of a subscription to t, and returns them as they
// are stored.
func (t *loadedTopic) storedOptions(subscription string, o SubscriptionOptions) (SubscriptionOptions, error) {
	o.Mode, o.Start = cmp.Or(o.Mode, Exclusive), Position{}
	if o.DeadLetter == t.name {
		return o, fmt.Errorf("%w options: a topic cannot be its own dead-letter topic", ErrInvalid)
	}
	if o.MaxAttempts > 0 {
		if err := wire.CheckName("dead-letter topic", t.effectiveOptions(subscription, o).DeadLetter); err != nil {
			return o, err
		}
	}
	return o, o.Validate()
}

func consumerConfig(o ConsumerOptions) (dispatch.ConsumerConfig, error) {
	return dispatch.ConsumerConfig{
		Name: o.Name, Lane: o.Lane, Priority: o.Priority, Form: o.Form,
		MaxInFlight:      cmp.Or(o.MaxInFlight, defaultMaxInFlight),
		MaxInFlightBytes: cmp.Or(o.MaxInFlightBytes, defaultMaxInFlightBytes),
	}, o.Validate()
}

func topicConflict(asked, stored TopicOptions) error {
	return errors.Join(
		conflict("SegmentBytes", asked.SegmentBytes, store.SegmentBytes(stored)),
		conflict("MaxBytes", asked.MaxBytes, stored.MaxBytes),
		conflict("MaxAge", asked.MaxAge, stored.MaxAge),
		conflict("Evict", asked.Evict, stored.Evict),
		conflict("Format", asked.Format, stored.Format),
		conflict("LanePolicy", asked.LanePolicy, cmp.Or(stored.LanePolicy, Fallback)))
}

func subscriptionConflict(asked, effective SubscriptionOptions) error {
	return errors.Join(
		conflict("Mode", asked.Mode, effective.Mode),
		conflict("MaxAttempts", asked.MaxAttempts, effective.MaxAttempts),
		conflict("DeadLetter", asked.DeadLetter, effective.DeadLetter),
		conflict("AckTimeout", asked.AckTimeout, effective.AckTimeout),
		conflict("Backoff", asked.Backoff, effective.Backoff),
		conflict("MaxBackoff", asked.MaxBackoff, effective.MaxBackoff),
		conflict("StrictOrder", asked.StrictOrder, effective.StrictOrder),
		conflict("LanePolicy", asked.LanePolicy, effective.LanePolicy),
		conflict("LaneGrace", asked.LaneGrace, effective.LaneGrace),
		conflict("Transient", asked.Transient, effective.Transient))
}

// conflict gives ErrConflict if an option was asked for and differs from the stored
// one.
func conflict[T comparable](option string, asked, stored T) error {
	var unset T
	if asked == unset || asked == stored {
		return nil
	}
	return fmt.Errorf("%w: it exists with %s %v, not %v", ErrConflict, option, stored, asked)
}
