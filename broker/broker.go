// Package broker serves an engine to clients over Reel's native protocol. It
// uses only the engine's exported API, and can be mounted on an Engine that the
// program also uses itself:
//
//	b, err := broker.New(e, broker.Options{})
//	l, err := net.Listen("tcp", "127.0.0.1:7650")
//	go b.Serve(l)
//	defer b.Close()
package broker

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/reel/reel/broker/internal/catalog"
	"github.com/reel/reel/broker/internal/cluster"
	"github.com/reel/reel/broker/internal/listener"
	"github.com/reel/reel/broker/internal/pulsar"
	"github.com/reel/reel/engine"
	"github.com/reel/reel/wire"
)

// Options configure a [Broker].
type Options struct {
	// Logger hears of connections that are refused or cut. By default nothing does.
	Logger *slog.Logger
	// TLS, if set, secures every listener.
	TLS *tls.Config
	// TokenFile names a file of tokens and their rights, which New reads: see
	// docs/broker.md. Without one, every client has every right.
	TokenFile string
	// Insecure lets a broker with no tokens listen beyond loopback. Otherwise
	// such a listener gives ErrInvalid.
	Insecure bool
	// Profiling adds /debug/pprof/ to what ServeAdmin serves.
	Profiling bool
	// HTTPHosts are the names, beside localhost and IP addresses, under which a
	// broker with no tokens answers HTTP. Any other could be a web page's.
	HTTPHosts []string
	// Cluster makes the broker one of several.
	Cluster ClusterOptions
	// Disable lists features not to offer.
	Disable []wire.Feature
	// Lease is how long a client may go on handing out prefetched messages after
	// its last answered heartbeat. A seek waits that long after an unclean stop.
	// The default is three seconds.
	Lease time.Duration

	// MaxConnections caps the native protocol's connections. The default is 4,096.
	MaxConnections int
	// MaxConnectionsPerHost caps those from one address. The default is half of MaxConnections.
	MaxConnectionsPerHost int
	// MaxBufferedBytes caps three things, each by itself: the memory for all
	// incoming frames over 512 KiB, of which one host may have half; that for
	// decompressing such batches; and what waits to be written to one connection.
	// The default is 256 MiB, and the least is 64 MiB.
	MaxBufferedBytes int64
	// FrameTimeout is how long a hello, or a frame once begun, may take to arrive,
	// and a write to be taken. The default is 30 seconds.
	FrameTimeout time.Duration
	// PulsarMaxMessageBytes caps a message or batch from a Pulsar client, as sent.
	// The default is 5 MiB. The limits above apply to Pulsar's connections too,
	// which are counted apart.
	PulsarMaxMessageBytes int64
}

func (o Options) withDefaults() (Options, error) {
	const minBufferedBytes = 2 * wire.MaxBatchBytes
	if o.Lease < 0 || o.FrameTimeout < 0 || o.MaxConnections < 0 || o.MaxConnectionsPerHost < 0 {
		return o, fmt.Errorf("%w broker options: a limit or a time is negative", wire.ErrInvalid)
	}
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	o.Lease = cmp.Or(o.Lease, 3*time.Second)
	o.FrameTimeout = cmp.Or(o.FrameTimeout, 30*time.Second)
	o.MaxConnections = cmp.Or(o.MaxConnections, 4096)
	o.MaxConnectionsPerHost = cmp.Or(o.MaxConnectionsPerHost, (o.MaxConnections+1)/2)
	if o.MaxBufferedBytes = cmp.Or(o.MaxBufferedBytes, 256<<20); o.MaxBufferedBytes < minBufferedBytes {
		return o, fmt.Errorf("%w MaxBufferedBytes %d: the least is %d", wire.ErrInvalid, o.MaxBufferedBytes, minBufferedBytes)
	}
	return o, nil
}

// listenerOptions are what each protocol's listener gets. Each counts by itself.
func (o *Options) listenerOptions() listener.Options {
	return listener.Options{Logger: o.Logger, TLS: o.TLS, Limits: listener.Limits{
		MaxConnections: o.MaxConnections, MaxConnectionsPerHost: o.MaxConnectionsPerHost, MaxBufferedBytes: o.MaxBufferedBytes,
	}}
}

// Broker serves one engine. It is safe for concurrent use.
type Broker struct {
	engine   *engine.Engine
	catalog  *catalog.Catalog
	node     *cluster.Node // nil if it stands alone
	options  Options
	memory   memory
	sessions sessions
	web      web
	pulsar   *pulsar.Gateway

	closing  chan struct{} // closed under mu, when Shutdown begins
	workers  sync.WaitGroup
	shutdown sync.Mutex // held by Shutdown; guards stopped
	stopped  bool

	mu        sync.Mutex // guards the rest; taken before any connection's
	enabled   wire.FeatureSet
	listeners map[net.Listener]struct{}
	door      door
	leasesEnd time.Time // of consumers that went without a word
}

