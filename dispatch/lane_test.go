package dispatch

import (
	"strconv"
	"testing"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/wire"
)

func TestLanesThatComeAndGoDoNotPileUp(t *testing.T) {
	c := Config{Options: wire.SubscriptionOptions{Mode: wire.Shared, LanePolicy: wire.Hold}}
	d := New(c, 1, NewProgress(0), 0, new(cursor.Set), 0)
	for i := range wire.MaxLanes + 10 {
		var err error
		c.Lanes, _, err = c.Lanes.Serve(strconv.Itoa(i), 0, d.Vacant)
		if err != nil {
			t.Fatal(err)
		}
		if i >= wire.MaxLanes-1 {
			d.Configure(c, 0)
		}
	}
	if len(d.named) != wire.MaxLanes || len(d.lanes) != wire.MaxLanes+1 {
		t.Errorf("there are %d lanes, %d of them named", len(d.lanes), len(d.named))
	}
}
