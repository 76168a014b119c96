//go:build unix

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/reel/reel/client"
)

// killRuns runs scenario in both write modes, on fresh directories. A scenario kills
// a process that many times. Under REEL_SOAK, each test makes 200 kills.
func killRuns(t *testing.T, scenario func(t *testing.T, kills int, syncInterval string)) {
	t.Parallel()
	runs, kills := 1, 2
	if os.Getenv("REEL_SOAK") != "" {
		runs, kills = 20, 5
	}
	for run := range runs {
		for mode, interval := range map[string]string{"durable": "0", "relaxed": "20ms"} {
			t.Run(fmt.Sprint(mode, "-", run), func(t *testing.T) { scenario(t, kills, "--sync-interval="+interval) })
		}
	}
}

// kill ends p at a moment that no seed could repeat, and checks what it left.
func kill(t *testing.T, p *process, dir string, within time.Duration) {
	t.Helper()
	time.Sleep(rand.N(within))
	p.signal(syscall.SIGKILL)
	p.expect(-1)
	reel(t, "", "verify", "--dir", dir)
}

func TestAKilledBrokerKeepsAllThatItConfirmed(t *testing.T) {
	killRuns(t, func(t *testing.T, kills int, syncInterval string) {
		dir := t.TempDir()
		reel(t, "", "topic", "create", "t", "--segment-bytes", "64KiB", "--dir", dir)
		w := workload{producers: []*producer{{name: "a"}, {name: "b"}}, acks: map[client.Offset]bool{}}
		w.seeks.epoch = 1
		for round := 0; ; round++ {
			server, addrs := serve(t, dir, syncInterval, "--lease", "500ms")
			ctx, cancel := context.WithTimeout(t.Context(), waitTimeout)
			c, err := client.Dial(ctx, addrs["listen"], client.Options{RetryFor: -1, Dial: dialUntil(ctx)})
			must(t, err)
			w.open(ctx, t, c)
			end := w.checkLog(ctx, t)
			w.checkSeeks(ctx, t)
			if round == kills {
				w.checkAcks(ctx, t, end)
				must(t, c.Close())
				cancel()
				return
			}
			w.runUntilKilled(ctx, t, func() {
				time.Sleep(rand.N(50 * time.Millisecond))
				w.killed.Store(true)
				server.signal(syscall.SIGKILL)
				cancel()
			})
			_ = c.Close() // its broker is gone
			server.expect(-1)
			reel(t, "", "verify", "--dir", dir)
			if rand.N(2) == 0 {
				// Once more, with luck in the middle of recovery.
				kill(t, start(t, "serve", "--dir", dir, "--listen", "127.0.0.1:0", syncInterval), dir, 60*time.Millisecond)
			}
		}
	})
}

// dialUntil keeps a client from reconnecting to a port that its broker has given up.
func dialUntil(alive context.Context) func(context.Context, string) (net.Conn, error) {
	var dialed atomic.Bool
	return func(_ context.Context, addr string) (net.Conn, error) {
		if dialed.Swap(true) {
			return nil, errors.New("the broker was killed")
		}
		return new(net.Dialer).DialContext(alive, "tcp", addr)
	}
}

// workload publishes, acks and seeks, and remembers what the broker confirmed.
// Each of its parts belongs to one goroutine while it runs.
type workload struct {
	topic           *client.Topic
	acking, seeking *client.Subscription
	killed          atomic.Bool

	producers []*producer
	// acks has each offset that was acked: true once the ack was synced.
	acks  map[client.Offset]bool
	seeks struct {
		epoch                client.Epoch
		confirmed, attempted client.Offset
	}
}

type producer struct {
	name      string
	confirmed []client.Offset // where each batch is; its sequence is its index plus one
}

func (p *producer) batch(index int) []client.Record {
	records := make([]client.Record, 1+index*7%40)
	for i := range records {
		records[i] = client.Record{Key: []byte(p.name), Value: fmt.Appendf(nil, "%d/%d/%0*d", index, i, index*13%300, 0)}
	}
	return records
}

