package broker

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/reel/reel/broker/internal/auth"
	"github.com/reel/reel/internal/frameio"
	"github.com/reel/reel/wire"
)

// lingerTime is how long a client gets to read why its connection is ending.
const lingerTime = time.Second

// conn is one client's connection. Its reader takes publishes and acks as they
// come, and gives each request a goroutine, so that a seek never waits for a
// confirmation that is stuck behind it.
type conn struct {
	broker    *Broker
	socket    net.Conn
	stream    net.Conn // socket, or TLS on it
	in        *frameio.Reader
	out       *frameio.Outbox
	inProcess bool
	hostName  string
	// These are set by the hello.
	host  *host
	who   *auth.Principal
	asked wire.FeatureSet

	features  atomic.Pointer[wire.FeatureSet]
	rangeAcks atomic.Bool  // were ever in use: some may be on their way when the feature goes
	reader    atomic.Int32 // one of the states below

	// life ends, with the reason, when the connection is to.
	life    context.Context
	end     context.CancelCauseFunc
	workers sync.WaitGroup
	reading chan struct{} // held by the read that is filling the outbox
	settle  wire.Settle   // the reader's
	// delivering is held from the check that a delivery fits until it is queued.
	delivering sync.Mutex

	mu           sync.Mutex // guards the rest; never held while calling a feed
	exchanges    map[uint32]*exchange
	requestBytes int
	draining     bool
	lastPing     time.Time
	watchdog     *time.Timer
	watched      map[string]*wire.TopicMap // as last sent
	paused       []*feed                   // for congestion, in the order of their turns
	drained      chan struct{}             // if not nil, closed after the next write
}

// The watchdog turns readerWaiting into readerSilent, and cuts a connection that is still so.
const (
	readerWaiting = iota
	readerBusy
	readerSilent
)

func newConn(b *Broker, socket net.Conn, inProcess bool) *conn {
	c := &conn{
		broker: b, socket: socket, stream: socket, out: frameio.NewOutbox(),
		inProcess: inProcess, hostName: hostOf(socket.RemoteAddr()),
		reading:   make(chan struct{}, 1),
		exchanges: make(map[uint32]*exchange),
		watched:   make(map[string]*wire.TopicMap),
	}
	if b.options.TLS != nil && !inProcess {
		c.stream = tls.Server(socket, b.options.TLS)
	}
	c.in = frameio.NewReader(c.stream, c.timeout())
	c.life, c.end = context.WithCancelCause(context.Background())
	return c
}

// timeout is none within a process, where both ends are suspended together.
func (c *conn) timeout() time.Duration {
	if c.inProcess {
		return 0
	}
	return c.broker.options.FrameTimeout
}

// cut ends the connection at once. It does not block.
func (c *conn) cut(cause error) {
	c.end(cause)
	_ = c.socket.Close() // it may be closed already
}

// hangUp ends the connection after what is queued, and then the reason.
func (c *conn) hangUp(cause error) {
	c.end(cause)
	c.sendEnd(0, context.Cause(c.life))
	c.out.Close()
}

func (c *conn) serve() {
	defer c.broker.dismiss(c)
	if c.divert() {
		return
	}
	read := make(chan struct{})
	c.workers.Go(func() { c.write(read) })
	err := c.greet()
	for err == nil {
		err = c.readFrame()
	}
	c.in.Release()
	c.hangUp(err)
	c.logEnd(context.Cause(c.life))
	c.endExchanges()

	// Closing with input unread could reset the connection, and lose the reason.
	linger := time.AfterFunc(lingerTime, func() { c.cut(nil) })
	defer linger.Stop()
	_ = c.socket.SetReadDeadline(time.Time{})
	_, _ = io.Copy(io.Discard, c.socket)
	close(read)
	c.workers.Wait()
}

func (c *conn) logEnd(cause error) {
	log := c.broker.options.Logger.Debug
	if len(wire.NewFault(cause).Codes) > 0 && !errors.Is(cause, errDraining) {
		log = c.broker.options.Logger.Warn
	}
	log("connection ended", "client", c.socket.RemoteAddr(), "cause", cause)
}

