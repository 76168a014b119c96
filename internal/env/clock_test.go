package env

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestClockFollowsTheWallClock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newClock()
		for _, d := range []time.Duration{0, 1, recheckAfter / 2, recheckAfter, time.Hour, 1} {
			time.Sleep(d)
			if !c.now().Equal(time.Now()) {
				t.Errorf("after %v it is %v, not %v", d, c.now(), time.Now())
			}
		}
	})
}

func TestClockNoticesAStep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newClock()
		c.now()
		c.offset.Add(int64(time.Hour)) // as if the wall clock had since been set back
		if off := time.Until(c.now()); off != time.Hour {
			t.Errorf("in a burst it is %v ahead, so it read the wall clock", off)
		}
		time.Sleep(recheckAfter)
		for range 2 {
			if off := time.Until(c.now()); off != 0 {
				t.Errorf("it is still %v ahead", off)
			}
		}
	})
}
