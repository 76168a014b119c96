package broker_test

import (
	"context"
	"errors"
	"net"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	"github.com/reel/reel/engine"
	. "github.com/reel/reel/internal/testing/brokertest"
)

// These run both sides in one process, over loopback TCP and a real disk, with 100-byte values.

const relaxed = time.Second

var payload = make([]byte, 100)

// serveTCP starts a broker, and returns its engine and address.
func serveTCP(t testing.TB, syncInterval time.Duration, o broker.Options) (*engine.Engine, string) {
	e := Must(engine.Open(t.TempDir(), engine.Options{SyncInterval: syncInterval}))(t)
	b := Must(broker.New(e, o))(t)
	l := Must(net.Listen("tcp", "127.0.0.1:0"))(t)
	served := make(chan error)
	go func() { served <- b.Serve(l) }()
	t.Cleanup(func() { OK(t, errors.Join(b.Close(), <-served, e.Close())) })
	return e, l.Addr().String()
}

func dialTopic(t testing.TB, addr string) *client.Topic {
	c := Must(client.Dial(t.Context(), addr, client.Options{}))(t)
	t.Cleanup(func() { OK(t, c.Close()) })
	return Must(c.Topic(t.Context(), "t", client.TopicOptions{}))(t)
}

func subscribe(t testing.TB, addr string, mode client.Mode) *client.Subscription {
	return Must(dialTopic(t, addr).Subscribe(t.Context(), "s", client.SubscriptionOptions{Mode: mode}))(t)
}

// fill stores n messages in batches of 100, with so many different keys.
func fill(b *testing.B, e *engine.Engine, n, keys int) {
	topic := Must(e.Topic(b.Context(), "t", engine.TopicOptions{}))(b)
	rs := make([]engine.Record, 100)
	for i := 0; i < n; i += len(rs) {
		for j := range rs {
			rs[j].Value = payload
			if keys > 0 {
				rs[j].Key = strconv.AppendInt(rs[j].Key[:0], int64((i+j)%keys), 10)
			}
		}
		Must(topic.Append(b.Context(), rs[:min(len(rs), n-i)]...))(b)
	}
	OK(b, e.Sync(b.Context()))
}

func reportRate(b *testing.B) { b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msg/s") }

func BenchmarkPublish(b *testing.B) {
	for name, interval := range map[string]time.Duration{"relaxed": relaxed, "durable": 0} {
		b.Run(name, func(b *testing.B) {
			_, addr := serveTCP(b, interval, broker.Options{})
			ctx, p := b.Context(), Must(dialTopic(b, addr).Producer(client.ProducerOptions{}))(b)
			b.ResetTimer()
			for range b.N {
				if err := p.Send(ctx, client.Record{Value: payload}); err != nil {
					b.Fatal(err)
				}
			}
			OK(b, p.Close())
			b.StopTimer()
			reportRate(b)
		})
	}
}

// Each of these receives some messages and acks them, and returns how many.
var consumeStyles = map[string]func(*client.Consumer) func(context.Context) (int, error){
	"Receive": func(c *client.Consumer) func(context.Context) (int, error) {
		return func(ctx context.Context) (int, error) {
			m, err := c.Receive(ctx)
			if err != nil {
				return 0, err
			}
			return 1, c.Ack(m.Receipt)
		}
	},
	"ReceiveBatch": func(c *client.Consumer) func(context.Context) (int, error) {
		var buf client.Buffer
		var receipts []client.Receipt
		return func(ctx context.Context) (int, error) {
			ms, err := c.ReceiveBatch(ctx, &buf)
			if err != nil {
				return 0, err
			}
			receipts = receipts[:0]
			for i := range ms {
				receipts = append(receipts, ms[i].Receipt)
			}
			return len(ms), c.Ack(receipts...)
		}
	},
}

func benchmarkConsume(b *testing.B, mode client.Mode, consumers, keys int) {
	for name, style := range consumeStyles {
		b.Run(name, func(b *testing.B) {
			e, addr := serveTCP(b, relaxed, broker.Options{})
			fill(b, e, b.N, keys)
			sub := subscribe(b, addr, mode)
			OK(b, sub.Pause(b.Context()))
			ctx, done := context.WithCancel(b.Context())
			defer done()
			var got atomic.Int64
			var running sync.WaitGroup
			for range consumers {
				c := Must(subscribe(b, addr, mode).Attach(ctx, client.ConsumerOptions{MaxInFlight: 5000}))(b)
				running.Go(func() {
					for next := style(c); ctx.Err() == nil; {
						n, err := next(ctx)
						if err != nil && ctx.Err() == nil {
							b.Error(err)
						}
						if got.Add(int64(n)) == int64(b.N) || err != nil {
							done()
						}
					}
				})
			}
			b.ResetTimer()
			OK(b, sub.Resume(b.Context()))
			running.Wait()
			b.StopTimer()
			reportRate(b)
		})
	}
}

func BenchmarkConsume(b *testing.B)   { benchmarkConsume(b, client.Exclusive, 1, 0) }
func BenchmarkKeyShared(b *testing.B) { benchmarkConsume(b, client.KeyShared, 8, 10_000) }

func reportPercentiles(b *testing.B, times []time.Duration) {
	slices.Sort(times)
	b.ReportMetric(float64(times[len(times)/2].Microseconds()), "p50-µs")
	b.ReportMetric(float64(times[len(times)*99/100].Microseconds()), "p99-µs")
}

// BenchmarkLatency times each message from Send to Receive, at about 1,000 a second.
func BenchmarkLatency(b *testing.B) {
	_, addr := serveTCP(b, relaxed, broker.Options{})
	ctx, p := b.Context(), Must(dialTopic(b, addr).Producer(client.ProducerOptions{}))(b)
	c := Must(subscribe(b, addr, client.Exclusive).Attach(ctx, client.ConsumerOptions{}))(b)
	var times []time.Duration
	for b.Loop() {
		time.Sleep(time.Millisecond)
		began := time.Now()
		OK(b, p.Send(ctx, client.Record{Value: payload}))
		m := Must(c.Receive(ctx))(b)
		times = append(times, time.Since(began))
		OK(b, c.Ack(m.Receipt))
	}
	reportPercentiles(b, times)
}

// BenchmarkSeek times from the call of Seek to the first new message, with 5,000 prefetched.
func BenchmarkSeek(b *testing.B) {
	e, addr := serveTCP(b, relaxed, broker.Options{})
	fill(b, e, 100_000, 0)
	ctx, sub := b.Context(), subscribe(b, addr, client.Exclusive)
	c := Must(sub.Attach(ctx, client.ConsumerOptions{MaxInFlight: 5000}))(b)
	var times []time.Duration
	for i := 0; b.Loop(); i++ {
		time.Sleep(2 * time.Millisecond) // for the queue to fill
		to, began := client.Offset(i*7919%90_000), time.Now()
		Must(sub.Seek(ctx, client.AtOffset(to)))(b)
		m := Must(c.Receive(ctx))(b)
		times = append(times, time.Since(began))
		Equal(b, "first offset", m.Offset, to)
	}
	reportPercentiles(b, times)
}
