package brokertest

import (
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"time"
)

// windowBytes is how much a stream holds before its writer has to wait.
const windowBytes = 1 << 20

// stream is one direction of a connection on a [Network], whose lock guards it. It has no
// goroutine, so a message costs the wake-up of its reader and no more.
type stream struct {
	network  *Network
	from, to string

	packets []packet
	bytes   int
	held    bool // the way is blocked
	ended   bool // the writer has closed its end
	unread  bool // the reader has closed its end
	reset   bool

	reader, writer waiter
}

type packet struct {
	data    []byte
	arrives time.Time
}

func (n *Network) newStream(from, to string) *stream {
	s := &stream{network: n, from: from, to: to, held: n.holds(from, to)}
	s.reader.L, s.writer.L = &n.mu, &n.mu
	n.streams[s] = struct{}{}
	return s
}

// atEOF reports whether the reader has had all that it will ever get.
func (s *stream) atEOF() bool { return s.reset || s.ended && !s.held && len(s.packets) == 0 }

func (s *stream) wake() {
	s.reader.Broadcast()
	s.writer.Broadcast()
}

// waiter is where the reads or the writes of a stream wait.
type waiter struct {
	sync.Cond
	deadline time.Time
	timer    *time.Timer
	fires    time.Time // zero unless timer is running
}

func (w *waiter) expired() bool { return !w.deadline.IsZero() && !time.Now().Before(w.deadline) }

// wakeBy sees that the waiter is woken no later than at a time, unless that is zero.
func (w *waiter) wakeBy(at time.Time) {
	if at.IsZero() || !w.fires.IsZero() && !w.fires.After(at) {
		return
	}
	w.fires = at
	if w.timer != nil {
		w.timer.Reset(time.Until(at))
		return
	}
	w.timer = time.AfterFunc(time.Until(at), func() {
		w.L.Lock()
		defer w.L.Unlock()
		w.fires = time.Time{}
		w.Broadcast()
	})
}

func (w *waiter) wait() {
	w.wakeBy(w.deadline)
	w.Wait()
}

// conn is one end of a connection. Its errors are those of [net.Pipe].
type conn struct{ in, out *stream }

func (c conn) Read(p []byte) (int, error) {
	s := c.in
	s.network.mu.Lock()
	defer s.network.mu.Unlock()
	for {
		switch {
		case s.unread:
			return 0, io.ErrClosedPipe
		case s.atEOF():
			return 0, io.EOF
		case s.reader.expired():
			return 0, os.ErrDeadlineExceeded
		case s.held || len(s.packets) == 0:
		case time.Now().Before(s.packets[0].arrives):
			s.reader.wakeBy(s.packets[0].arrives)
		default:
			first := &s.packets[0]
			n := copy(p, first.data)
			first.data, s.bytes = first.data[n:], s.bytes-n
			if len(first.data) == 0 {
				s.packets = slices.Delete(s.packets, 0, 1)
			}
			s.writer.Broadcast()
			return n, nil
		}
		s.reader.wait()
	}
}

func (c conn) Write(p []byte) (written int, _ error) {
	s := c.out
	s.network.mu.Lock()
	defer s.network.mu.Unlock()
	for {
		switch {
		case s.ended || c.in.atEOF():
			return written, io.ErrClosedPipe
		case s.writer.expired():
			return written, os.ErrDeadlineExceeded
		case written == len(p) || s.unread && !s.held:
			return len(p), nil
		case s.bytes == windowBytes:
			s.writer.wait()
		default:
			n := min(len(p)-written, windowBytes-s.bytes)
			s.packets = append(s.packets, packet{slices.Clone(p[written : written+n]), time.Now().Add(s.network.latency)})
			s.bytes, written = s.bytes+n, written+n
			s.reader.Broadcast()
		}
	}
}

func (c conn) Close() error {
	n := c.in.network
	n.mu.Lock()
	defer n.mu.Unlock()
	c.in.unread, c.out.ended = true, true
	c.in.wake()
	c.out.wake()
	if c.in.ended {
		delete(n.streams, c.in)
		delete(n.streams, c.out)
	}
	return nil
}

func (c conn) LocalAddr() net.Addr  { return address(c.out.from) }
func (c conn) RemoteAddr() net.Addr { return address(c.out.to) }

func (c conn) SetDeadline(t time.Time) error {
	c.in.reader.setDeadline(t)
	c.out.writer.setDeadline(t)
	return nil
}

func (c conn) SetReadDeadline(t time.Time) error {
	c.in.reader.setDeadline(t)
	return nil
}

func (c conn) SetWriteDeadline(t time.Time) error {
	c.out.writer.setDeadline(t)
	return nil
}

func (w *waiter) setDeadline(t time.Time) {
	w.L.Lock()
	defer w.L.Unlock()
	w.deadline = t
	w.wakeBy(t)
}
