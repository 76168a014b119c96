package listener

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log/slog"
	"net"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/wire"
)

// These tests run on a fake clock, over pipes.

// hostConn is the server's end of a pipe, which claims to come from a host.
type hostConn struct {
	net.Conn
	host string
}

func (c hostConn) RemoteAddr() net.Addr { return &net.UnixAddr{Name: c.host + ":1"} }

// fixture is a server whose handlers do nothing until their connections end, so that a
// test can play the protocol's part itself.
type fixture struct {
	*testing.T
	*Server
}

func withServer(t *testing.T, o Options, test func(fixture)) {
	synctest.Test(t, func(t *testing.T) {
		o.Logger = slog.New(slog.DiscardHandler)
		f := fixture{t, New(o)}
		defer f.Close()
		test(f)
	})
}

func limited(all, perHost int) Options {
	return Options{Limits: Limits{MaxConnections: all, MaxConnectionsPerHost: perHost, MaxBufferedBytes: 100}}
}

// testConn is both ends of a connection. Conn is nil if the server did not take it.
type testConn struct {
	*Conn
	client net.Conn
}

func (f fixture) connectBy(accept func(net.Conn, Handler) bool, host string) *testConn {
	client, socket := net.Pipe()
	c := &testConn{client: client}
	accept(hostConn{socket, host}, func(accepted *Conn) {
		c.Conn = accepted
		<-accepted.Context().Done()
	})
	synctest.Wait()
	return c
}

func (f fixture) connect(host string) *testConn { return f.connectBy(f.Accept, host) }

func (f fixture) admitted(host string) *testConn {
	f.Helper()
	c := f.connect(host)
	f.wantError(c.Admit(), nil, "")
	return c
}

func (f fixture) wantError(err, want error, text string) {
	f.Helper()
	if !errors.Is(err, want) || err != nil && !strings.HasSuffix(err.Error(), text) {
		f.Fatalf("got %v, want %v ending in %q", err, want, text)
	}
}

func (f fixture) wantClosed(client net.Conn, want bool) {
	f.Helper()
	synctest.Wait()
	// A pipe refuses a deadline once either end is closed.
	if closed := client.SetDeadline(time.Time{}) != nil; closed != want {
		f.Fatalf("closed=%t, want %t", closed, want)
	}
}

func (f fixture) wantStats(want Stats) {
	f.Helper()
	synctest.Wait()
	if got := f.Stats(); got != want {
		f.Fatalf("stats are %+v, want %+v", got, want)
	}
}

func TestLimitsHoldInAllAndByHost(t *testing.T) {
	withServer(t, limited(3, 2), func(f fixture) {
		first := f.admitted("a")
		f.admitted("a")
		f.wantError(f.connect("a").Admit(), wire.ErrUnavailable, "limit of 2 connections from one host")
		f.admitted("b")
		f.wantError(f.connect("c").Admit(), wire.ErrUnavailable, "limit of 3 connections")
		f.wantStats(Stats{Open: 3, Accepted: 3, Refused: 2})

		first.Abort(nil)
		f.wantStats(Stats{Open: 2, Accepted: 3, Refused: 2})
		f.admitted("a")
	})
}

func TestAFloodOfPendingConnectionsCostsOnlyItsHost(t *testing.T) {
	withServer(t, limited(1, 1), func(f fixture) {
		slow, oldest := f.connect("slow"), f.connect("flood")
		for range MinPending - 2 {
			f.connect("flood")
		}
		f.wantClosed(oldest.client, false)
		f.connect("flood")
		f.wantClosed(oldest.client, true)
		f.wantClosed(slow.client, false)
		f.wantError(slow.Admit(), nil, "")
		f.wantStats(Stats{Open: 1, Accepted: 1, Refused: 1})
	})
}

func TestAdmitOnAcceptClosesWhatIsOverTheLimit(t *testing.T) {
	o := limited(1, 1)
	o.AdmitOnAccept = true
	withServer(t, o, func(f fixture) {
		first, second := f.connect("a"), f.connect("b")
		f.wantClosed(first.client, false)
		f.wantClosed(second.client, true)
		if second.Conn != nil {
			f.Fatal("the handler got a connection that was over the limit")
		}
		f.wantStats(Stats{Open: 1, Accepted: 1, Refused: 1})
	})
}

func TestInProcessConnectionsHaveNoTLSAndNoLimit(t *testing.T) {
	o := limited(1, 1)
	o.TLS = new(tls.Config)
	withServer(t, o, func(f fixture) {
		remote, local := f.admitted("a"), f.connectBy(f.AcceptInProcess, "a")
		if _, secure := remote.Stream.(*tls.Conn); !secure || local.Stream != local.Socket {
			f.Fatalf("the streams are %T and, in process, %T", remote.Stream, local.Stream)
		}
		f.wantError(local.Admit(), nil, "")
	})
}