// publish sends the next batch, which after a kill may have been stored already.
func (p *producer) publish(ctx context.Context, t *client.Topic) error {
	index := len(p.confirmed)
	at, err := t.AppendWith(ctx, client.AppendOptions{Producer: p.name, Sequence: uint64(index + 1)}, p.batch(index)...)
	if err == nil {
		p.confirmed = append(p.confirmed, at.First)
	}
	return err
}

func (w *workload) open(ctx context.Context, t *testing.T, c *client.Client) {
	var err1, err2, err3 error
	w.topic, err1 = c.LookupTopic(ctx, "t")
	must(t, err1)
	w.acking, err2 = w.topic.Subscribe(ctx, "acking", client.SubscriptionOptions{Mode: client.Shared})
	w.seeking, err3 = w.topic.Subscribe(ctx, "seeking", client.SubscriptionOptions{})
	must(t, errors.Join(err2, err3))
}

// runUntilKilled calls kill once every part has had something confirmed.
func (w *workload) runUntilKilled(ctx context.Context, t *testing.T, kill func()) {
	consumer, err := w.acking.Attach(ctx, client.ConsumerOptions{MaxInFlight: client.Unlimited})
	must(t, err)
	w.killed.Store(false)
	var started, running sync.WaitGroup
	repeat := func(step func() error) {
		started.Add(1)
		running.Go(func() {
			err := step()
			for started.Done(); err == nil; {
				err = step()
			}
			if !w.killed.Load() {
				t.Errorf("before the kill: %v", err)
			}
		})
	}
	repeat(func() error { return w.seek(ctx) })
	started.Wait() // the first seek after a crash waits out a lease
	for _, p := range w.producers {
		repeat(func() error { return p.publish(ctx, w.topic) })
	}
	repeat(func() error { return w.ack(ctx, consumer) })
	started.Wait()
	kill()
	running.Wait()
}

// ack leaves holes among the messages that it receives.
func (w *workload) ack(ctx context.Context, c *client.Consumer) error {
	messages, err := c.ReceiveBatch(ctx, new(client.Buffer))
	var acked []client.Offset
	for _, m := range messages {
		if w.acks[m.Offset] {
			return fmt.Errorf("offset %d came again after its ack was synced", m.Offset)
		}
		if err == nil && rand.N(10) > 0 {
			w.acks[m.Offset], acked = false, append(acked, m.Offset)
			err = c.Ack(m.Receipt)
		}
	}
	if err = errors.Join(err, c.Sync(ctx)); err == nil {
		for _, offset := range acked {
			w.acks[offset] = true
		}
	}
	return err
}

func (w *workload) seek(ctx context.Context) error {
	end, err := w.topic.Resolve(ctx, client.Latest())
	if err != nil {
		return err
	}
	w.seeks.attempted = rand.N(end + 1)
	result, err := w.seeking.Seek(ctx, client.AtOffset(w.seeks.attempted))
	if err == nil {
		w.seeks.epoch, w.seeks.confirmed = result.Epoch, result.Offset
	}
	return err
}

// checkLog resends what was in doubt. The log must then be the confirmed batches,
// each where it was confirmed, and nothing else. It returns the log's end.
func (w *workload) checkLog(ctx context.Context, t *testing.T) client.Offset {
	want := map[client.Offset]string{}
	for _, p := range w.producers {
		must(t, p.publish(ctx, w.topic))
		for index, first := range p.confirmed {
			for i, r := range p.batch(index) {
				if _, taken := want[first+client.Offset(i)]; taken {
					t.Fatalf("offset %d was confirmed twice", first+client.Offset(i))
				}
				want[first+client.Offset(i)] = p.name + string(r.Value)
			}
		}
	}
	var end client.Offset
	for m, err := range w.topic.Read(ctx, client.Earliest(), client.Latest()) {
		must(t, err)
		if m.Offset != end || string(m.Key)+string(m.Value) != want[end] {
			t.Fatalf("offset %d is %s%s, want %q at %d", m.Offset, m.Key, m.Value, want[end], end)
		}
		end++
	}
	if int(end) != len(want) {
		t.Fatalf("the log has %d messages, and %d were confirmed", end, len(want))
	}
	return end
}