// write sends what is queued, and closes the socket once the reader is done with it.
func (c *conn) write(read <-chan struct{}) {
	err := c.out.Run(c.stream, c.timeout(), c.wrote)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		c.cut(fmt.Errorf("client is %w: it has not read for %v", wire.ErrUnavailable, c.timeout()))
		return
	}
	if half, ok := c.socket.(interface{ CloseWrite() error }); ok {
		_ = half.CloseWrite() // a courtesy to clients that wait for the end
	}
	// The reader still gets to the acks that were sent before a failure.
	select {
	case <-read:
	case <-time.After(lingerTime):
	}
	c.cut(err)
}

// greet reads the hello, which is the first thing read from a connection.
func (c *conn) greet() error {
	if limit := c.timeout(); limit > 0 {
		late := time.AfterFunc(limit, func() {
			c.end(fmt.Errorf("%w: no hello within the limit of %v", wire.ErrUnavailable, limit))
			_ = c.socket.SetReadDeadline(time.Now()) // it fails only if the read has
		})
		defer late.Stop()
	}
	h, err := c.in.Header()
	if err != nil {
		return err
	}
	errNoHello := fmt.Errorf("%w first frame: it is not the hello of Reel's protocol", wire.ErrInvalid)
	if h.Kind != wire.FrameHello {
		return errNoHello
	}
	body, err := c.in.Body()
	if err != nil {
		return err
	}
	var hello wire.Hello
	if wire.DecodeBody(body, &hello) != nil || hello.Protocol != wire.Protocol {
		return errNoHello
	}
	c.asked, c.who = wire.Features().Where(hello.Features.Has), auth.Anyone()
	if !c.inProcess {
		if c.who, err = c.broker.catalog.Authenticate(hello.Token); err != nil {
			return err
		}
	}
	return c.broker.admit(c)
}

// use goes by the features that the broker offers, and reports whether that
// makes a difference to this client.
func (c *conn) use(offered wire.FeatureSet) (changed bool) {
	both := c.asked.Where(offered.Has)
	if both.Has(wire.FeatureRangeAcks) {
		c.rangeAcks.Store(true)
	}
	old := c.features.Swap(&both)
	return old == nil || !slices.Equal(*old, both)
}

func (c *conn) using() wire.FeatureSet { return *c.features.Load() }

// readFrame returns an error only if the connection must end.
func (c *conn) readFrame() error {
	if err := c.awaitRoom(c.life, backedUpBytes); err != nil {
		return err
	}
	c.reader.Store(readerWaiting)
	h, err := c.in.Header()
	if err != nil {
		return err
	}
	c.reader.Store(readerBusy)
	if h.Kind == wire.FrameHello || h.Kind >= wire.FrameReply {
		return fmt.Errorf("%w frame: kind %d is out of place", wire.ErrInvalid, h.Kind)
	}
	return within(c.life, c.host.frames, h.Length, func() error {
		return within(c.life, c.broker.memory.frames, h.Length, func() error {
			defer c.in.Release()
			body, err := c.in.Body()
			if err != nil {
				return err
			}
			return c.handle(h, body)
		})
	})
}

// handle passes over frames for an exchange that has ended: the client may have
// sent them before it heard.
func (c *conn) handle(h wire.FrameHeader, body []byte) error {
	switch h.Kind {
	case wire.FramePing:
		c.pong()
		return nil
	case wire.FrameRequest:
		return c.begin(h.ID, body)
	case wire.FrameCancel:
		c.cancel(h.ID)
		return nil
	}
	switch s := c.streamOf(h.ID).(type) {
	case nil:
		return nil
	case *publisher:
		if h.Kind == wire.FramePublish {
			s.publish(body)
			return nil
		}
	case *feed:
		if h.Kind == wire.FrameSettle {
			s.settle(body)
			return nil
		}
	}
	return fmt.Errorf("%w frame: kind %d is not for exchange %d", wire.ErrInvalid, h.Kind, h.ID)
}
