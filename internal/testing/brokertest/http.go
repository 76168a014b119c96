package brokertest

import (
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/reel/reel/broker"
)

// HTTP makes one request of a broker's HTTP server, and returns the body of a
// reply that says all is well.
func (n *Network) HTTP(t testing.TB, b *broker.Broker, method, path, body string) string {
	t.Helper()
	l := n.Listen("http:80")
	defer l.Close()    //nolint:errcheck // it cannot fail
	go b.ServeAdmin(l) //nolint:errcheck // it ends when the listener does
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return n.Dialer("browser")(ctx, "http:80")
	}}
	request := Must(http.NewRequestWithContext(t.Context(), method, "http://localhost"+path, strings.NewReader(body)))(t)
	request.Header.Set("Content-Type", "application/json")
	reply, err := transport.RoundTrip(request)
	OK(t, err)
	defer reply.Body.Close() //nolint:errcheck // it has been read
	text := string(Must(io.ReadAll(reply.Body))(t))
	if reply.StatusCode >= http.StatusMultipleChoices {
		t.Fatalf("%s %s: %s: %s", method, path, reply.Status, text)
	}
	return text
}
