package client

import (
	"sync/atomic"
	"time"
)

// SkewWallClock returns a func that moves the client's wall clock and leaves its monotonic
// clock alone, as a suspension does. Call it before the client is used.
func (c *Client) SkewWallClock() (move func(time.Duration)) {
	var skew atomic.Int64
	c.clocks = func() clocks {
		now := c.systemClocks()
		now.wall += time.Duration(skew.Load())
		return now
	}
	return func(d time.Duration) { skew.Add(int64(d)) }
}