// checkSeeks requires that the cursor and the epoch are both of the last confirmed seek, or
// both of the one that the kill cut short.
func (w *workload) checkSeeks(ctx context.Context, t *testing.T) {
	infos, err := w.seeking.Describe(ctx)
	must(t, err)
	epoch, floor, s := infos[0].Epoch, infos[0].Floor, &w.seeks
	if (epoch != s.epoch || floor != s.confirmed) && (epoch != s.epoch+1 || floor != s.attempted) {
		t.Fatalf("the subscription is at offset %d in epoch %d, after %+v", floor, epoch, *s)
	}
	s.epoch, s.confirmed = epoch, floor
}

// checkAcks requires that every message that was never acked is delivered again,
// and none whose ack was synced.
func (w *workload) checkAcks(ctx context.Context, t *testing.T, end client.Offset) {
	stats, err := w.acking.Stats(ctx)
	must(t, err)
	c, err := w.acking.Attach(ctx, client.ConsumerOptions{MaxInFlight: client.Unlimited})
	must(t, err)
	came := map[client.Offset]bool{}
	for range stats.Backlog {
		m, err := c.Receive(ctx)
		must(t, err)
		came[m.Offset] = true
	}
	for offset := range end {
		if synced, acked := w.acks[offset]; synced && came[offset] {
			t.Fatalf("offset %d came again after its ack was synced", offset)
		} else if !acked && !came[offset] {
			t.Fatalf("offset %d was never acked, and is gone", offset)
		}
	}
}

func TestKilledPubAndSubLoseAndDoubleNothing(t *testing.T) {
	const step = 3000 // lines; more than the pipe and the buffers hold
	killRuns(t, func(t *testing.T, kills int, syncInterval string) {
		dir := t.TempDir()
		target := "--dir=" + dir
		pub := []string{"pub", "t", "--producer", "p", syncInterval, target}
		// A kill while the directory is being made must not spoil it either.
		create := []string{"topic", "create", "t", "--segment-bytes", "256KiB", target}
		early := start(t, create...)
		time.Sleep(rand.N(60 * time.Millisecond))
		_ = early.cmd.Process.Kill() // it may have finished
		early.wait()
		reel(t, "", create...)

		total := (2*kills + 2) * step
		for round := range kills {
			// Each run starts from the top, and is killed further on.
			p := start(t, pub...)
			_, err := io.WriteString(p.stdin, numbered(0, (2*round+1)*step))
			must(t, err)
			more := numbered((2*round+1)*step, (2*round+3)*step)
			go func() { _, _ = io.WriteString(p.stdin, more) }() // until the kill
			kill(t, p, dir, 5*time.Millisecond)
		}
		reel(t, numbered(0, total), pub...)
		expectText(t, "the log", reel(t, "", "read", "t", target), numbered(0, total))

		for range kills {
			// A run that ends by itself has saved its acks. One that is killed may have
			// saved fewer than it wrote, but never more.
			first, err := strconv.Atoi(strings.TrimSpace(reel(t, "", "sub", "t", "s", "--count", "1", syncInterval, target)))
			must(t, err)
			p := start(t, "sub", "t", "s", syncInterval, target)
			var got strings.Builder
			for range 1 + rand.N(step/2) {
				got.WriteString(p.line() + "\n")
			}
			kill(t, p, dir, 250*time.Millisecond)
			got.WriteString(p.rest())
			written := first + 1 + strings.Count(got.String(), "\n")
			expectText(t, "sub", got.String(), numbered(first+1, written+1)[:got.Len()])
			if floor := floorOf(t, target); floor <= first || floor > written {
				t.Fatalf("%d are acked, want from %d to %d", floor, first+1, written)
			}
		}
	})
}
