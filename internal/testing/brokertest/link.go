package brokertest

import (
	"io"
	"net"
	"sync"

	"github.com/reel/reel/wire"
)

// Link is a connection between a client and a broker, which a test can disturb.
// Like a network it buffers, so that a sender does not notice when it holds frames.
type Link struct {
	// Up carries frames to the broker, and Down to the client.
	Up, Down *Flow
}

// NewLink returns a link and its two ends.
func NewLink() (l *Link, client, broker net.Conn) {
	client, nearClient := net.Pipe()
	broker, nearBroker := net.Pipe()
	return &Link{Up: newFlow(nearClient, nearBroker), Down: newFlow(nearBroker, nearClient)}, client, broker
}

// Hold holds both flows, as a network partition would.
func (l *Link) Hold() {
	l.Up.Hold()
	l.Down.Hold()
}

// sever is Hold for a broker that is about to die: nothing more that it sends
// arrives, even after Release.
func (l *Link) sever() { l.Down.change(func() { l.Down.held, l.Down.severed = true, true }) }

// Release releases both flows.
func (l *Link) Release() {
	l.Up.Release()
	l.Down.Release()
}

// Cut breaks the link at both ends, and loses what it holds.
func (l *Link) Cut() {
	l.CutClient()
	l.CutBroker()
	l.Release()
}

// CutClient breaks the client's end. The broker learns of it after whatever Up holds.
func (l *Link) CutClient() { _ = l.Up.from.Close() }

// CutBroker breaks the broker's end. The client learns of it after whatever Down holds.
func (l *Link) CutBroker() { _ = l.Down.from.Close() }

// Frame is a frame on its way.
type Frame struct {
	wire.FrameHeader
	Body []byte
}

// Flow is one direction of a [Link].
type Flow struct {
	from, to net.Conn

	mu      sync.Mutex
	changed sync.Cond
	queue   []Frame
	ended   bool
	held    bool
	deaf    bool
	severed bool // nothing that is sent from now on arrives
	watch   func(Frame)
}

func newFlow(from, to net.Conn) *Flow {
	f := &Flow{from: from, to: to}
	f.changed.L = &f.mu
	go f.receive()
	go f.forward()
	return f
}

func (f *Flow) change(apply func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	apply()
	f.changed.Broadcast()
}

// Hold keeps frames, and news of the sender's end, from arriving until Release.
func (f *Flow) Hold() { f.change(func() { f.held = true }) }

// Block is Hold, and after one more frame blocks the sender too, as a peer that
// does not read would.
func (f *Flow) Block() { f.change(func() { f.held, f.deaf = true, true }) }

// Release undoes Hold and Block.
func (f *Flow) Release() { f.change(func() { f.held, f.deaf = false, false }) }

// Watch has see called with each frame that is sent, before it can arrive.
func (f *Flow) Watch(see func(Frame)) { f.change(func() { f.watch = see }) }

// ReadFrame reads one frame.
func ReadFrame(r io.Reader) (frame Frame, err error) {
	header := make([]byte, wire.FrameHeaderBytes)
	if _, err := io.ReadFull(r, header); err != nil {
		return frame, err
	}
	frame.FrameHeader, err = wire.ParseFrameHeader(header)
	if err != nil {
		return frame, err
	}
	frame.Body = make([]byte, frame.Length)
	_, err = io.ReadFull(r, frame.Body)
	return frame, err
}

func (f *Flow) receive() {
	defer f.change(func() { f.ended = true })
	for {
		frame, err := ReadFrame(f.from)
		if err != nil {
			return
		}
		f.mu.Lock()
		see := f.watch
		f.mu.Unlock()
		if see != nil {
			see(frame)
		}
		f.mu.Lock()
		if !f.severed {
			f.queue = append(f.queue, frame)
			f.changed.Broadcast()
		}
		for f.deaf {
			f.changed.Wait()
		}
		f.mu.Unlock()
	}
}

func (f *Flow) forward() {
	defer f.to.Close() //nolint:errcheck // a pipe's Close cannot fail
	for {
		f.mu.Lock()
		for f.held || len(f.queue) == 0 && !f.ended {
			f.changed.Wait()
		}
		if len(f.queue) == 0 {
			f.mu.Unlock()
			return
		}
		frame := f.queue[0]
		f.queue = f.queue[1:]
		f.mu.Unlock()
		// If the far end has gone, the other flow brings the news.
		_, _ = f.to.Write(wire.AppendFrame(nil, frame.Kind, frame.ID, frame.Body))
	}
}
