package client

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/reel/reel/internal/frameio"
	"github.com/reel/reel/wire"
)

// conn is one connection, on which many exchanges go on at once. Its reader
// never waits for the application.
type conn struct {
	client *Client
	addr   string
	socket net.Conn
	stream net.Conn // socket, or TLS on it
	in     *frameio.Reader
	out    *frameio.Outbox
	beat   time.Duration

	features atomic.Pointer[wire.FeatureSet]
	retired  atomic.Bool  // failed or draining: new work needs another connection
	heard    atomic.Bool  // a frame has come since the last heartbeat
	leaseEnd atomic.Int64 // on the client's clock

	// handling is held while an exchange hears of something, so that each hears
	// of one thing at a time.
	handling sync.Mutex
	// flushing is held while what was taken from unflushed is being flushed.
	flushing sync.Mutex
	flushed  []*attachment // spare room for unflushed

	mu        sync.Mutex // guards the rest
	exchanges map[uint32]*exchange
	lastID    uint32
	err       error
	heartbeat *time.Timer // nil while there are no exchanges
	silence   time.Duration
	pings     []time.Duration // when each unanswered one was sent
	unflushed []*attachment
	flusher   *time.Timer
}

// exchange is a request and what follows from it. Its funcs run under
// conn.handling, and must not block.
type exchange struct {
	id uint32
	// answered runs once: with the reply, the batches of a read, or an error.
	answered func(answer)
	// stream, if set, takes the frames that follow a reply.
	stream stream
	open   bool // the reply has come
	// If route is set, the exchange is for one partition, whose leader was at address.
	route     *route
	partition int
	address   string
}

type answer struct {
	reply   wire.Reply
	batches *frameio.Block
	err     error
}

// stream is the client's end of a long exchange.
type stream interface {
	// opened comes first, unless the request is refused.
	opened(*wire.Reply)
	// frame returns an error only if the broker has broken the protocol.
	frame(kind wire.FrameKind, body []byte) error
	// ended comes last. Its error is nil if the client asked for the end.
	ended(error)
}

func newConn(c *Client, addr string, socket, stream net.Conn) *conn {
	return &conn{
		client: c, addr: addr, socket: socket, stream: stream,
		in: frameio.NewReader(stream, 0), out: frameio.NewOutbox(),
		exchanges: make(map[uint32]*exchange),
	}
}

func (c *conn) use(offered wire.FeatureSet) {
	both := c.client.offered.Where(offered.Has)
	c.features.Store(&both)
}

func (c *conn) using() wire.FeatureSet { return *c.features.Load() }

// begin sends req. Unless it returns an error, x will be answered.
func (c *conn) begin(req *wire.Request, x *exchange) error {
	sent := *req
	sent.Requires = req.Needs()
	body, err := wire.EncodeBody(wire.FrameRequest, &sent)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		if errors.Is(c.err, ErrClosed) {
			return c.err
		}
		return untouched(c.err)
	}
	for c.lastID++; c.lastID == 0 || c.exchanges[c.lastID] != nil; {
		c.lastID++
	}
	x.id = c.lastID
	c.exchanges[x.id] = x
	if c.heartbeat == nil {
		c.heartbeat = time.AfterFunc(c.beat, c.tick)
	}
	c.out.Send(wire.FrameRequest, x.id, body)
	return nil
}

// cancel asks the broker to end an exchange.
func (c *conn) cancel(x *exchange) { c.out.Send(wire.FrameCancel, x.id, nil) }

// abandon ends an exchange without waiting for the broker, which may be gone.
func (c *conn) abandon(x *exchange, err error) {
	c.handling.Lock()
	defer c.handling.Unlock()
	if c.lookup(x.id) == x {
		c.finish(x, err)
		c.cancel(x) // only now, since it tells the broker that nothing more is handed out
	}
}

func (c *conn) lookup(id uint32) *exchange {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.exchanges[id]
}

func (c *conn) all() []*exchange {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.exchanges))
}

func (c *conn) forget(x *exchange) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.exchanges, x.id)
}

func (c *conn) finish(x *exchange, err error) {
	c.forget(x)
	if x.open {
		x.stream.ended(err)
	} else {
		x.answered(answer{err: cmp.Or(err, protocolError("an end with no answer"))})
	}
}

