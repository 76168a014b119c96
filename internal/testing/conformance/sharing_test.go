package conformance

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	"github.com/reel/reel/engine"
	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

// receiveLoop handles and acks one message at a time, until ctx ends.
func receiveLoop(ctx context.Context, c consumer, handle func(wire.Message)) {
	for {
		m, err := c.Receive(ctx)
		if err != nil {
			return
		}
		handle(m)
		_ = c.Ack(m.Receipt) // a lost ack shows as a job that is run twice
	}
}

// jobQueue is a Shared subscription and the workers on it.
type jobQueue struct {
	*testing.T
	server *Server
	topic  *client.Topic
	ctx    context.Context

	workers sync.WaitGroup
	mu      sync.Mutex
	runs    map[[2]int]int // by partition and offset
	last    time.Time      // when the latest job ended
}

func newJobQueue(t *testing.T, partitions int) *jobQueue {
	ctx, cancel := context.WithCancel(t.Context())
	q := &jobQueue{T: t, server: Start(t, broker.Options{}), ctx: ctx, runs: map[[2]int]int{}}
	q.topic = Must(q.server.Dial(client.Options{}).TopicWith(ctx, "t", wire.TopicOptions{}, wire.Layout{Partitions: partitions}))(t)
	Must(q.topic.Subscribe(ctx, "s", wire.SubscriptionOptions{Mode: wire.Shared}))(t)
	t.Cleanup(func() {
		cancel()
		q.workers.Wait()
	})
	return q
}

// attach returns a consumer with default options, on a connection of its own.
func (q *jobQueue) attach() *client.Consumer {
	topic := Must(q.server.Dial(client.Options{}).LookupTopic(q.ctx, "t"))(q)
	return Must(Must(topic.LookupSubscription(q.ctx, "s"))(q).Attach(q.ctx, wire.ConsumerOptions{}))(q)
}

func (q *jobQueue) run(m wire.Message, length time.Duration) {
	if m.Attempt != 1 {
		q.Errorf("offset %d came as attempt %d", m.Offset, m.Attempt)
	}
	time.Sleep(length)
	q.mu.Lock()
	defer q.mu.Unlock()
	q.runs[[2]int{m.Partition, int(m.Offset)}]++
	q.last = time.Now()
}

// checkDone checks that n jobs have each run once, and returns when the last ended.
func (q *jobQueue) checkDone(n int) time.Time {
	q.mu.Lock()
	defer q.mu.Unlock()
	Equal(q, "jobs run", len(q.runs), n)
	for job, runs := range q.runs {
		Equal(q, fmt.Sprint("runs of ", job), runs, 1)
	}
	return q.last
}

func TestLateWorkersGetWhatOthersHavePrefetched(t *testing.T) {
	const jobs, workers = 400, 8
	styles := map[string]func(*jobQueue, func(wire.Message)){
		"Receive": func(q *jobQueue, handle func(wire.Message)) {
			c := q.attach()
			q.workers.Go(func() { receiveLoop(q.ctx, c, handle) })
		},
		"Work": func(q *jobQueue, handle func(wire.Message)) {
			c := q.attach()
			q.workers.Go(func() {
				_ = c.Work(q.ctx, client.WorkOptions{}, func(_ context.Context, m wire.Message) error { // it ends with ctx
					handle(m)
					return nil
				})
			})
		},
	}
	for style, startWorker := range styles {
		for _, tc := range []struct {
			length     time.Duration
			partitions int
		}{{50 * time.Millisecond, 1}, {50 * time.Millisecond, 4}, {2 * time.Millisecond, 1}, {time.Minute, 1}} {
			t.Run(fmt.Sprintf("%s/%v/%d", style, tc.length, tc.partitions), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					q, late := newJobQueue(t, tc.partitions), 10*tc.length
					handle := func(m wire.Message) { q.run(m, tc.length) }
					for range workers / 2 {
						startWorker(q, handle)
					}
					start := time.Now()
					for i := range tc.partitions {
						Must(q.topic.Partition(i).Append(q.ctx, Numbered(0, jobs/tc.partitions)...))(t)
					}
					time.Sleep(late)
					for range workers / 2 {
						startWorker(q, handle)
					}
					ideal := (jobs*tc.length + workers/2*late) / workers
					time.Sleep(2 * ideal)
					ratio := float64(q.checkDone(jobs).Sub(start)) / float64(ideal)
					t.Logf("%.3f times the ideal time", ratio)
					if ratio > 1.2 {
						t.Error("that is too slow")
					}
				})
			})
		}
	}
}

func TestIdleConsumersGetEvenParts(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, sub := w.setup(0, wire.SubscriptionOptions{Mode: wire.Shared})
		var got [4]atomic.Int64
		var workers sync.WaitGroup
		ctx, cancel := context.WithCancel(w.ctx)
		for i := range got {
			c := Must(sub.attach(wire.ConsumerOptions{}))(w)
			workers.Go(func() {
				ms, _ := c.ReceiveBatch(ctx, new(wire.Buffer)) // an error shows as no messages
				got[i].Store(int64(len(ms)))
			})
		}
		synctest.Wait()
		Must(topic.Append(w.ctx, Numbered(0, 40)...))(w)
		time.Sleep(time.Second)
		cancel()
		workers.Wait()
		for i := range got {
			Equal(w, fmt.Sprint("messages of consumer ", i), got[i].Load(), 10)
		}
	})
}

