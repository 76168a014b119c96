package client

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/reel/reel/wire"
)

// lostError ends the exchanges of a broken connection. Whatever its cause, it
// matches only ErrUnavailable: the cause is about the connection, not about them.
type lostError struct {
	addr  string
	cause error
}

func (e *lostError) Error() string {
	return fmt.Sprintf("broker at %q is %v: the connection was lost: %v", e.addr, ErrUnavailable, e.cause)
}

func (e *lostError) Is(target error) bool { return target == ErrUnavailable }

// transient reports whether another try, perhaps elsewhere, may do better.
func transient(err error) bool { return errors.Is(err, ErrUnavailable) || errors.Is(err, ErrNotLeader) }

// untouched marks err as having stopped a request before it was sent.
func untouched(err error) error {
	f := wire.NewFault(err)
	f.Untouched = true
	return f
}

// inDoubt reports whether a request that was sent, and ended in err, may have taken effect.
func inDoubt(err error) bool {
	_, answered := errors.AsType[*wire.Fault](err)
	return !answered || errors.Is(err, ErrUnknownOutcome)
}

func unknownOutcome(err error) error {
	if errors.Is(err, ErrUnknownOutcome) {
		return err
	}
	return fmt.Errorf("%w: %w", ErrUnknownOutcome, err)
}

// await sends req and waits for its answer. If ctx ends first, the broker is
// asked to give up.
func (c *conn) await(ctx context.Context, req *wire.Request, x *exchange) answer {
	answers := make(chan answer, 1)
	x.answered = func(a answer) { answers <- a }
	// So that the request sees the acks that were made before it.
	c.flush()
	if err := c.begin(req, x); err != nil {
		return answer{err: err}
	}
	select {
	case a := <-answers:
		if a.err == nil && a.reply.Fault != nil {
			a.err = a.reply.Fault
		}
		return a
	case <-ctx.Done():
		c.abandon(x, ctx.Err())
		return answer{err: ctx.Err()}
	}
}

func (c *conn) call(ctx context.Context, req *wire.Request) (wire.Reply, error) {
	a := c.await(ctx, req, new(exchange))
	return a.reply, a.err
}

// ask sends a request that any node can serve, and that is safe to repeat.
func (c *Client) ask(ctx context.Context, req *wire.Request) (wire.Reply, error) {
	for p := c.patience(); ; {
		var reply wire.Reply
		conn, err := c.connect(ctx, "")
		if err == nil {
			if reply, err = conn.call(ctx, req); reply.Fault != nil {
				return reply, err // some partitions answered, and the caller should not wait for the rest
			} else if transient(err) {
				c.leaveHome(conn.addr)
			}
		}
		if again, err := p.wait(ctx, err); !again {
			return reply, err
		}
	}
}

// askOnce is ask for a request that must not take effect twice.
func (c *Client) askOnce(ctx context.Context, req *wire.Request) (wire.Reply, error) {
	for p := c.patience(); ; {
		conn, err := c.connect(ctx, "")
		if err == nil {
			var reply wire.Reply
			if reply, err = conn.call(ctx, req); err == nil {
				return reply, nil
			} else if inDoubt(err) {
				return reply, unknownOutcome(err)
			} else if f, _ := errors.AsType[*wire.Fault](err); !f.Untouched {
				return reply, err
			}
		}
		if again, err := p.wait(ctx, err); !again {
			return wire.Reply{}, err
		}
	}
}

// patience paces the tries of one call.
type patience struct {
	client  *Client
	forever bool
	tries   int
	since   time.Duration // the first failure
}

func (c *Client) patience() *patience { return &patience{client: c} }

// wait says whether to try again after err, having paused, or else how the call ends.
func (p *patience) wait(ctx context.Context, err error) (again bool, _ error) {
	if !transient(err) {
		return false, err
	}
	now := p.client.now()
	if p.tries++; p.tries == 1 {
		p.since = now
	}
	if !p.forever && now-p.since > p.client.options.RetryFor {
		return false, err
	}
	if p.tries == 1 {
		return true, nil
	}
	// From 4 ms to a quarter of a second, with jitter so that a crowd spreads out.
	pause := time.Millisecond << min(p.tries, 8)
	timer := time.NewTimer(pause/2 + rand.N(pause/2))
	defer timer.Stop()
	select {
	case <-timer.C:
		return true, nil
	case <-ctx.Done():
		return false, fmt.Errorf("%w, while %w", ctx.Err(), err)
	case <-p.client.life.Done():
		return false, errClientClosed
	}
}
