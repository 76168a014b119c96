package broker_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	. "github.com/reel/reel/internal/testing/brokertest"
)

// fenceChecker holds consumers to the fence's guarantees.
type fenceChecker struct {
	t *testing.T

	mu       sync.Mutex
	floor    map[string]client.Epoch // what each may no longer go below
	targets  map[client.Epoch]client.Offset
	acked    map[client.Epoch]map[client.Offset]bool // of the latest epochs
	received int
	refused  int
}

// consume handles messages slowly, so that its queue is full when a seek comes.
// It acks half of them late, in the hope that a seek falls in between.
func (f *fenceChecker) consume(ctx context.Context, sub *client.Subscription, name string, rng *rand.Rand) {
	told := client.Epoch(1)
	c, err := sub.Attach(ctx, client.ConsumerOptions{Name: name, MaxInFlight: 5000, LastEpoch: told, OnReset: func(r client.Reset) error {
		if r.Epoch <= told {
			f.t.Errorf("%s was told of epoch %d after epoch %d", name, r.Epoch, told)
		}
		told = r.Epoch
		return nil
	}})
	var held []client.Message
	for buf := (&client.Buffer{Max: 5}); err == nil; time.Sleep(time.Duration(1+rng.IntN(20)) * time.Millisecond) {
		f.mu.Lock()
		floor := f.floor[name]
		f.mu.Unlock()
		var ms []client.Message
		ms, err = c.ReceiveBatch(ctx, buf)
		for _, m := range ms {
			if m.Epoch < floor || m.Epoch != told || string(m.Value) != strconv.Itoa(int(m.Offset)) {
				f.t.Errorf("%s got offset %d (%q) of epoch %d; it was told of %d, and a seek to %d had returned", name, m.Offset, m.Value, m.Epoch, told, floor)
			}
		}
		held = append(held, ms...)
		if err == nil && rng.IntN(2) == 0 {
			err, held = f.ack(c, held), held[:0]
		}
	}
	if ctx.Err() == nil {
		f.t.Errorf("%s: %v", name, err)
	}
}

func (f *fenceChecker) ack(c *client.Consumer, ms []client.Message) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.received += len(ms)
	for _, m := range ms {
		if f.acked[m.Epoch] == nil {
			f.acked[m.Epoch] = make(map[client.Offset]bool)
		}
		f.acked[m.Epoch][m.Offset] = true
		if target, known := f.targets[m.Epoch]; known && m.Offset < target {
			f.t.Errorf("epoch %d began at offset %d, and delivered %d", m.Epoch, target, m.Offset)
		}
	}
	err := c.Ack(Receipts(ms)...)
	if errors.Is(err, client.ErrStaleEpoch) {
		f.refused++
		return nil
	}
	return err
}

func (f *fenceChecker) recordSeek(r client.SeekResult, names []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.targets[r.Epoch] = r.Offset
	delete(f.acked, r.Epoch-100)
	for _, name := range names {
		if !slices.Contains(r.Unconfirmed, name) {
			f.floor[name] = r.Epoch
		}
	}
}

// checkAcks fails if the broker counts more acks in an epoch than were made in it.
func (f *fenceChecker) checkAcks(s client.SubscriptionStats, end client.Offset) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if target, known := f.targets[s.Epoch]; known {
		if applied := uint64(end-target) - s.Backlog; applied > uint64(len(f.acked[s.Epoch])) {
			f.t.Errorf("epoch %d has %d acks, and its consumers made %d", s.Epoch, applied, len(f.acked[s.Epoch]))
		}
	}
}

func TestSeeksHoldWhileConnectionsAreCutAndBrokersKilled(t *testing.T) {
	rounds, seeks := 1, 60
	if os.Getenv("REEL_SOAK") != "" {
		rounds, seeks = 10, 1000
	}
	for seed := range rounds {
		t.Run(fmt.Sprint("seed-", seed), func(t *testing.T) { seekUnderFaults(t, uint64(seed), seeks) })
	}
}