func TestASocketIsClosedAfterItsHandlerUnlessHijacked(t *testing.T) {
	withServer(t, limited(1, 1), func(f fixture) {
		client, socket := net.Pipe()
		f.Accept(socket, func(*Conn) {})
		f.wantClosed(client, true)

		client, socket = net.Pipe()
		f.Accept(socket, (*Conn).Hijack)
		synctest.Wait()
		f.Close()
		f.wantClosed(client, false)
	})
}

func TestOneHostGetsHalfTheMemoryForFrames(t *testing.T) {
	withServer(t, limited(9, 9), func(f fixture) {
		reserve := func(c *testConn, n int, want error) {
			f.Helper()
			ctx, cancel := context.WithTimeout(f.Context(), time.Second)
			defer cancel()
			f.wantError(c.ReserveFrame(ctx, n), want, "")
		}
		a, b, c := f.admitted("a"), f.admitted("b"), f.admitted("c")
		reserve(a, 50, nil)
		reserve(f.admitted("a"), 1, context.DeadlineExceeded)
		reserve(b, 50, nil)
		reserve(c, 50, context.DeadlineExceeded)
		a.ReleaseFrame(50)
		reserve(c, 50, nil) // so the attempt that failed kept none of its host's share
	})
}

func TestShutdownDrainsAndThenAborts(t *testing.T) {
	withServer(t, limited(9, 9), func(f fixture) {
		pending, prompt, stubborn, late := f.connect("a"), f.admitted("a"), f.admitted("a"), f.admitted("a")
		asked := 0
		prompt.OnDrain(func() { prompt.Abort(nil) })
		stubborn.OnDrain(func() { asked++ })

		ctx, cancel := context.WithTimeout(f.Context(), time.Minute)
		defer cancel()
		began := time.Now()
		var shutdown sync.WaitGroup
		shutdown.Go(func() { f.Shutdown(ctx) })
		f.wantClosed(pending.client, true)
		f.wantClosed(prompt.client, true)
		f.wantClosed(stubborn.client, false)
		f.wantClosed(f.connect("a").client, true)
		f.wantError(pending.Admit(), ErrDraining, "")
		late.OnDrain(func() { late.Abort(nil) })
		f.wantClosed(late.client, true)

		shutdown.Wait()
		if took := time.Since(began); took != time.Minute || asked != 1 {
			f.Fatalf("the shutdown took %v, and asked %d times", took, asked)
		}
		f.wantError(context.Cause(stubborn.Context()), ErrDraining, "")
		f.wantStats(Stats{Accepted: 3})
	})
}

// scriptedListener returns from Accept each error that it is sent, and for nil a socket.
type scriptedListener struct {
	net.Listener
	script chan error
	closed chan struct{}
}

func newScriptedListener(script ...error) scriptedListener {
	l := scriptedListener{script: make(chan error, len(script)), closed: make(chan struct{})}
	for _, err := range script {
		l.script <- err
	}
	return l
}

func (l scriptedListener) Accept() (net.Conn, error) {
	select {
	case err := <-l.script:
		if err != nil {
			return nil, err
		}
		_, socket := net.Pipe()
		return socket, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l scriptedListener) Close() error {
	close(l.closed)
	return nil
}

func TestServeOutlastsALackOfDescriptorsButNotABrokenListener(t *testing.T) {
	withServer(t, limited(9, 9), func(f fixture) {
		l, began := newScriptedListener(syscall.EMFILE, nil, io.ErrClosedPipe), time.Now()
		handled := make(chan struct{})
		f.wantError(f.Serve(l, func(*Conn) { close(handled) }), io.ErrClosedPipe, "")
		if took := time.Since(began); took != acceptBackoff {
			f.Fatalf("it paused for %v", took)
		}
		<-handled
		<-l.closed
	})
}

func TestShutdownClosesListenersAndServeReturnsNil(t *testing.T) {
	withServer(t, limited(9, 9), func(f fixture) {
		l, served := newScriptedListener(), make(chan error)
		go func() { served <- f.Serve(l, nil) }()
		synctest.Wait()
		f.Close()
		select {
		case <-l.closed:
		default:
			f.Fatal("the listener is still open")
		}
		f.wantError(<-served, nil, "")

		l = newScriptedListener(nil)
		f.wantError(f.Serve(l, nil), nil, "")
		<-l.closed
	})
}