// One long job must not keep the quick ones that were prefetched behind it, down to the
// last, from an embedded worker or from a client that knows nothing of reclaiming.
func TestAnyKindOfConsumerGetsPrefetchedWork(t *testing.T) {
	for kind, startWorker := range map[string]func(*jobQueue){
		"embedded": func(q *jobQueue) {
			c := Must(onPartition(q.T, q.server, "t").Attach(q.ctx, wire.ConsumerOptions{}))(q)
			q.workers.Go(func() { receiveLoop(q.ctx, c, func(m wire.Message) { q.run(m, time.Microsecond) }) })
		},
		"a feed that cannot say when it waits": func(q *jobQueue) {
			var feed *engine.Feed
			o := engine.FeedOptions{Window: engine.Unlimited, Prefetches: true}
			feed = Must(onPartition(q.T, q.server, "t").Feed(q.ctx, o, engine.Sink{Deliver: func(d *wire.Delivery) bool {
				for _, s := range d.Spans {
					for o := s.First; o < s.End; o++ {
						q.run(wire.Message{Offset: o, Attempt: s.Attempt}, 0)
					}
					OK(q, feed.Ack(d.Epoch, s.Range))
				}
				return true
			}}))(q)
			feed.Start()
		},
	} {
		t.Run(kind, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				q := newJobQueue(t, 1)
				Must(q.topic.Append(q.ctx, Numbered(0, 500)...))(t)
				Take(t, q.attach(), 1)
				startWorker(q)
				time.Sleep(100 * time.Millisecond)
				q.checkDone(499)
			})
		})
	}
}

func TestAConsumerThatDoesNotAnswerHoldsUpOnlyItsOwnMessages(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, asked := newJobQueue(t, 1), new(atomic.Int64)
		Must(q.topic.Append(q.ctx, Numbered(0, 100)...))(t)
		sink := engine.Sink{Deliver: func(*wire.Delivery) bool { return true }, Reclaim: func(int) { asked.Add(1) }}
		Must(onPartition(t, q.server, "t").Feed(q.ctx, engine.FeedOptions{Window: 70, Prefetches: true}, sink))(t).Start()
		synctest.Wait()
		Take(t, q.attach(), 1)
		Equal(t, "messages", len(TakeAll(t, q.attach())), 29)
		Equal(t, "requests to the silent consumer", asked.Load(), 1)
	})
}

func TestASeekDuringAReclaimLosesAndRepeatsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newJobQueue(t, 1)
		Must(q.topic.Append(q.ctx, Numbered(0, 100)...))(t)
		peer := q.server.Dial(client.Options{})
		slow := Must(Must(peer.LookupTopic(q.ctx, "t"))(t).LookupSubscription(q.ctx, "s"))(t)
		Take(t, Must(slow.Attach(q.ctx, wire.ConsumerOptions{}))(t), 1)
		time.Sleep(10 * time.Millisecond)

		peer.Link().Up.Hold() // its releases arrive only after the seek has begun
		c := q.attach()
		q.workers.Go(func() { receiveLoop(q.ctx, c, func(m wire.Message) { q.run(m, 0) }) })
		time.Sleep(10 * time.Millisecond)
		time.AfterFunc(100*time.Millisecond, peer.Link().Up.Release)
		Must(onPartition(t, q.server, "t").Seek(q.ctx, wire.AtOffset(60)))(t)
		time.Sleep(time.Second)
		q.checkDone(40)
	})
}

func TestAReleasedMessageComesBeforeLaterOnes(t *testing.T) {
	for _, mode := range []wire.Mode{wire.Exclusive, wire.Failover, wire.KeyShared} {
		t.Run(mode.String(), func(t *testing.T) {
			onBothAPIs(t, func(w *fixture) {
				topic, sub := w.setup(0, wire.SubscriptionOptions{Mode: mode})
				c := Must(sub.attach(wire.ConsumerOptions{MaxInFlight: 8}))(w)
				for range 20 {
					Must(topic.Append(w.ctx, wire.Record{Key: []byte("k")}, wire.Record{Key: []byte("k")}))(w)
				}
				for o := wire.Offset(0); o < 40; o += 2 {
					first := Take(w, c, 2)
					OK(w, c.Release(first[1].Receipt))
					OK(w, c.Release(first[0].Receipt))
					again := Take(w, c, 2)
					Equal(w, "offsets", Offsets(slices.Concat(first, again)), []wire.Offset{o, o + 1, o, o + 1})
					Equal(w, "attempt", again[0].Attempt, 1)
					OK(w, c.Ack(Receipts(again)...))
				}
			})
		})
	}
}

func TestUnwantedMessagesDoNotFillATopic(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic := Must(w.topic("t", wire.TopicOptions{MaxBytes: 1 << 20}))(w)
		sub := Must(topic.subscribe("s", wire.SubscriptionOptions{}))(w)
		OK(w, sub.SetLane(w.ctx, "", wire.LaneOptions{Filter: `kind = "wanted"`}))
		fill := func() (err error) {
			for i := 0; i < 100 && err == nil; i++ {
				_, err = topic.Append(w.ctx, wire.Record{Value: make([]byte, 32<<10)})
			}
			return err
		}
		OK(w, fill())
		wanted := Must(topic.Append(w.ctx, wire.Record{Headers: []wire.Header{{Key: "kind", Value: []byte("wanted")}}}))(w)
		Is(w, fill(), wire.ErrFull, fmt.Sprint("offset ", wanted))
		Equal(w, "delivered", Offsets(TakeAll(w, Must(sub.attach(wire.ConsumerOptions{}))(w))), []wire.Offset{wanted})
	})
}
