// Package admin is a broker's HTTP listener: health, metrics and a JSON API.
package admin

import (
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/pprof"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/reel/reel/broker/internal/auth"
	"github.com/reel/reel/broker/internal/catalog"
	"github.com/reel/reel/wire"
)

const (
	// MaxConnections is what a listener should admit at once.
	MaxConnections = 256

	maxHeaderBytes = 32 << 10
	maxBodyBytes   = 2 << 20
	readTimeout    = 30 * time.Second
	writeTimeout   = 2 * time.Minute
	idleTimeout    = time.Minute
)

// Options configure a server.
type Options struct {
	Logger *slog.Logger
	// TLS is for [http.Server.ServeTLS].
	TLS *tls.Config
	// Profiling serves /debug/pprof/ to administrators.
	Profiling bool
	// Hosts are the names, beside localhost and IP addresses, by which a broker
	// with no tokens may be addressed.
	Hosts []string
	// Connections reports on each of the broker's listeners.
	Connections func() []Connections
	// Mounts are further routes, by pattern. They are behind the same guards,
	// and find their caller with [auth.FromContext].
	Mounts map[string]http.Handler
}

// Connections counts those of one protocol.
type Connections struct {
	Protocol          string
	Open              int
	Accepted, Refused uint64
}

type server struct {
	catalog *catalog.Catalog
	hosts   []string
	routes  *http.ServeMux
}

// NewServer returns a server that has yet to be given a listener.
func NewServer(c *catalog.Catalog, o Options) *http.Server {
	s := &server{catalog: c, hosts: o.Hosts, routes: http.NewServeMux()}
	s.addRoutes()
	s.routes.Handle("GET /metrics", newMetrics(c, o.Connections))
	if o.Profiling {
		s.routes.Handle("/debug/pprof/", adminOnly(pprof.Index))
		s.routes.Handle("/debug/pprof/profile", adminOnly(pprof.Profile))
		s.routes.Handle("/debug/pprof/symbol", adminOnly(pprof.Symbol))
		s.routes.Handle("/debug/pprof/trace", adminOnly(pprof.Trace))
	}
	for pattern, h := range o.Mounts {
		s.routes.Handle(pattern, h)
	}
	logs := slog.DiscardHandler
	if o.Logger != nil {
		logs = o.Logger.Handler()
	}
	return &http.Server{
		Handler:           s,
		TLSConfig:         o.TLS.Clone(),
		MaxHeaderBytes:    maxHeaderBytes,
		ReadHeaderTimeout: readTimeout / 3,
		ReadTimeout:       readTimeout,
		WriteTimeout:      writeTimeout,
		IdleTimeout:       idleTimeout,
		HTTP2:             &http.HTTP2Config{MaxConcurrentStreams: 16},
		ErrorLog:          slog.NewLogLogger(logs, slog.LevelDebug),
	}
}

// ServeHTTP is the guard in front of every route.
func (s *server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// Replies carry users' text, which a browser must never run or frame.
	w.Header().Set("Content-Security-Policy", "default-src 'none'; frame-ancestors 'none'; sandbox allow-same-origin allow-downloads")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-store")
	if fromWebPage(r) {
		fail(w, fmt.Errorf("%w: requests from web pages are refused", wire.ErrDenied))
		return
	}
	if r.URL.Path == "/healthz" {
		s.health(w)
		return
	}
	// A page cannot send a token that it does not know, so only a broker with no
	// tokens has to fear one whose own name has been pointed at this address.
	if s.catalog.Unguarded() && !s.knownHost(r.Host) {
		fail(w, fmt.Errorf("%w: host %q is not one of this broker's names: use its IP address, allow the name, or use tokens", wire.ErrDenied, r.Host))
		return
	}
	p, err := s.catalog.Authenticate(bearer(r))
	if err != nil {
		w.Header().Set("WWW-Authenticate", "Bearer")
		reply(w, http.StatusUnauthorized, failure{Error: err.Error(), Code: "denied"})
		return
	}
	r = r.WithContext(auth.NewContext(r.Context(), p))
	r.Body = http.MaxBytesReader(w, r.Body, maxBodyBytes)
	s.routes.ServeHTTP(w, r)
}

// health needs no token, and so says no more than yes or no.
func (s *server) health(w http.ResponseWriter) {
	if s.catalog.Health() != nil {
		http.Error(w, "unhealthy", http.StatusServiceUnavailable)
		return
	}
	_, _ = fmt.Fprintln(w, "ok")
}

// fromWebPage reports whether a browser sent r for a page, and not for an address
// that its user typed. It refuses reads too, unlike [http.CrossOriginProtection],
// since a profile or a look-up that creates a topic is a GET.
func fromWebPage(r *http.Request) bool {
	if site := r.Header.Get("Sec-Fetch-Site"); site != "" && site != "none" && site != "same-origin" {
		return true
	}
	if referer := r.Referer(); referer != "" {
		if u, err := url.Parse(referer); err != nil || u.Host != r.Host {
			return true
		}
	}
	return r.Header.Get("Origin") != ""
}

func (s *server) knownHost(host string) bool {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	_, err := netip.ParseAddr(strings.Trim(host, "[]"))
	same := func(name string) bool { return strings.EqualFold(name, host) }
	return err == nil || same("localhost") || slices.ContainsFunc(s.hosts, same)
}

func bearer(r *http.Request) string {
	if scheme, secret, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
		return secret
	}
	return ""
}

func adminOnly(next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if err := catalog.Authorize(auth.FromContext(r.Context()), catalog.OpProfile, ""); err != nil {
			fail(w, err)
			return
		}
		next(w, r)
	}
}
