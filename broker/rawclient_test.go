package broker_test

import (
	"errors"
	"io"
	"net"
	"time"

	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

// rawClient is a client that sends whatever a test says, and reads only when told to.
type rawClient struct {
	s *fixture
	net.Conn
}

// connect returns a connection from a host, on which nothing has been said.
func (s *fixture) connect(host string) rawClient {
	s.Helper()
	near, far := net.Pipe()
	OK(s, s.Accept(far, host))
	s.Cleanup(func() { _ = near.Close() })
	return rawClient{s, near}
}

// handshake returns a connection whose hello has been answered.
func (s *fixture) handshake(host string, features ...wire.Feature) rawClient {
	s.Helper()
	r := s.connect(host)
	r.hello(features...)
	r.expect(wire.FrameHello)
	return r
}

func (r rawClient) hello(features ...wire.Feature) {
	r.send(wire.FrameHello, 0, Must(wire.EncodeBody(wire.FrameHello, &wire.Hello{Protocol: wire.Protocol, Features: features}))(r.s))
}

func (r rawClient) write(p []byte) {
	r.s.Helper()
	Must(r.Write(p))(r.s)
}

func (r rawClient) send(kind wire.FrameKind, id uint32, body []byte) {
	r.s.Helper()
	r.write(wire.AppendFrame(nil, kind, id, body))
}

func (r rawClient) request(id uint32, json string) {
	r.s.Helper()
	r.send(wire.FrameRequest, id, []byte(json))
}

// open begins a stream.
func (r rawClient) open(id uint32, json string) {
	r.s.Helper()
	r.request(id, json)
	r.expect(wire.FrameReply)
}

const (
	publishRequest = `{"op":"publish","topic":"t"}`
	attachRequest  = `{"op":"attach","topic":"t","subscription":"s","attach":{"name":"raw","window":10}}`
)

// expect returns the next frame that is not a notice.
func (r rawClient) expect(kind wire.FrameKind) Frame {
	r.s.Helper()
	OK(r.s, r.SetReadDeadline(time.Now().Add(time.Hour)))
	for {
		if f := Must(ReadFrame(r))(r.s); f.Kind == kind {
			return f
		} else if f.Kind != wire.FrameNotice {
			r.s.Fatalf("got a frame of kind %d (%.200q), want %d", f.Kind, f.Body, kind)
		}
	}
}

// fault returns the error with which an exchange ends.
func (r rawClient) fault(id uint32) error {
	r.s.Helper()
	f, fault := r.expect(wire.FrameEnd), new(wire.Fault)
	Equal(r.s, "exchange", f.ID, id)
	OK(r.s, wire.DecodeBody(f.Body, fault))
	return fault
}

// connectionFault returns the error with which the connection ends.
func (r rawClient) connectionFault() error {
	r.s.Helper()
	err := r.fault(0)
	Equal(r.s, "closed", errors.Is(ErrorOf(ReadFrame(r)), io.EOF), true)
	return err
}

// checkAlive checks that the connection still works.
func (r rawClient) checkAlive() {
	r.s.Helper()
	r.send(wire.FramePing, 0, nil)
	r.expect(wire.FramePong)
}

func encode(o wire.BatchOptions, rs ...wire.Record) []byte {
	var b wire.Builder
	err := b.Reset(o)
	for i := range rs {
		err = errors.Join(err, b.Add(&rs[i]))
	}
	if err != nil {
		panic(err)
	}
	return b.Batch().Bytes()
}

// checkServesOthers checks that the broker serves others at once.
func (s *fixture) checkServesOthers() {
	s.Helper()
	began := time.Now()
	Must(s.topic.Append(s.ctx, wire.Record{Value: make([]byte, 1<<20)}))(s)
	Equal(s, "another client waited", time.Since(began), 0)
}