var (
	errClosed   = fmt.Errorf("broker is %w", wire.ErrClosed)
	errDraining = fmt.Errorf("broker is %w: it is shutting down", wire.ErrUnavailable)
)

// New mounts a broker on e, which stays the caller's: close the broker, then the
// engine. An engine can have one broker at a time.
func New(e *engine.Engine, o Options) (*Broker, error) {
	o, err := o.withDefaults()
	if err != nil {
		return nil, err
	}
	enabled, err := wire.FeaturesWithout(o.Disable)
	if err != nil {
		return nil, err
	}
	cat, node, err := openCatalog(e, &o, enabled)
	if err != nil {
		return nil, err
	}
	b := &Broker{
		engine: e, catalog: cat, node: node, options: o,
		memory:    newMemory(o.MaxBufferedBytes),
		sessions:  sessions{entries: make(map[sessionKey]*session)},
		closing:   make(chan struct{}),
		enabled:   enabled,
		listeners: make(map[net.Listener]struct{}),
		door:      newDoor(),
	}
	if err := b.setUpPulsar(); err != nil {
		return nil, err
	}
	b.setUpHTTP()
	changed := cat.Changed()
	b.workers.Go(func() { b.announceChanges(changed) })
	return b, nil
}

func (b *Broker) isClosing() bool {
	select {
	case <-b.closing:
		return true
	default:
		return false
	}
}

// Serve speaks the native protocol on l until the broker shuts down, and then
// returns nil. It closes l. A broker can serve several listeners.
func (b *Broker) Serve(l net.Listener) error {
	defer l.Close() //nolint:errcheck // Shutdown may have closed it
	if err := b.checkListener(l); err != nil {
		return err
	}
	b.mu.Lock()
	closing := b.isClosing()
	b.listeners[l] = struct{}{}
	b.mu.Unlock()
	defer func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.listeners, l)
	}()

	for ; !closing; closing = b.isClosing() {
		socket, err := l.Accept()
		switch {
		case err == nil:
			b.start(socket, false)
		case b.isClosing():
		case temporary(err):
			b.options.Logger.Warn("cannot accept a connection", "error", err)
			select {
			case <-time.After(100 * time.Millisecond):
			case <-b.closing:
			}
		default:
			return err
		}
	}
	return nil
}

// temporary reports whether an error from Accept will pass, as a lack of descriptors does.
func temporary(err error) bool {
	var t interface{ Temporary() bool }
	return errors.As(err, &t) && t.Temporary()
}

// Dial returns a connection within this process, which has every right and no
// TLS. It ignores the address, and fits the Dial option of package client.
func (b *Broker) Dial(context.Context, string) (net.Conn, error) {
	near, far := net.Pipe()
	if !b.start(far, true) {
		return nil, errClosed
	}
	return near, nil
}

// Shutdown stops accepting connections, lets requests finish, and asks clients to
// send their last acks and leave. When ctx ends it cuts those that remain, which
// is no error. Last, it syncs the engine. A cluster's node first hands the
// partitions that it leads to the others.
func (b *Broker) Shutdown(ctx context.Context) error {
	b.shutdown.Lock()
	defer b.shutdown.Unlock()
	if b.stopped {
		return nil
	}
	b.stopped = true
	if b.node != nil {
		defer b.node.Close()
		b.node.Drain(ctx)
	}

	b.mu.Lock()
	close(b.closing)
	listeners := slices.Collect(maps.Keys(b.listeners))
	greeting, admitted := slices.Clone(b.door.greeting), slices.Collect(maps.Keys(b.door.admitted))
	b.mu.Unlock()
	for _, l := range listeners {
		_ = l.Close() // Serve may have closed it
	}
	for _, c := range greeting {
		c.cut(errDraining)
	}
	cutAll := func() {
		for _, c := range admitted {
			c.cut(errDraining)
		}
	}
	if ctx.Err() != nil {
		cutAll()
	}
	defer context.AfterFunc(ctx, cutAll)()
	for _, c := range admitted {
		c.drain()
	}
	b.pulsar.Close()
	b.web.stop(ctx)
	b.workers.Wait()
	return b.settle(context.WithoutCancel(ctx))
}

// settle leaves the directory so that the next broker need neither repeat nor wait.
func (b *Broker) settle(ctx context.Context) error {
	if err := b.engine.Sync(ctx); err != nil && !errors.Is(err, wire.ErrNotLeader) {
		return err
	}
	b.mu.Lock()
	leased := time.Now().Before(b.leasesEnd)
	b.mu.Unlock()
	if leased {
		return nil
	}
	return b.catalog.LeasesEnded(ctx)
}

// Close is Shutdown with five seconds for clients to leave.
func (b *Broker) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	return b.Shutdown(ctx)
}