// seekUnderFaults takes its faults from the seed. How goroutines interleave is up to the scheduler.
func seekUnderFaults(t *testing.T, seed uint64, seeks int) {
	const messages, consumers = 60_000, 8
	withBroker(t, 0, broker.Options{}, func(s *fixture) {
		rng := rand.New(rand.NewPCG(seed, 0))
		for i := 0; i < messages; i += 1000 {
			Must(s.topic.Append(s.ctx, Numbered(i, i+1000)...))(s)
		}
		check := &fenceChecker{
			t: s.T, floor: map[string]client.Epoch{}, targets: map[client.Epoch]client.Offset{},
			acked: map[client.Epoch]map[client.Offset]bool{},
		}
		ctx, stop := context.WithCancel(s.ctx)
		var running sync.WaitGroup
		defer running.Wait()
		defer stop()
		var peers []*Peer
		var subs []*client.Subscription
		var names []string
		for i := range consumers {
			peer, name := s.Dial(client.Options{RetryFor: time.Hour}), fmt.Sprint("c", i)
			sub := s.subscriptionOf(peer)
			peers, subs, names = append(peers, peer), append(subs, sub), append(names, name)
			running.Go(func() { check.consume(ctx, sub, name, rand.New(rand.NewPCG(seed, uint64(i)+1))) })
		}
		// The producer shares its connection with a consumer, and with seeks.
		side := Must(peers[0].Topic(s.ctx, "side", client.TopicOptions{}))(s)
		producer := Must(side.Producer(client.ProducerOptions{}))(s)
		synctest.Wait()

		var faults, kills, unconfirmed, sent int
		later := func(f func()) {
			time.AfterFunc(time.Duration(rng.IntN(4000))*time.Millisecond, f)
		}
		done := 0
		for done < seeks && !s.Failed() {
			OK(s, producer.Send(s.ctx, Numbered(sent, sent+1)[0]))
			sent++
			var seeking sync.WaitGroup
			for range 1 + rng.IntN(8)/7 { // now and then, two at once
				sub, to := subs[rng.IntN(consumers)], client.Offset(rng.IntN(messages-45_000))
				seeking.Go(func() {
					r, err := sub.Seek(ctx, client.AtOffset(to))
					if err == nil {
						check.recordSeek(r, names)
						check.mu.Lock()
						done, unconfirmed = done+1, unconfirmed+len(r.Unconfirmed)
						check.mu.Unlock()
					} else if !errors.Is(err, client.ErrUnknownOutcome) {
						s.Error(err)
					}
				})
			}
			if rng.IntN(2) == 0 { // else the fault races with the seek
				time.Sleep(time.Duration(rng.IntN(30)) * time.Millisecond)
			}
			faults++
			switch link := peers[rng.IntN(consumers)].Link(); rng.IntN(30) {
			case 0:
				kills++
				for _, link := range s.KillSilently() {
					if rng.IntN(2) == 0 {
						link.Cut()
					} else {
						later(link.Cut) // its client goes on in ignorance
					}
				}
				s.Start()
			case 1, 2, 3:
				link.Cut()
			case 4:
				link.Down.Hold()
				link.CutBroker()
				later(link.Cut)
			case 5:
				link.Up.Hold()
				link.CutClient()
				later(link.Cut)
			case 6, 7:
				flow := []*Flow{link.Up, link.Down}[rng.IntN(2)]
				flow.Hold()
				later(flow.Release)
			default:
				faults--
			}
			seeking.Wait()
			time.Sleep(time.Duration(rng.IntN(30)) * time.Millisecond)
			check.checkAcks(Must(s.operator.Stats(s.ctx))(s), messages)
		}

		// No stall: the last epoch runs to its end unaided, since a seek would refill
		// a window that had leaked. Then all that follows one more seek is handled.
		time.Sleep(2 * time.Minute)
		rest := Must(s.operator.Stats(s.ctx))(s)
		Equal(s, "left to deliver in the last epoch", rest.Backlog-rest.InFlight, 0)
		Equal(s, "each holds only its last few of it", rest.InFlight < 100*consumers, true)
		last := Must(s.operator.Seek(s.ctx, client.AtOffset(messages-2000)))(s)
		Equal(s, "unconfirmed once all is mended", last.Unconfirmed, nil)
		time.Sleep(time.Minute)
		stats := Must(s.operator.Stats(s.ctx))(s)
		check.mu.Lock()
		defer check.mu.Unlock()
		Equal(s, "handled or held", uint64(len(check.acked[last.Epoch]))+stats.InFlight, 2000)
		Equal(s, "still to deliver", stats.Backlog, stats.InFlight)
		Equal(s, "each holds only its last few", stats.InFlight < 100*consumers, true)

		OK(s, producer.Close())
		next := 0
		for m, err := range side.Read(s.ctx, client.Earliest(), client.Latest()) {
			OK(s, err)
			Equal(s, "the producer's record", string(m.Value), strconv.Itoa(next))
			next++
		}
		Equal(s, "the producer's records", next, sent)
		s.Logf("%d seeks (%d consumers unconfirmed), %d faults (%d kills), %d messages, %d acks refused as stale",
			seeks, unconfirmed, faults, kills, check.received, check.refused)
	})
}
