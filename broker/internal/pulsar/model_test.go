package pulsar

import (
	"context"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/broker/internal/pulsar/protocol"
	"github.com/reel/reel/engine"
	"github.com/reel/reel/wire"
)

// receivedMessage is a message that an application has received. Its value is its offset.
type receivedMessage struct {
	offset, entry int64
	unacked       protocol.AckSet // its entry's, shared as in a client
}

// modelClient acks as stock clients do, even what it got before it last subscribed.
type modelClient struct {
	*peer
	byIndex bool
	hands   []receivedMessage
}

func (c *modelClient) receive() {
	for _, line := range c.take() {
		words := strings.Fields(line)
		name, list, isMessage := strings.Cut(words[0], "=")
		if !isMessage {
			continue
		}
		values, mask := strings.Split(list, ","), ^uint64(0)
		if len(words) > 1 && words[1] == "mask" {
			mask = must(strconv.ParseUint(words[2], 2, 64))
		}
		unacked := protocol.AckSet(nil).With(0, len(values))
		for i, v := range values {
			if mask>>i&1 != 0 {
				c.hands = append(c.hands, receivedMessage{must(strconv.ParseInt(v, 10, 64)), must(strconv.ParseInt(name, 10, 64)), unacked})
			}
		}
	}
}

func (c *modelClient) finish(i int, done map[int64]bool) {
	m := c.hands[i]
	c.hands = append(c.hands[:i], c.hands[i+1:]...)
	done[m.offset] = true
	m.unacked[0] &^= 1 << (m.offset - m.entry)
	if m.unacked[0] == 0 {
		c.send(ack(id(m.entry)))
	} else if c.byIndex {
		c.send(ack(id(m.entry, m.unacked...)))
	}
}

// Batches are cut, nacked and passed between two stock consumers and a native
// one, with acks coming late. No ack may cover a message that no application has
// finished, and no message may be left that none can finish.
func TestAcksCoverExactlyWhatApplicationsFinished(t *testing.T) {
	seeds := uint64(30)
	if os.Getenv("REEL_SOAK") != "" {
		seeds = 20_000
	}
	for seed := range seeds {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			withHarness(t, func(w *harness) { shuffleAcks(w, rand.New(rand.NewPCG(seed, 0))) })
		})
	}
}

func shuffleAcks(w *harness, random *rand.Rand) {
	const total = 16
	w.publish("0,1,2", "3", "4,5,6,7", "8,9", "10,11,12", "13,14,15")
	byIndex, done := random.IntN(2) == 0, make(map[int64]bool)
	var clients [2]*modelClient
	for i := range clients {
		clients[i] = &modelClient{peer: w.connect().send(subscribe(protocol.Shared, "c")), byIndex: byIndex}
	}
	var native *engine.Consumer
	for range 60 {
		c := clients[random.IntN(len(clients))]
		c.receive()
		switch step := random.IntN(10); {
		case step < 2:
			c.send(flow(uint32(1 + random.IntN(6))))
		case step == 2:
			c.send(&protocol.CloseConsumer{}, subscribe(protocol.Shared, "c"))
		case step == 3 && native == nil:
			native = must(w.sub().Attach(w.ctx, wire.ConsumerOptions{}))
			ctx, cancel := context.WithTimeout(w.ctx, time.Millisecond)
			m, err := native.Receive(ctx)
			if err == nil && random.IntN(3) == 0 {
				done[int64(m.Offset)] = true
				noError(native.Ack(m.Receipt))
			}
			cancel()
		case step == 3:
			noError(native.Close())
			native = nil
		case len(c.hands) == 0:
		case step == 4:
			c.send(&protocol.Redeliver{IDs: []protocol.MessageID{id(c.hands[random.IntN(len(c.hands))].entry)}})
		default:
			c.finish(random.IntN(len(c.hands)), done)
		}
		if acked := total - int(w.sub().Stats().Backlog); acked > len(done) {
			w.Fatalf("%d messages are acked, and only these were finished: %v", acked, done)
		}
	}
	if native != nil {
		noError(native.Close())
	}
	for _, c := range clients {
		c.send(flow(1000))
	}
	synctest.Wait()
	for _, c := range clients {
		for c.receive(); len(c.hands) > 0; {
			c.finish(0, done)
		}
	}
	w.wantBacklog(0)
}
