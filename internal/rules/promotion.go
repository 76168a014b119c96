package rules

import (
	"fmt"
	"slices"

	"github.com/reel/reel/wire"
)

// Promotion refuses to promote a lane, one of lanes, if that would retire the base
// consumers and leave none in their place.
func Promotion(lanes []wire.LaneInfo, name string) error {
	i := slices.IndexFunc(lanes, func(l wire.LaneInfo) bool { return l.Name == name })
	if i < 0 {
		return fmt.Errorf("lane %q %w: it has not been set, and has never had a consumer", name, wire.ErrNotFound)
	}
	switch lane, base := lanes[i], lanes[0]; {
	case lane.State == "retired":
		return fmt.Errorf("%w: lane %q has been retired", wire.ErrConflict, name)
	case lane.State != "promoted" && lane.Consumers == 0 && base.Consumers > 0:
		return fmt.Errorf("%w: lane %q has no consumer, so promoting it would retire the base consumers and leave none; start one, or force the promotion",
			wire.ErrConflict, name)
	}
	return nil
}
