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
	"syscall"
	"testing"
	"time"
)

func expectFailure(t *testing.T, says string, args ...string) {
	t.Helper()
	p := start(t, args...)
	if p.expect(exitFailure); !strings.Contains(p.stderr.String(), says) {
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

func TestServeWithTLSAndTokens(t *testing.T) {
	t.Parallel()
	public, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	must(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	must(t, err)
	asNotepadSaves := func(text string) string { return writeFile(t, "\ufeff"+strings.ReplaceAll(text, "\n", "\r\n")) }
	certFile := asNotepadSaves(string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})))
	keyFile := writeFile(t, string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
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
