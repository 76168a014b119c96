package transport

// A link is a connection that carries Raft's messages one way. Each frame is one of:
//
//	message    group, u64 | SentAt, u64 | the message, as a protobuf
//	keepalive  0, u64     | 0, u64      | 0
//	leaders    0, u64     | 0, u64      | 1 | for each group that the sender serves: id, term, as uvarints
//
// Writes into a connection that the network has forgotten go on succeeding for many
// minutes. So the reader sends empty frames back, and each end gives up on a link
// that has been silent for LinkTimeout.

import (
	"context"
	"encoding/binary"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/reel/reel/broker/internal/cluster/raftgroup"
	"github.com/reel/reel/broker/internal/cluster/tasks"
	"github.com/reel/reel/wire"
)

const (
	// LinkTimeout is how long a link may carry nothing before it is replaced.
	LinkTimeout       = 3 * DownAfter
	keepaliveInterval = raftgroup.HeartbeatInterval

	linkHeaderBytes = 16
	// maxQueued bounds a link's queue. Raft bounds the bytes of the entries in it.
	maxQueued = 1 << 16
)

// ErrFrame means that another node sent something that makes no sense.
var ErrFrame = fmt.Errorf("%w frame from another node", wire.ErrInvalid)

// link is the queue of messages for one connection.
type link struct {
	wake   chan struct{} // there is something to send
	redial chan struct{} // the peer is known to be up, so a link that is down need not wait

	mu        sync.Mutex
	connected bool
	queue     []raftgroup.Message
}

func (l *link) push(m raftgroup.Message) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.connected && len(l.queue) < maxQueued {
		l.queue = append(l.queue, m)
		tasks.Wake(l.wake)
	}
}

// take returns the queue, and reuses the memory of the one that was taken before.
func (l *link) take(before []raftgroup.Message, connected bool) []raftgroup.Message {
	clear(before)
	l.mu.Lock()
	defer l.mu.Unlock()
	queue := l.queue
	l.queue, l.connected = before[:0], connected
	return queue
}

// write sends what is queued over c until that fails. Unless leading is nil, it also
// sends that whenever it has changed.
func (l *link) write(ctx context.Context, c *Conn, leading *atomic.Pointer[leaderTerms]) error {
	var (
		batch []raftgroup.Message
		frame []byte
		told  *leaderTerms
	)
	defer func() { l.take(batch, false) }()
	keepalives := time.NewTicker(keepaliveInterval)
	defer keepalives.Stop()
	for keepalive := true; ; {
		_ = c.SetWriteDeadline(time.Now().Add(FrameTimeout)) // on a broken connection the write fails anyway
		// An error in writing is sticky, so the flush reports it.
		if leading != nil && leading.Load() != told {
			told = leading.Load()
			_ = c.WriteFrame(told.encode())
		} else if keepalive {
			_ = c.WriteFrame(make([]byte, linkHeaderBytes+1))
		}
		batch = l.take(batch, true)
		for _, m := range batch {
			var err error
			frame = le.AppendUint64(le.AppendUint64(frame[:0], m.Group), uint64(m.SentAt))
			frame, err = proto.MarshalOptions{}.MarshalAppend(frame, m.Raft)
			if err != nil {
				return err
			}
			_ = c.WriteFrame(frame)
		}
		if err := c.out.Flush(); err != nil {
			return err
		}
		if cap(frame) > keptBufferBytes {
			frame = nil
		}
		select {
		case <-l.wake:
			keepalive = false
		case <-keepalives.C:
			keepalive = true
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (t leaderTerms) encode() []byte {
	frame := append(make([]byte, linkHeaderBytes), 1)
	for group, term := range t {
		frame = binary.AppendUvarint(binary.AppendUvarint(frame, group), term)
	}
	return frame
}

// decodeLeaders decodes what follows the header in a frame of group 0. It returns nil
// for a keepalive.
func decodeLeaders(body []byte) (leaderTerms, error) {
	if len(body) == 0 || body[0] != 1 {
		return nil, nil
	}
	leading := leaderTerms{}
	for body = body[1:]; len(body) > 0; {
		group, i := binary.Uvarint(body)
		term, j := binary.Uvarint(body[max(i, 0):])
		if i <= 0 || j <= 0 {
			return nil, ErrFrame
		}
		leading[group], body = term, body[i+j:]
	}
	return leading, nil
}

// awaitSilence reads the frames that come back on a link, until it ends or times out.
func awaitSilence(c *Conn) (err error) {
	for err == nil {
		_ = c.SetReadDeadline(time.Now().Add(LinkTimeout)) // on a broken connection the read fails anyway
		_, err = c.ReadFrame(0)
	}
	return err
}

// sendKeepalives sends the frames that awaitSilence waits for.
func sendKeepalives(ctx context.Context, c *Conn) {
	for tasks.Sleep(ctx, keepaliveInterval) == nil {
		if err := c.SendFrame(nil); err != nil {
			return
		}
	}
}

// readLink passes on what a link carries, until that fails.
func readLink(c *Conn, deliver func(raftgroup.Message) error, heard func(leaderTerms)) error {
	for {
		frame, err := readLinkFrame(c)
		if err != nil {
			return err
		} else if len(frame) < linkHeaderBytes {
			return ErrFrame
		}
		group, body := le.Uint64(frame), frame[linkHeaderBytes:]
		if group == 0 {
			leading, err := decodeLeaders(body)
			if err != nil {
				return err
			}
			heard(leading)
			continue
		}
		m := raftgroup.Message{Group: group, SentAt: time.Duration(le.Uint64(frame[8:])), Raft: new(pb.Message)}
		if err := proto.Unmarshal(body, m.Raft); err != nil {
			return fmt.Errorf("%w: %w", ErrFrame, err)
		}
		if err := deliver(m); err != nil {
			return err
		}
	}
}

// readLinkFrame waits LinkTimeout for a frame to begin, and longer for a large one to end.
func readLinkFrame(c *Conn) ([]byte, error) {
	const largeFrameBytes = raftgroup.MaxMessageBytes / 16
	if c.in.Buffered() > 0 {
		c.SetTimeout(FrameTimeout)
		return c.ReadFrame(MaxFrameBytes)
	}
	c.SetTimeout(LinkTimeout)
	length, err := c.in.Peek(4)
	if err != nil {
		return nil, err
	}
	if le.Uint32(length) > largeFrameBytes {
		c.SetTimeout(FrameTimeout)
	}
	return c.ReadFrame(MaxFrameBytes)
}
