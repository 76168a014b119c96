//go:build unix

package main

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

func expectFailure(t *testing.T, says string, args ...string) {
	t.Helper()
	p := start(t, args...)
	p.expect(exitFailure)
	if !strings.Contains(p.stderr.String(), says) {
		t.Errorf("%q said %q, want %q", args, &p.stderr, says)
	}
}

func writeFile(t *testing.T, content string) string {
	name := filepath.Join(t.TempDir(), "file")
	must(t, os.WriteFile(name, []byte(content), 0o600))
	return name
}

func TestServeHoldsItsDirectoryAndDrainsOnSIGTERM(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	server, addrs := serve(t, dir, "--sync-interval", "1h", "--http", "127.0.0.1:0")
	target := "--server=" + addrs["listen"]
	expectFailure(t, "reel serve --dir", "stats", "--dir", dir)
	expectFailure(t, "reel backup", "verify", "--dir", dir)
	unmade := filepath.Join(t.TempDir(), "unmade")
	expectFailure(t, "--listen", "serve", "--dir", unmade, "--listen", addrs["listen"])
	if _, err := os.Stat(unmade); err == nil {
		t.Error("a broker that could not listen made its directory")
	}

	reel(t, "a\nb\nc\n", "pub", "t", target)
	reel(t, "", "sub", "t", "s", "--count", "2", target)
	response, err := http.Get("http://" + addrs["http"] + "/metrics")
	must(t, err)
	metrics, err := io.ReadAll(response.Body)
	must(t, response.Body.Close())
	if err != nil || !strings.Contains(string(metrics), `subscription="s"`) {
		t.Errorf("the metrics are %q, %v", metrics, err)
	}

	server.signal(syscall.SIGTERM)
	server.expect(0)
	for line := range strings.Lines(server.stderr.String()) {
		if !json.Valid([]byte(line)) {
			t.Errorf("with --json it logged %q", line)
		}
	}
	expectText(t, "what is left", reel(t, "", "sub", "t", "s", "--count", "1", "--dir", dir), "c\n")
}

// relay gives brokers that come and go one address, which stays the test's own.
type relay struct {
	net.Listener
	to atomic.Pointer[string] // nil: hang up
}

func newRelay(t *testing.T) *relay {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	r := &relay{Listener: l}
	t.Cleanup(func() { must(t, l.Close()) })
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			go r.pass(conn)
		}
	}()
	return r
}

// pass leaves it to the two ends to report a broken connection.
func (r *relay) pass(client net.Conn) {
	defer func() { _ = client.Close() }()
	to := r.to.Load()
	if to == nil {
		return
	}
	server, err := net.Dial("tcp", *to)
	if err != nil {
		return
	}
	go func() {
		_, _ = io.Copy(server, client)
		_ = server.Close()
	}()
	_, _ = io.Copy(client, server)
}

func TestSubOutlastsItsBroker(t *testing.T) {
	t.Parallel()
	dir, r := t.TempDir(), newRelay(t)
	target := "--server=" + r.Addr().String()
	restart := func() *process {
		server, addrs := serve(t, dir)
		r.to.Store(new(addrs["listen"]))
		return server
	}
	stop := func(server *process, s syscall.Signal) {
		r.to.Store(nil)
		server.signal(s)
		server.wait()
	}
	server := restart()
	reel(t, "a\n", "pub", "t", target)

	// Nothing is in doubt after a drain, so an interrupt is a clean end.
	sub := start(t, "sub", "t", "first", target)
	sub.line()
	for !strings.Contains(reel(t, "", "stats", "t", "first", target), "below offset 1 is acked") {
		time.Sleep(20 * time.Millisecond)
	}
	stop(server, syscall.SIGTERM)
	sub.signal(syscall.SIGINT)
	sub.expect(0)

	// A broker that is gone does not pass for one with nothing to deliver.
	server = restart()
	sub = start(t, "sub", "t", "s", target)
	sub.line()
	idler := start(t, "sub", "t", "idler", "--no-ack", "--idle", "3s", "--retry-for", "0", target)
	idler.line()
	stop(server, syscall.SIGKILL)
	idler.expect(exitFailure)

	// Nor is a kill that has been ridden out a failure.
	restart()
	reel(t, "b\n", "pub", "t", target)
	if line := sub.line(); line == "a" { // the kill may have lost its ack
		sub.line()
	}
	sub.signal(syscall.SIGINT)
	sub.expect(0)
	if floorOf(t, target) != 2 {
		t.Errorf("%d are acked, want 2", floorOf(t, target))
	}
}

// selfSigned returns a certificate for loopback, and its key.
func selfSigned(t *testing.T) (certPEM, keyPEM string) {
	public, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	must(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	must(t, err)
	encode := func(kind string, der []byte) string {
		return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
	}
	return encode("CERTIFICATE", cert), encode("PRIVATE KEY", key)
}

func TestServeWithTLSAndTokens(t *testing.T) {
	t.Parallel()
	asNotepadSaves := func(text string) string { return writeFile(t, "\ufeff"+strings.ReplaceAll(text, "\n", "\r\n")) }
	cert, key := selfSigned(t)
	certFile, keyFile := asNotepadSaves(cert), writeFile(t, key)
	writer, reader := rand.Text(), rand.Text()
	tokens := writeFile(t, "writer "+writer+" produce:t\nreader "+reader+" consume:t\n")

	_, addrs := serve(t, t.TempDir(), "--tls-cert", certFile, "--tls-key", keyFile, "--tokens", tokens)
	target, trust := "--server="+addrs["listen"], "--tls-ca="+certFile
	asWriter, asReader := "--token-file="+asNotepadSaves(writer+"\n"), "--token-file="+writeFile(t, reader)

	// Each command needs no right but the one that its name suggests.
	reel(t, "a\n", "pub", "t", target, trust, asWriter)
	reel(t, "b\n", "pub", "t", "--producer", "p", target, trust, asWriter)
	expectText(t, "sub", reel(t, "", "sub", "t", "s", "--count", "2", target, trust, asReader), "a\nb\n")
	reel(t, "", "stats", target, trust, asReader)

	expectFailure(t, "denied", "read", "t", target, trust, asWriter)
	expectFailure(t, "denied", "read", "t", target, trust)
	expectFailure(t, "certificate", "read", "t", target, "--tls", asReader)
	expectFailure(t, "TLS", "read", "t", target, asReader)
}
