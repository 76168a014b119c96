package broker_test

import (
	"fmt"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

const leastBudget = 64 << 20

func liveBytes() int64 {
	runtime.GC()
	runtime.GC() // the second empties the pools
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

// attachOwn is the request that attaches to the subscription with a number for its name.
func attachOwn(i int) string {
	return fmt.Sprintf(`{"op":"attach","topic":"t","subscription":"%d","attach":{"window":10}}`, i)
}

func readAll(int) string { return `{"op":"read","topic":"t","range":{"first":0,"end":1}}` }

// stopReading opens n connections, each of which makes a request and reads no answer.
func stopReading(t testing.TB, s *Server, topic *client.Topic, n int, request func(int) string) {
	hello := Must(wire.EncodeBody(wire.FrameHello, &wire.Hello{Protocol: wire.Protocol}))(t)
	for i := range n {
		Must(topic.Subscribe(t.Context(), fmt.Sprint(i), client.SubscriptionOptions{}))(t)
		link, conn, err := s.Connect()
		OK(t, err)
		t.Cleanup(link.Cut)
		link.Down.Block()
		Must(conn.Write(wire.AppendFrame(nil, wire.FrameHello, 0, hello)))(t)
		Must(conn.Write(wire.AppendFrame(nil, wire.FrameRequest, 1, []byte(request(i)))))(t)
	}
}

func TestConnectionsThatDoNotReadShareOneBudget(t *testing.T) {
	for name, request := range map[string]func(int) string{"consumers": attachOwn, "reads": readAll} {
		t.Run(name, func(t *testing.T) {
			withBroker(t, 0, broker.Options{MaxBufferedBytes: leastBudget}, func(s *fixture) {
				large := wire.Record{Value: make([]byte, 5<<20)}
				Must(s.topic.Append(s.ctx, large))(s)
				Must(s.topic.Append(s.ctx, large))(s)
				reader := s.attach(client.Options{}, 0)
				OK(s, reader.Ack(Receipts(Take(s, reader, 2))...))

				before := liveBytes()
				stopReading(s, s.Server, s.topic, 30, request)
				synctest.Wait()
				if held := liveBytes() - before; held > leastBudget {
					s.Fatalf("they hold %d MiB", held>>20)
				}

				began := time.Now()
				Must(s.topic.Append(s.ctx, large))(s)
				Take(s, reader, 1)
				Equal(s, "a client that has been reading waited", time.Since(began), 0)

				// A newcomer cannot be told from them, so it takes its turn as they are cut off.
				topic := Must(s.Dial(client.Options{}).LookupTopic(s.ctx, "t"))(s)
				sub := Must(topic.Subscribe(s.ctx, "new", client.SubscriptionOptions{}))(s)
				ms := Take(s, Must(sub.Attach(s.ctx, client.ConsumerOptions{}))(s), 3)
				Equal(s, "the newcomer's messages", Offsets(ms), Count(0, 3))
				Equal(s, "their attempt", ms[0].Attempt, 1)
				Equal(s, "it had them within 15 s", time.Since(began) < 15*time.Second, true)
				Equal(s, "dials", reader.peer.Dials(), 1)
			})
		})
	}
}

// BenchmarkCostConnectionsThatDoNotRead reports the memory that they hold with a message of 8 MiB due to each.
func BenchmarkCostConnectionsThatDoNotRead(b *testing.B) {
	for _, n := range []int{10, 100} {
		b.Run(fmt.Sprint("n=", n), func(b *testing.B) {
			var held int64
			for b.Loop() {
				server := Start(b, broker.Options{})
				c := server.Dial(client.Options{})
				topic := Must(c.Topic(b.Context(), "t", client.TopicOptions{}))(b)
				Must(topic.Append(b.Context(), wire.Record{Value: make([]byte, wire.MaxRecordBytes)}))(b)
				before := liveBytes()
				stopReading(b, server, topic, n, attachOwn)
				time.Sleep(time.Second) // for the deliveries to be queued
				held = liveBytes() - before
				OK(b, c.Close())
				server.Kill()
			}
			b.ReportMetric(float64(held)/float64(n), "bytes/item")
			b.ReportMetric(float64(held>>20), "MiB")
		})
	}
}
