package engine

import (
	"math"
	"time"

	"github.com/reel/reel/dispatch"
)

// never is the time of what is not going to happen. Times on the wall clock are in
// Unix nanoseconds.
const never = math.MaxInt64

// unixNanos is t.UnixNano, clamped to the years that it can express.
func unixNanos(t time.Time) int64 {
	const limit = never/int64(time.Second) - 1
	if s := t.Unix(); s > limit {
		return never - 1
	} else if s < -limit {
		return -never
	}
	return t.UnixNano()
}

// addClamped returns t plus d, or the last time before never if that is less.
func addClamped(t int64, d time.Duration) int64 { return t + min(int64(d), never-1-max(t, 0)) }

// now returns the time on the wall clock, which can jump. It is for times that are
// stored.
func (e *Engine) now() int64 { return unixNanos(e.env.Now()) }

// instant returns the time on a monotonic clock. It is for timeouts.
func (e *Engine) instant() dispatch.Instant { return dispatch.Instant(time.Since(e.opened)) }
