//go:build unix

package main

import (
	"syscall"
	"testing"
)

func TestServersSurviveSIGHUP(t *testing.T) {
	t.Parallel()
	server, addrs := serve(t, t.TempDir())
	proxy := start(t, "proxy", "--server", addrs["listen"], "--listen", "127.0.0.1:0")
	proxy.line()
	server.signal(syscall.SIGHUP)
	proxy.signal(syscall.SIGHUP)
	reel(t, "still here\n", "pub", "t", "--server", addrs["listen"])
	for _, p := range []*process{proxy, server} {
		p.signal(syscall.SIGTERM)
		p.expect(0)
	}
}
