package env

import (
	"sync/atomic"
	"time"
)

const (
	// recheckAfter bounds how long a step of the wall clock goes unnoticed.
	recheckAfter = 100 * time.Microsecond
	// maxSampleTime bounds a reading of both clocks. One that took longer was
	// interrupted, and would give a wrong difference between them.
	maxSampleTime = 200 * time.Nanosecond
)

// clock tells the time of day at half the cost of time.Now, which reads both the
// wall clock and the monotonic one, and would be a quarter of a small append.
// Between steps the two run at one rate, so in a burst the monotonic one will do.
type clock struct {
	began time.Time
	// The wall clock is taken to be the time since began plus offset, until the time
	// since began reaches validUntil.
	offset, validUntil atomic.Int64
}

func newClock() *clock { return &clock{began: time.Now()} }

func (c *clock) now() time.Time {
	before := time.Since(c.began)
	if int64(before) < c.validUntil.Load() {
		return time.Unix(0, int64(before)+c.offset.Load())
	}
	now := time.Now()
	if took := now.Sub(c.began) - before; 0 <= took && took <= maxSampleTime {
		c.offset.Store(now.UnixNano() - int64(before+took/2))
		c.validUntil.Store(int64(before + recheckAfter))
	}
	return now
}
