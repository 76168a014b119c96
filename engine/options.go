package engine

import (
	"cmp"
	"fmt"
	"time"

	"github.com/reel/reel/dispatch"
	"github.com/reel/reel/internal/names"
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
	o.DeadLetter = cmp.Or(o.DeadLetter, names.DeadLetter(t.name, subscription))
	o.LanePolicy = cmp.Or(o.LanePolicy, t.options().LanePolicy, Fallback)
	o.LaneGrace = cmp.Or(o.LaneGrace, defaultLaneGrace)
	return o
}

// storedOptions checks the options of a subscription to t, and returns them as they
// are stored.
func (t *loadedTopic) storedOptions(o SubscriptionOptions) (SubscriptionOptions, error) {
	o.Mode, o.Start = cmp.Or(o.Mode, Exclusive), Position{}
	if o.DeadLetter == t.name {
		return o, fmt.Errorf("%w options: a topic cannot be its own dead-letter topic", ErrInvalid)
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
