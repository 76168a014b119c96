package dispatch

import (
	"fmt"
	"testing"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/wire"
)

// keyedFleet is KeyShared consumers that each hold up to some number of messages of a backlog.
type keyedFleet struct {
	*Dispatcher
	window  Window
	members []*Consumer
}

func newKeyedFleet(tb testing.TB, n, maxInFlight int) *keyedFleet {
	const end = wire.Offset(2 * keySlots) // most slots are in use, which is the worst case
	f := &keyedFleet{Dispatcher: New(Config{Options: wire.SubscriptionOptions{Mode: wire.KeyShared}}, 1, NewProgress(0), end, new(cursor.Set), 0)}
	f.window = Window{Offsets: wire.Range{End: end}, Ends: []wire.Offset{end}, Router: f.Router()}
	for o := range end {
		f.window.AddRoutes(f.Router().Route(o, &wire.Record{Key: fmt.Append(nil, o)}), 1)
	}
	for range n {
		c, err := f.Attach(ConsumerConfig{MaxInFlight: maxInFlight, MaxInFlightBytes: 1}, wire.Reset{}, 0)
		if err != nil {
			tb.Fatal(err)
		}
		f.members = append(f.members, c)
	}
	f.serveWoken()
	return f
}

// serveWoken has each consumer that is woken take what it can.
func (f *keyedFleet) serveWoken() {
	for woken := f.Woken(); len(woken) > 0; woken = f.Woken() {
		for _, c := range append([]*Consumer(nil), woken...) {
			for _, _, ok := f.Peek(c); ok; _, _, ok = f.Peek(c) {
				f.Take(c, &f.window, wire.Unlimited, nil, 0)
			}
		}
	}
}

func TestALeavingConsumerDisturbsOnlyItsOwnKeys(t *testing.T) {
	f := newKeyedFleet(t, 50, 1)
	queued := f.base.consumers.queued - int(f.members[0].queue.Len())
	f.Detach(f.members[0], 0)
	f.keys.rebalance(f.Dispatcher)
	if got := f.base.consumers.queued; got != queued || got == 0 {
		t.Errorf("the others' queues have %d messages, and had %d", got, queued)
	}
}

func BenchmarkCostKeySharedConsumersLeave(b *testing.B) {
	for _, n := range []int{250, 2500} {
		b.Run(fmt.Sprint("n=", n), func(b *testing.B) {
			for b.Loop() {
				b.StopTimer()
				f := newKeyedFleet(b, n, wire.Unlimited)
				b.StartTimer()
				for _, c := range f.members {
					f.Detach(c, 0)
					f.serveWoken()
				}
			}
		})
	}
}
