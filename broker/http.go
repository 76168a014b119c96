package broker

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"

	"github.com/reel/reel/broker/internal/admin"
	"github.com/reel/reel/broker/internal/auth"
	"github.com/reel/reel/wire"
)

// web is the broker's HTTP server.
type web struct {
	server            *http.Server
	open              atomic.Int64
	accepted, refused atomic.Uint64
}

func (b *Broker) setUpHTTP() {
	o, routes := &b.options, b.pulsar.Handler()
	b.web.server = admin.NewServer(b.catalog, admin.Options{
		Logger: o.Logger, TLS: o.TLS, Profiling: o.Profiling, Hosts: o.HTTPHosts, Connections: b.countConnections,
		Mounts: map[string]http.Handler{"/admin/v2/": routes, "/lookup/v2/": routes},
	})
	b.web.server.ConnState = b.web.count
}

func (w *web) count(c net.Conn, state http.ConnState) {
	switch state {
	case http.StateNew:
		if w.open.Add(1) <= admin.MaxConnections {
			w.accepted.Add(1)
			return
		}
		w.refused.Add(1)
		_ = c.Close() // nothing has been said on it
	case http.StateClosed, http.StateHijacked:
		w.open.Add(-1)
	default:
	}
}

func (b *Broker) countConnections() []admin.Connections {
	native := admin.Connections{Protocol: "native"}
	native.Open, native.Accepted, native.Refused = b.connections()
	pulsar := admin.Connections{Protocol: "pulsar"}
	pulsar.Open, pulsar.Accepted, pulsar.Refused = b.pulsar.Connections()
	return []admin.Connections{
		native,
		pulsar,
		{Protocol: "http", Open: int(b.web.open.Load()), Accepted: b.web.accepted.Load(), Refused: b.web.refused.Load()},
	}
}

// ServeAdmin serves health, metrics and the JSON API over HTTP on l, or over
// HTTPS if the broker has TLS. In all else it is like [Broker.Serve].
func (b *Broker) ServeAdmin(l net.Listener) error {
	defer l.Close() //nolint:errcheck // the server may have closed it
	err := b.checkListener(l)
	if err == nil && b.options.TLS != nil {
		err = b.web.server.ServeTLS(l, "", "")
	} else if err == nil {
		err = b.web.server.Serve(l)
	}
	if errors.Is(err, http.ErrServerClosed) {
		return nil
	}
	return err
}

// stop lets requests finish until ctx ends.
func (w *web) stop(ctx context.Context) {
	if w.server.Shutdown(ctx) != nil {
		_ = w.server.Close() // its listeners are closed already
	}
}

func loadTokens(path string) (*auth.Tokens, error) {
	if path == "" {
		return nil, nil
	}
	return auth.Load(path)
}

// checkListener refuses to give every right to whoever can reach the machine,
// unless that has been asked for.
func (b *Broker) checkListener(l net.Listener) error {
	if addr, ok := l.Addr().(*net.TCPAddr); ok && !addr.IP.IsLoopback() && b.catalog.Unguarded() && !b.options.Insecure {
		return fmt.Errorf("%w listener: %v is not a loopback address, so the broker needs tokens, or to be told that it may be insecure", wire.ErrInvalid, addr)
	}
	return nil
}
