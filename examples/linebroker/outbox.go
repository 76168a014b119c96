package main

import (
	"context"
	"fmt"
	"io"
)

// outbox is the one ordered stream to a client. The engine's callbacks must not
// block, so they leave their lines here for another goroutine to write.
type outbox struct {
	lines  chan string
	hangUp func()
}

func newOutbox(hangUp func()) *outbox { return &outbox{make(chan string, 4096), hangUp} }

// send never blocks. It hangs up on a client that asks and does not listen.
func (o *outbox) send(format string, args ...any) {
	select {
	case o.lines <- fmt.Sprintf(format+"\n", args...):
	default:
		o.hangUp()
	}
}

// report sends err, if there is one.
func (o *outbox) report(err error) {
	if err != nil {
		o.send("ERROR %q", err)
	}
}

func (o *outbox) writeTo(ctx context.Context, w io.Writer) {
	defer o.hangUp()
	for {
		select {
		case line := <-o.lines:
			if _, err := io.WriteString(w, line); err != nil {
				return
			}
		case <-ctx.Done():
			return
		}
	}
}