// fail closes the connection, whose reader then ends every exchange with the
// first error that was given.
func (c *conn) fail(err error) {
	c.mu.Lock()
	c.err = cmp.Or(c.err, err)
	c.retired.Store(true)
	for _, t := range []*time.Timer{c.heartbeat, c.flusher} {
		if t != nil {
			t.Stop()
		}
	}
	c.mu.Unlock()
	c.out.Close()
	_ = c.socket.Close() // it is being given up, and may be closed already
}

func (c *conn) lose(cause error) { c.fail(&lostError{c.addr, cause}) }

func (c *conn) write() {
	if err := c.out.Run(c.stream, 0, nil); err != nil {
		// Not at once: the reader may be about to learn why from the broker.
		c.retired.Store(true)
		_ = c.socket.SetReadDeadline(time.Now().Add(time.Second))
	}
}

func (c *conn) read() {
	var err error
	for err == nil {
		err = c.readFrame()
	}
	c.lose(err)
	c.in.Release()
	c.client.mu.Lock()
	delete(c.client.conns, c)
	c.client.mu.Unlock()

	c.handling.Lock()
	defer c.handling.Unlock()
	exchanges := c.all()
	err = c.err // which fail has set for good
	if len(exchanges) > 0 && !errors.Is(err, ErrClosed) {
		c.client.options.Logger.Warn("lost the connection to the broker", "error", err)
	}
	for _, x := range exchanges {
		c.finish(x, err)
	}
}

func (c *conn) readFrame() error {
	h, err := c.in.Header()
	if err != nil {
		return err
	}
	body, err := c.in.Body()
	if err != nil {
		return err
	}
	c.heard.Store(true)
	c.handling.Lock()
	defer c.handling.Unlock()
	if h.ID == 0 {
		return c.handleOwn(h.Kind, body)
	}
	if x := c.lookup(h.ID); x != nil { // else it was abandoned
		return c.handle(x, h.Kind, body)
	}
	return nil
}

func (c *conn) handle(x *exchange, kind wire.FrameKind, body []byte) error {
	var a answer
	switch {
	case kind == wire.FrameEnd:
		c.finish(x, decodeFault(body))
		return nil
	case x.open:
		return x.stream.frame(kind, body)
	case kind == wire.FrameReply:
		if err := wire.DecodeBody(body, &a.reply); err != nil {
			return err
		}
	case kind == wire.FrameBatches && x.stream == nil:
		a.batches = c.in.Keep()
	default:
		return unexpected(kind)
	}
	if x.open = x.stream != nil; x.open {
		reply := a.reply
		x.stream.opened(&reply)
	} else {
		c.forget(x)
	}
	x.answered(a)
	return nil
}

// handleOwn takes a frame that is about the connection itself.
func (c *conn) handleOwn(kind wire.FrameKind, body []byte) error {
	switch kind {
	case wire.FramePong:
		return c.pong(body)
	case wire.FrameEnd:
		return cmp.Or(decodeFault(body), errors.New("the broker closed it"))
	case wire.FrameNotice:
		var n wire.Notice
		if err := wire.DecodeBody(body, &n); err != nil {
			return err
		}
		c.notice(&n)
		return nil
	default:
		return unexpected(kind)
	}
}

func (c *conn) notice(n *wire.Notice) {
	if n.Features != nil {
		c.use(*n.Features)
		c.client.mu.Lock()
		c.client.features = c.using()
		c.client.mu.Unlock()
	}
	if n.Map != nil && len(n.Map.Partitions) > 0 {
		c.client.route(n.Map.Name).update(n.Map)
	}
	if n.Draining {
		c.retired.Store(true)
		c.eachAttachment((*attachment).drain)
	}
}

func (c *conn) eachAttachment(f func(*attachment)) {
	for _, x := range c.all() {
		if a, ok := x.stream.(*attachment); ok && x.open {
			f(a)
		}
	}
}

func protocolError(what string) error {
	return fmt.Errorf("%w answer from the broker: %s", ErrInvalid, what)
}

func unexpected(kind wire.FrameKind) error {
	return protocolError(fmt.Sprintf("a frame of kind %d out of place", kind))
}
