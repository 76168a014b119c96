package cluster

import (
	"bufio"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/reel/reel/wire"
)

// Magic is what a node sends first on a connection to another's listener. No
// frame of the native protocol starts with it.
const Magic = "REELNODE"

const (
	maxHelloBytes = 64 << 10
	// maxFrameBytes has room for the largest batch, and for a copy of the metadata.
	maxFrameBytes = 256 << 20

	handshakeTimeout = 5 * time.Second
	// ioTimeout bounds the reading or writing of one frame of a transfer or a link.
	ioTimeout = 30 * time.Second
)

var le = binary.LittleEndian

// purpose says what a connection between nodes carries.
type purpose string

const (
	forProbe    purpose = "probe"
	forRaft     purpose = "raft"
	forCalls    purpose = "calls"
	forSnapshot purpose = "snapshot"
)

// hello is how a node presents itself.
type hello struct {
	Nonce   string  `json:"nonce"`
	Purpose purpose `json:"purpose"`
	identity
	Addr     string          `json:"addr"`
	Features wire.FeatureSet `json:"features"`
	// To is the name of the node that it means to reach, and ToStore that node's
	// store, if it knows.
	To      string `json:"to"`
	ToStore string `json:"to_store,omitzero"`
}

// verdict ends a handshake.
type verdict struct {
	Proof   []byte      `json:"proof"`
	Refusal *wire.Fault `json:"refusal,omitempty"`
}

// conn carries frames, each a u32 length and that many bytes.
type conn struct {
	net.Conn
	in  *bufio.Reader
	out *bufio.Writer
	buf []byte

	sending sync.Mutex // for those who write from several goroutines
}

func newConn(c net.Conn) *conn {
	return &conn{Conn: c, in: bufio.NewReaderSize(c, 16<<10), out: bufio.NewWriterSize(c, 16<<10)}
}

// read returns the next frame, which is valid until the next call.
func (c *conn) read(limit int) ([]byte, error) {
	head, err := c.in.Peek(4)
	if err != nil {
		return nil, err
	}
	n := int64(le.Uint32(head))
	if n > int64(limit) {
		return nil, fmt.Errorf("%w: frame of %d bytes from another node is over the limit of %d", wire.ErrTooLarge, n, limit)
	}
	if cap(c.buf) > keptBufferBytes {
		c.buf = nil
	}
	c.buf = slices.Grow(c.buf[:0], 4+int(n))[:4+n]
	_, err = io.ReadFull(c.in, c.buf)
	return c.buf[4:], err
}

// keptBufferBytes is the largest buffer that outlives the frame that needed it.
const keptBufferBytes = 4 << 20

// write buffers a frame.
func (c *conn) write(frame []byte) error {
	_, _ = c.out.Write(le.AppendUint32(c.out.AvailableBuffer(), uint32(len(frame)))) // its errors are sticky
	_, err := c.out.Write(frame)
	return err
}

func (c *conn) send(frame []byte) error { return errors.Join(c.write(frame), c.out.Flush()) }

func sendJSON[T any](c *conn, v T) error {
	frame, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return c.send(frame)
}

func readJSON[T any](c *conn, limit int) (v T, err error) {
	frame, err := c.read(limit)
	if err == nil {
		err = json.Unmarshal(frame, &v)
	}
	return v, err
}

// allow sets the deadline for what comes next. Zero means none.
func (c *conn) allow(d time.Duration) {
	var deadline time.Time
	if d > 0 {
		deadline = time.Now().Add(d)
	}
	_ = c.SetDeadline(deadline) // on a broken connection the I/O fails anyway
}

// closeWith closes c when ctx ends, until stop is called.
func (c *conn) closeWith(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = c.Close() })
}

// proof shows knowledge of the secret without giving it away. It covers a nonce
// from each side, so it is good for one connection, and the side, so it cannot
// be reflected.
func proof(secret, side string, greeting, challenge []byte) []byte {
	mac := hmac.New(sha256.New, []byte(secret))
	_, _ = fmt.Fprintf(mac, "%s %q %q", side, greeting, challenge)
	return mac.Sum(nil)
}

var errSecret = fmt.Errorf("%w: the two nodes have different cluster secrets", wire.ErrDenied)

// greet is the dialer's half of the handshake: hello, challenge, proof, verdict.
func (c *conn) greet(secret string, h hello) error {
	c.allow(handshakeTimeout)
	defer c.allow(0)
	h.Nonce = rand.Text()
	greeting, err := json.Marshal(h)
	if err != nil {
		return err
	}
	_, _ = c.out.WriteString(Magic)
	if err := c.send(greeting); err != nil {
		return err
	}
	challenge, err := c.read(maxHelloBytes)
	if err != nil {
		return fmt.Errorf("no answer as a cluster's node: %w", err)
	}
	want := proof(secret, "listener", greeting, challenge)
	if err := c.send(proof(secret, "dialer", greeting, challenge)); err != nil {
		return err
	}
	switch v, err := readJSON[verdict](c, maxHelloBytes); {
	case err != nil:
		return fmt.Errorf("no answer as a cluster's node: %w", err)
	case !hmac.Equal(v.Proof, want):
		return errSecret
	case v.Refusal != nil:
		return v.Refusal
	}
	return nil
}

// admit is the listener's half, after the magic. It tells a stranger nothing.
func (c *conn) admit(secret string, check func(*hello) error) (h hello, err error) {
	c.allow(handshakeTimeout)
	defer c.allow(0)
	greeting, err := c.read(maxHelloBytes)
	if err != nil {
		return h, err
	}
	greeting = slices.Clone(greeting)
	challenge := []byte(rand.Text())
	if err := c.send(challenge); err != nil {
		return h, err
	}
	got, err := c.read(sha256.Size)
	if err != nil {
		return h, err
	}
	if !hmac.Equal(got, proof(secret, "dialer", greeting, challenge)) {
		return h, errors.Join(errSecret, sendJSON(c, verdict{}))
	}
	if err = json.Unmarshal(greeting, &h); err == nil {
		err = check(&h)
	}
	return h, errors.Join(err, sendJSON(c, verdict{proof(secret, "listener", greeting, challenge), wire.NewFault(err)}))
}
