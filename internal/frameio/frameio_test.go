package frameio

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/wire"
)

func TestFramesOfAnySizeArriveWholeAndInEachSendersOrder(t *testing.T) {
	const senders, frames = 4, 200
	bodyOf := func(sender uint32, i int) []byte {
		rng := rand.New(rand.NewPCG(uint64(sender), uint64(i)))
		return bytes.Repeat([]byte{byte(i)}, rng.IntN(2<<rng.IntN(19)))
	}
	near, far := net.Pipe()
	out := NewOutbox()
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() {
		if err := errors.Join(out.Run(near, 0, nil), near.Close()); err != nil || out.Queued() != 0 {
			t.Errorf("%v, with %d bytes queued", err, out.Queued())
		}
	})
	running.Go(func() {
		var sending sync.WaitGroup
		for sender := range uint32(senders) {
			sending.Go(func() {
				for i := range frames {
					if body := bodyOf(sender, i); i%2 == 0 {
						out.Send(wire.FramePublish, sender, body)
					} else {
						out.Lend(wire.FramePublish, sender, body, new(Loan))
					}
				}
			})
		}
		sending.Wait()
		out.Close()
	})

	in, kept := NewReader(far, time.Hour), make([][]*Block, senders)
	h, err := in.Header()
	for ; err == nil; h, err = in.Header() {
		if _, err := in.Body(); err != nil {
			t.Fatal(err)
		}
		kept[h.ID] = append(kept[h.ID], in.Keep())
	}
	for sender, blocks := range kept {
		if len(blocks) != frames || !errors.Is(err, io.EOF) {
			t.Fatalf("sender %d: %d frames, then %v", sender, len(blocks), err)
		}
		for i, b := range blocks {
			if !bytes.Equal(b.B, bodyOf(uint32(sender), i)) {
				t.Errorf("sender %d: frame %d differs", sender, i)
			}
		}
	}
}

func TestTimeLimitIsForAFrameAndNotForTheWaitBetween(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		frame := wire.AppendFrame(nil, wire.FramePublish, 1, make([]byte, 100))
		go func() {
			for _, part := range [][]byte{frame[:5], frame[5:], nil, frame, frame[:50]} {
				if part == nil {
					time.Sleep(time.Hour)
				} else if _, err := near.Write(part); err != nil {
					t.Error(err)
				}
			}
		}()
		in := NewReader(far, time.Second)
		for i, want := range []error{nil, nil, wire.ErrUnavailable} {
			_, err := in.Header()
			if err == nil {
				_, err = in.Body()
			}
			if !errors.Is(err, want) {
				t.Errorf("frame %d: got %v, want %v", i, err, want)
			}
		}
	})
}

func TestLentBytesAreNeitherWrittenToNorReturnedEarly(t *testing.T) {
	var loan Loan
	body, out := make([]byte, minLentBytes, 2*minLentBytes), NewOutbox()
	out.Lend(wire.FramePublish, 1, body, &loan)
	out.Send(wire.FramePublish, 2, []byte("after"))
	out.Close()
	if spare := body[len(body):cap(body)]; !loan.Out() || bytes.Contains(spare, []byte("after")) {
		t.Fatalf("before the write, the loan is out: %t, and the room after it begins %q", loan.Out(), spare[:16])
	}
	near, far := net.Pipe()
	defer near.Close() //nolint:errcheck // closing a pipe cannot fail
	go func() { _, _ = io.Copy(io.Discard, far) }()
	if err := out.Run(near, 0, nil); err != nil || loan.Out() {
		t.Errorf("after the write: %v, and the loan is out: %t", err, loan.Out())
	}
}
