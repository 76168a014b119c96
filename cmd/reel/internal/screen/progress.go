package screen

import (
	"fmt"
	"io"
	"sync"
	"time"
)

const (
	progressInterval = 250 * time.Millisecond
	eraseLine        = "\r\x1b[K"
)

// ShowProgress keeps the result of line on the last row of a terminal, until
// stop erases it. Work that ends quickly shows nothing. It calls line on a
// goroutine of its own.
func ShowProgress(terminal io.Writer, line func() string) (stop func()) {
	done := make(chan struct{})
	var wg sync.WaitGroup
	wg.Go(func() {
		tick := time.NewTicker(progressInterval)
		defer tick.Stop()
		for shown := false; ; shown = true {
			select {
			case <-tick.C:
				_, _ = fmt.Fprint(terminal, eraseLine, line())
			case <-done:
				if shown {
					_, _ = fmt.Fprint(terminal, eraseLine)
				}
				return
			}
		}
	})
	return func() {
		close(done)
		wg.Wait()
	}
}
