package bench

import (
	"time"

	"golang.org/x/sys/unix"
)

// sleepUntil asks the kernel itself. Here the runtime's timers wake up to a
// millisecond late, which would be charged to the broker.
func sleepUntil(t time.Time) {
	for d := time.Until(t); d > 0; d = time.Until(t) {
		wait := unix.NsecToTimespec(int64(d))
		_ = unix.Nanosleep(&wait, nil) // after a signal, the loop sleeps the rest
	}
}
