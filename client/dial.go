package client

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"slices"
	"time"

	"github.com/reel/reel/internal/frameio"
	"github.com/reel/reel/wire"
)

const dialTimeout = 10 * time.Second

// node is one attempt to connect to an address, which all who want it share.
type node struct {
	dialled chan struct{} // closed once conn or err is set
	conn    *conn
	err     error
}

// spent reports whether it is time for another attempt.
func (n *node) spent() bool {
	select {
	case <-n.dialled:
		return n.err != nil || n.conn.retired.Load()
	default:
		return false
	}
}

// connect returns a connection to addr, or if that is empty, to any node.
func (c *Client) connect(ctx context.Context, addr string) (*conn, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if addr != "" {
		return c.connectTo(ctx, addr)
	}
	c.mu.Lock()
	addrs, home := c.addrs, c.home
	c.mu.Unlock()
	var errs []error
	for i := range addrs {
		at := (home + i) % len(addrs)
		conn, err := c.connectTo(ctx, addrs[at])
		if err == nil && at != home {
			c.mu.Lock()
			c.home = at
			c.mu.Unlock()
		}
		if !transient(err) {
			return conn, err
		}
		errs = append(errs, err)
	}
	return nil, errors.Join(errs...)
}

func (c *Client) connectTo(ctx context.Context, addr string) (*conn, error) {
	c.mu.Lock()
	if c.life.Err() != nil {
		c.mu.Unlock()
		return nil, errClientClosed
	}
	n := c.nodes[addr]
	if n == nil || n.spent() {
		again := n != nil
		n = &node{dialled: make(chan struct{})}
		c.nodes[addr] = n
		c.workers.Go(func() {
			defer close(n.dialled)
			if n.conn, n.err = c.dial(addr); n.err == nil && again {
				c.options.Logger.Info("connected to the broker again", "address", addr)
			}
		})
	}
	c.mu.Unlock()
	select {
	case <-n.dialled:
		return n.conn, n.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// leaveHome sends the next requests elsewhere, if they now go to addr.
func (c *Client) leaveHome(addr string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.addrs[c.home] == addr {
		c.home = (c.home + 1) % len(c.addrs)
	}
}

func (c *Client) connections() []*conn {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Keys(c.conns))
}

// dial makes a connection and starts its goroutines.
func (c *Client) dial(addr string) (*conn, error) {
	ctx, cancel := context.WithTimeout(c.life, dialTimeout)
	defer cancel()
	conn, err := c.handshake(ctx, addr)

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.life.Err() != nil {
		if err == nil {
			_ = conn.socket.Close() // nothing was asked of it
		}
		return nil, errClientClosed
	}
	if err != nil {
		return nil, dialError(addr, err)
	}
	c.conns[conn], c.features = struct{}{}, conn.using()
	c.workers.Go(conn.read)
	c.workers.Go(conn.write)
	return conn, nil
}

// dialError marks err as worth another try, unless the peer answered and the
// answer was no.
func dialError(addr string, err error) error {
	_, refused := errors.AsType[*wire.Fault](err)
	_, distrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	if refused || distrusted || notTLS || errors.Is(err, ErrInvalid) || errors.Is(err, ErrTooLarge) {
		return fmt.Errorf("broker at %q: %w", addr, err)
	}
	// With %v, since a dial's own deadline must not pass for the caller's.
	return fmt.Errorf("broker at %q is %w: %v", addr, ErrUnavailable, err) //nolint:errorlint // see above
}

func (c *Client) handshake(ctx context.Context, addr string) (*conn, error) {
	dial := c.options.Dial
	if dial == nil {
		dial = func(ctx context.Context, addr string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", addr)
		}
	}
	socket, err := dial(ctx, addr)
	if err != nil {
		return nil, err
	}
	stream := socket
	if config := c.options.TLS; config != nil {
		if host, _, err := net.SplitHostPort(addr); err == nil && config.ServerName == "" {
			config = config.Clone()
			config.ServerName = host
		}
		stream = tls.Client(socket, config)
	}
	conn := newConn(c, addr, socket, stream)
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	err = c.greet(conn)
	if !stop() {
		err = fmt.Errorf("no hello within %v", dialTimeout)
	}
	if err != nil {
		_ = socket.Close() // err says more
		return nil, err
	}
	return conn, nil
}

func (c *Client) greet(conn *conn) error {
	body, err := wire.EncodeBody(wire.FrameHello, &wire.Hello{Protocol: wire.Protocol, Features: c.offered, Token: c.options.Token})
	if err != nil {
		return err
	}
	if _, err := conn.stream.Write(wire.AppendFrame(nil, wire.FrameHello, 0, body)); err != nil {
		return err
	}
	hello, err := readHello(conn.in)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errors.New("it hung up with no hello, as it would if it wanted TLS")
	}
	if err != nil {
		return err
	}
	if conn.use(hello.Features); conn.using().Has(wire.FeaturePartitionMap) {
		c.learn(hello.Nodes...)
	}
	conn.beat = min(max(hello.Lease/3, time.Millisecond), time.Second)
	return nil
}

func readHello(in *frameio.Reader) (hello wire.Hello, err error) {
	h, err := in.Header()
	if err != nil {
		return hello, err
	}
	body, err := in.Body()
	switch {
	case err != nil:
	case h.Kind == wire.FrameEnd && len(body) > 0:
		err = decodeFault(body)
	case h.Kind != wire.FrameHello || wire.DecodeBody(body, &hello) != nil || hello.Protocol != wire.Protocol:
		err = fmt.Errorf("%w hello: the peer is not a Reel broker", ErrInvalid)
	}
	return hello, err
}

// decodeFault returns the error in the body of a FrameEnd, or nil if it has none.
func decodeFault(body []byte) error {
	if len(body) == 0 {
		return nil
	}
	fault := new(wire.Fault)
	if err := wire.DecodeBody(body, fault); err != nil {
		return err
	}
	return fault
}
