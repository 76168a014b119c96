//go:build unix

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/reel/reel/client"
	"github.com/reel/reel/engine"
	bt "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/internal/testing/faulttest"
)

// clusterLoad keeps a cluster busy while a test does things to one node at a time.
//
// It has two parts. One is a [faulttest.Workload], which checks linearizability and the
// seek fence on a log that is trimmed. The other is a topic that keeps everything, in
// many small segments, and has a partition for each node to lead.
type clusterLoad struct {
	cluster    *realCluster
	operator   *client.Client
	history    *faulttest.Workload
	partitions []*partitionLoad
	stop       func()
}

// partitionLoad is one producer and one consumer. Since the producer's batches follow
// from their numbers, so does the message at each offset.
type partitionLoad struct {
	topic    *client.Topic
	sub      *client.Subscription
	producer producer
	// stored and acked count the messages that were confirmed, and whose acks were synced.
	stored, acked atomic.Uint64
	// values belongs to the consumer, and holds the messages as far as it has needed them.
	values  []string
	batches int
}

func startLoad(t *testing.T, c *realCluster, seed uint64) *clusterLoad {
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	l := &clusterLoad{cluster: c, operator: c.dial("operator", client.Options{}), history: faulttest.Start(t, seed, c.dial)}
	l.stop = func() {
		stop()
		running.Wait()
	}
	user := c.dial("user", client.Options{})
	t.Cleanup(l.stop)
	// A majority is always up, so the only error allowed is that for acks in doubt.
	repeat := func(what string, step func(context.Context) error) {
		running.Go(func() {
			for ctx.Err() == nil {
				if err := step(ctx); err != nil && ctx.Err() == nil {
					t.Errorf("%s: %v", what, err)
					return
				}
				time.Sleep(100 * time.Millisecond)
			}
		})
	}
	topic := bt.Must(user.TopicWith(ctx, "kept", client.TopicOptions{SegmentBytes: 64 << 10}, client.Layout{Partitions: len(c.names)}))(t)
	sub := bt.Must(topic.Subscribe(ctx, "s", client.SubscriptionOptions{}))(t)
	for i := range c.names {
		p := &partitionLoad{topic: topic.Partition(i), sub: sub.Partition(i), producer: producer{name: fmt.Sprint("p", i)}}
		l.partitions = append(l.partitions, p)
		consumer := bt.Must(p.sub.Attach(ctx, client.ConsumerOptions{}))(t)
		repeat(fmt.Sprint("the producer of partition ", i), p.produce)
		repeat(fmt.Sprint("the consumer of partition ", i), func(ctx context.Context) error { return p.consume(ctx, consumer) })
	}
	return l
}

func (p *partitionLoad) produce(ctx context.Context) error {
	index := len(p.producer.confirmed)
	if err := p.producer.publish(ctx, p.topic); err != nil {
		return err
	}
	if got, want := p.producer.confirmed[index], client.Offset(p.stored.Load()); got != want {
		return fmt.Errorf("batch %d was stored at offset %d, and the one before it ended at %d", index, got, want)
	}
	p.stored.Add(uint64(len(p.producer.batch(index))))
	return nil
}

func (p *partitionLoad) consume(ctx context.Context, c *client.Consumer) error {
	messages, err := c.ReceiveBatch(ctx, new(client.Buffer))
	for _, m := range messages {
		err = errors.Join(err, p.checkMessage(m))
	}
	// The cursor is checked before the next ack, which would make up for one that was lost.
	if err = errors.Join(err, p.checkCursor(ctx)); err != nil {
		return err
	}
	last := messages[len(messages)-1]
	err = errors.Join(c.AckThrough(last.Receipt), c.Sync(ctx))
	if err == nil {
		p.acked.Store(max(p.acked.Load(), uint64(last.Offset)+1))
	} else if !errors.Is(err, client.ErrUnknownOutcome) {
		return err
	}
	return nil
}

