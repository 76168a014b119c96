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

// dialAttempt is one attempt to connect to an address. All callers that need the
// address share the attempt, and then its connection.
type dialAttempt struct {
	done chan struct{} // closed once conn or err is set
	conn *conn
	err  error
}

// needsRedial reports whether the attempt has failed, or its connection takes no
// new work.
func (attempt *dialAttempt) needsRedial() bool {
	select {
	case <-attempt.done:
		return attempt.err != nil || attempt.conn.unusable.Load()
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
	addrs, preferred := c.addrs, c.preferred
	c.mu.Unlock()
	var errs []error
	for i := range addrs {
		at := (preferred + i) % len(addrs)
		conn, err := c.connectTo(ctx, addrs[at])
		if err == nil && at != preferred {
			c.mu.Lock()
			c.preferred = at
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
	if c.lifetime.Err() != nil {
		c.mu.Unlock()
		return nil, errClientClosed
	}
	attempt := c.dials[addr]
	if attempt == nil || attempt.needsRedial() {
		again := attempt != nil
		attempt = &dialAttempt{done: make(chan struct{})}
		c.dials[addr] = attempt
		c.workers.Go(func() {
			defer close(attempt.done)
			attempt.conn, attempt.err = c.dial(addr)
			if attempt.err == nil && again {
				c.options.Logger.Info("connected to the broker again", "address", addr)
			}
		})
	}
	c.mu.Unlock()
	select {
	case <-attempt.done:
		return attempt.conn, attempt.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// avoidAddr moves on to the next address, if addr is the preferred one for
// requests that any node can serve.
func (c *Client) avoidAddr(addr string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.addrs[c.preferred] == addr {
		c.preferred = (c.preferred + 1) % len(c.addrs)
	}
}

func (c *Client) connections() []*conn {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Keys(c.conns))
}

// dial makes a connection and starts its goroutines.
func (c *Client) dial(addr string) (*conn, error) {
	ctx, cancel := context.WithTimeout(c.lifetime, dialTimeout)
	defer cancel()
	conn, err := c.handshake(ctx, addr)

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.lifetime.Err() != nil {
		if err == nil {
			_ = conn.socket.Close() // no request has used it
		}
		return nil, errClientClosed
	}
	if err != nil {
		return nil, dialError(addr, err)
	}
	c.conns[conn], c.features = struct{}{}, conn.negotiated()
	c.workers.Go(conn.read)
	c.workers.Go(conn.write)
	return conn, nil
}

// dialError makes err transient, unless trying again cannot help: the peer refused
// the client, is not trusted, or does not speak the protocol.
func dialError(addr string, err error) error {
	_, refused := errors.AsType[*wire.Fault](err)
	_, distrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	if refused || distrusted || notTLS || errors.Is(err, ErrInvalid) || errors.Is(err, ErrTooLarge) {
		return fmt.Errorf("broker at %q: %w", addr, err)
	}
	// err is not wrapped, or the dial's own timeout would look like the end of the
	// caller's context.
	return fmt.Errorf("broker at %q is %w: %v", addr, ErrUnavailable, err) //nolint:errorlint // see above
}

// handshake connects to addr, starts TLS if it is configured, and exchanges
// hellos.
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
	transport := socket
	if config := c.options.TLS; config != nil {
		if host, _, err := net.SplitHostPort(addr); err == nil && config.ServerName == "" {
			config = config.Clone()
			config.ServerName = host
		}
		transport = tls.Client(socket, config)
	}
	conn := newConn(c, addr, socket, transport)
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	err = c.exchangeHellos(conn)
	if !stop() {
		err = fmt.Errorf("no hello within %v", dialTimeout)
	}
	if err != nil {
		_ = socket.Close() // err is the one worth reporting
		return nil, err
	}
	return conn, nil
}

func (c *Client) exchangeHellos(conn *conn) error {
	body, err := wire.EncodeBody(wire.FrameHello, &wire.Hello{Protocol: wire.Protocol, Features: c.offered, Token: c.options.Token})
	if err != nil {
		return err
	}
	if _, err := conn.transport.Write(wire.AppendFrame(nil, wire.FrameHello, 0, body)); err != nil {
		return err
	}
	hello, err := readHello(conn.in)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errors.New("it hung up with no hello, as it would if it wanted TLS")
	}
	if err != nil {
		return err
	}
	conn.negotiate(hello.Features)
	if conn.negotiated().Has(wire.FeaturePartitionMap) {
		c.addAddrs(hello.Nodes...)
	}
	conn.heartbeatInterval = min(max(hello.Lease/3, time.Millisecond), time.Second)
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
