package broker

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"

	"github.com/reel/reel/broker/internal/admin"
	"github.com/reel/reel/broker/internal/auth"
	"github.com/reel/reel/wire"
)

// web is the broker's HTTP server.
type web struct {
	server *http.Server

	mu                sync.Mutex          // guards the rest
	open              map[net.Conn]string // with the host of each
	hosts             map[string]int
	accepted, refused uint64
}

func (b *Broker) setUpHTTP() {
	o, routes := &b.options, b.pulsar.Handler()
	b.web.server = admin.NewServer(b.catalog, admin.Options{
		Logger: o.Logger, TLS: o.TLS, Profiling: o.Profiling, Hosts: o.HTTPHosts, Connections: b.countConnections,
		Mounts: map[string]http.Handler{"/admin/v2/": routes, "/lookup/v2/": routes},
	})
	b.web.open, b.web.hosts = make(map[net.Conn]string), make(map[string]int)
	b.web.server.ConnState = func(c net.Conn, state http.ConnState) {
		if state == http.StateNew && !b.web.admit(c) {
			_ = c.Close() // nothing has been said on it
		} else if state == http.StateClosed || state == http.StateHijacked {
			b.web.dismiss(c)
		}
	}
}

// admit gives no host more than half of the connections. They need no token, and
// one machine could otherwise shut out health checks and operators.
func (w *web) admit(c net.Conn) bool {
	host := hostOf(c.RemoteAddr())
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.open) >= admin.MaxConnections || w.hosts[host] >= admin.MaxConnections/2 {
		w.refused++
		return false
	}
	w.open[c] = host
	w.hosts[host]++
	w.accepted++
	return true
}

func (w *web) dismiss(c net.Conn) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if host, admitted := w.open[c]; admitted {
		delete(w.open, c)
		if w.hosts[host]--; w.hosts[host] == 0 {
			delete(w.hosts, host)
		}
	}
}

func (w *web) connections() admin.Connections {
	w.mu.Lock()
	defer w.mu.Unlock()
	return admin.Connections{Protocol: "http", Open: len(w.open), Accepted: w.accepted, Refused: w.refused}
}

func (b *Broker) countConnections() []admin.Connections {
	native := admin.Connections{Protocol: "native"}
	native.Open, native.Accepted, native.Refused = b.connections()
	stats := b.pulsar.Connections()
	pulsar := admin.Connections{Protocol: "pulsar", Open: stats.Open, Accepted: stats.Accepted, Refused: stats.Refused}
	return []admin.Connections{native, pulsar, b.web.connections()}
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