func (p *partitionLoad) checkMessage(m client.Message) error {
	for ; len(p.values) <= int(m.Offset); p.batches++ {
		for _, r := range p.producer.batch(p.batches) {
			p.values = append(p.values, string(r.Value))
		}
	}
	if string(m.Key) != p.producer.name || string(m.Value) != p.values[m.Offset] {
		return fmt.Errorf("offset %d is %s %s, want %s %s", m.Offset, m.Key, m.Value, p.producer.name, p.values[m.Offset])
	}
	return nil
}

func (p *partitionLoad) checkCursor(ctx context.Context) error {
	infos, err := p.sub.Describe(ctx)
	if err == nil && uint64(infos[0].Floor) < p.acked.Load() {
		return fmt.Errorf("the cursor is at offset %d, and acks were synced up to %d", infos[0].Floor, p.acked.Load())
	}
	return err
}

// checkLog requires that the log has every confirmed message, and no other.
func (p *partitionLoad) checkLog(ctx context.Context) error {
	var end uint64
	for m, err := range p.topic.Read(ctx, client.Earliest(), client.Latest()) {
		if err != nil {
			return err
		} else if uint64(m.Offset) != end {
			return fmt.Errorf("read offset %d, want %d", m.Offset, end)
		} else if err := p.checkMessage(m); err != nil {
			return err
		}
		end++
	}
	if end != p.stored.Load() {
		return fmt.Errorf("the log has %d messages, and %d were confirmed", end, p.stored.Load())
	}
	return nil
}

// awaitProgress returns once each partition has confirmed a new message and its ack.
func (l *clusterLoad) awaitProgress(t *testing.T) {
	t.Helper()
	var before []uint64
	for _, p := range l.partitions {
		before = append(before, p.stored.Load())
	}
	bt.Eventually(t, func() error {
		if t.Failed() {
			t.FailNow()
		}
		for i, p := range l.partitions {
			if p.acked.Load() <= before[i] {
				return fmt.Errorf("partition %d has stalled, with %d messages stored and %d acked", i, p.stored.Load(), p.acked.Load())
			}
		}
		return nil
	})
}

// finish ends the load, checks what each node serves when it leads, and then stops the
// nodes and checks that their directories are whole and hold the same offsets.
func (l *clusterLoad) finish(t *testing.T) {
	t.Helper()
	ctx, c := t.Context(), l.cluster
	l.stop()
	for _, p := range l.partitions {
		must(t, p.produce(ctx)) // the batch that the stop left in doubt
	}
	l.history.Finish()
	topic := bt.Must(l.operator.LookupTopic(ctx, "kept"))(t)
	for i, leader := range c.names {
		bt.Must(topic.Move(ctx, slices.Concat(c.names[i:], c.names[:i])...))(t)
		bt.Eventually(t, func() error {
			m, err := topic.Map(ctx)
			if slices.ContainsFunc(m.Partitions, func(p client.Placement) bool { return p.Leader.Name != leader || len(p.MovingTo) > 0 }) {
				return fmt.Errorf("node %s does not lead all of %+v", leader, m)
			}
			return err
		})
		for i, p := range l.partitions {
			if err := errors.Join(p.checkLog(ctx), p.checkCursor(ctx)); err != nil {
				t.Fatalf("partition %d on node %s: %v", i, leader, err)
			}
		}
	}
	c.awaitWhole(l.operator)
	for _, name := range c.names {
		c.signal(name, syscall.SIGTERM)
	}
	for _, name := range c.names {
		l.verify(t, name)
	}
}

func (l *clusterLoad) verify(t *testing.T, node string) {
	t.Helper()
	p := start(t, "verify", "--json", "--dir", l.cluster.dirs[node])
	held := map[string]client.Range{}
	for reports := json.NewDecoder(p.stdout); reports.More(); {
		var r engine.TopicReport
		must(t, reports.Decode(&r))
		held[r.Topic] = r.Offsets
	}
	p.expect(0)
	for i, p := range l.partitions {
		name := "kept"
		if i > 0 {
			name = fmt.Sprint(name, "-partition-", i)
		}
		bt.Equal(t, name+" on node "+node, held[name], client.Range{End: client.Offset(p.stored.Load())})
	}
	if _, ok := held[faulttest.Topic]; !ok {
		t.Errorf("node %s has no replica of %q", node, faulttest.Topic)
	}
}
