package env

import (
	"sync/atomic"
	"time"
)

const (
	// recheckAfter bounds how long a step of the wall clock goes unnoticed.
	recheckAfter = 100 * time.Microsecond
	// A comparison of the clocks that takes longer than this was interrupted.
	widestBracket = 200 * time.Nanosecond
)

// clock tells the time of day at half the cost of time.Now, which reads both the
// wall clock and the monotonic one, and would be a quarter of a small append.
// Between steps the two run at one rate, so in a burst the monotonic one will do.
type clock struct {
	began time.Time
	// Until the instant trusted, the wall clock is the time since began plus lead.
	lead, trusted atomic.Int64
}

func newClock() *clock { return &clock{began: time.Now()} }

func (c *clock) now() time.Time {
	before := time.Since(c.began)
	if int64(before) < c.trusted.Load() {
		return time.Unix(0, int64(before)+c.lead.Load())
	}
	now := time.Now()
	if bracket := now.Sub(c.began) - before; 0 <= bracket && bracket <= widestBracket {
		c.lead.Store(now.UnixNano() - int64(before+bracket/2))
		c.trusted.Store(int64(before + recheckAfter))
	}
	return now
}
