package golden

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/client"
	"github.com/reel/reel/engine"
	. "github.com/reel/reel/internal/testing/brokertest"
)

// writeClosed leaves a directory that was closed, damaged and then repaired.
func writeClosed(t *testing.T, root string) {
	withDeployment(t, root, []string{standaloneDir}, (*deployment).useEveryFeature)
	// A second start moves the saved state from Pebble's log into its tables.
	withDeployment(t, root, []string{standaloneDir}, func(s *deployment) {
		OK(t, s.engines[0].SetProperty(s.ctx, "app/owner", []byte("golden\x00")))
		topic := s.topic("repaired", client.TopicOptions{})
		s.subscribe(topic, "over the gap", client.SubscriptionOptions{})
		for _, value := range []string{"before", "to be damaged", "after"} {
			Must(topic.Append(s.ctx, text(value), text("beside it")))(t)
		}
	})
	overwrite(t, root, "to be damaged", 0, "X")
	Must(engine.Repair(t.Context(), filepath.Join(root, standaloneDir)))(t)
}

// writeKilled leaves what kill -9 would: a copy of a running broker's files. Its last
// appends are known only to the log, the very last is torn, and a consumer holds messages.
func writeKilled(t *testing.T, root string) {
	running := t.TempDir()
	withDeployment(t, running, []string{standaloneDir}, func(s *deployment) {
		s.useEveryFeature()
		topic := s.topic("interrupted", client.TopicOptions{})
		Must(topic.Append(s.ctx, Numbered(0, 5)...))(t)
		c := s.attach(s.subscribe(topic, "holding", client.SubscriptionOptions{MaxAttempts: 5}), "")
		OK(t, c.Ack(Take(t, c, 3)[1].Receipt))
		OK(t, c.Sync(s.ctx))
		Must(topic.AppendWith(s.ctx, client.AppendOptions{Producer: producer, Sequence: 7}, client.Record{Meta: client.Metadata{NotBefore: due}}, text("last words")))(t)
		synctest.Wait()
		OK(t, os.CopyFS(root, os.DirFS(running)))
	})
	overwrite(t, root, "last words", len("last words"), "\x01\x00\x00\x00half a batch")
}

// writeCluster leaves three members, which took over a directory that stood alone.
func writeCluster(t *testing.T, root string) {
	withDeployment(t, root, []string{standaloneDir}, func(s *deployment) {
		topic := s.topic("adopted", client.TopicOptions{})
		Must(topic.Append(s.ctx, Numbered(0, 3)...))(t)
		s.ackExcept(s.subscribe(topic, "s", client.SubscriptionOptions{}), 3, 2)
	})
	OK(t, os.Rename(filepath.Join(root, standaloneDir), filepath.Join(root, "a")))
	withDeployment(t, root, []string{"a", "b", "c"}, (*deployment).useEveryFeature)
}

// overwrite puts bytes into the segment that holds marker, at a distance from it.
func overwrite(t *testing.T, root, marker string, distance int, with string) {
	for _, path := range Must(filepath.Glob(filepath.Join(root, standaloneDir, "topics", "*", "*.log")))(t) {
		data := Must(os.ReadFile(path))(t)
		if at := bytes.Index(data, []byte(marker)); at >= 0 {
			at += distance
			OK(t, os.WriteFile(path, slices.Concat(data[:at], []byte(with), data[min(at+len(with), len(data)):]), 0o666))
			return
		}
	}
	t.Fatalf("no segment holds %q", marker)
}

// useEveryFeature exercises every feature that stores something.
func (s *deployment) useEveryFeature() {
	for _, step := range []func(){s.records, s.cursors, s.retries, s.lanes, s.retention, s.decaton, s.partitions, s.deletions} {
		step()
	}
	s.http(http.MethodPost, schemaPath, `{"type":"JSON","schema":"{\"type\":\"record\"}","properties":{"by":"golden"}}`)
}

const producer = "importer"

func (s *deployment) records() {
	topic := s.topic("records/größe", client.TopicOptions{MaxAge: 365 * 24 * time.Hour})
	s.subscribe(topic, "unread", client.SubscriptionOptions{})
	Must(topic.Append(s.ctx, client.Record{}, text("bare"), client.Record{
		Key: []byte("k\xff"), Value: []byte("v\x00"), Headers: []client.Header{header("h", "1"), header("empty", ""), header("h", "2")},
		Meta: client.Metadata{EventTime: time.Unix(-1, 5), NotBefore: due, App: "app", Instance: "i-1", Lane: "lane", Retries: 3},
	}))(s)
	for i, c := range []client.Compression{client.Uncompressed, client.Zstd, client.S2} {
		o := client.AppendOptions{Producer: producer, Sequence: uint64(10 * (i + 1)), Compression: c, Headers: []client.Header{header("shared", c.String())}}
		Must(topic.AppendWith(s.ctx, o, filler(0, 2, 500)...))(s)
	}
}

func (s *deployment) cursors() {
	topic := s.topic("segments", client.TopicOptions{SegmentBytes: 80 << 10})
	s.fill(topic, 4500)
	s.ackExcept(s.subscribe(topic, "holes", client.SubscriptionOptions{Mode: client.Shared}), 4400, 700)
	sought := s.subscribe(topic, "sought", client.SubscriptionOptions{Mode: client.Failover})
	Must(sought.Seek(s.ctx, client.AtOffset(4480)))(s)
	s.ackExcept(sought, 10, 3)
	Must(sought.Seek(s.ctx, client.Latest()))(s)
	Must(sought.SeekWith(s.ctx, client.SeekOptions{Undo: true}))(s)
	Must(sought.Seek(s.ctx, client.AtOffset(4495)))(s)
	OK(s, s.subscribe(topic, "paused", client.SubscriptionOptions{Mode: client.KeyShared, StrictOrder: true, Start: client.AtOffset(4498)}).Pause(s.ctx))
}

func (s *deployment) retries() {
	topic := s.topic("retries", client.TopicOptions{})
	s.subscribe(topic, "bystander", client.SubscriptionOptions{})
	sub := s.subscribe(topic, "workers", client.SubscriptionOptions{
		Mode: client.Shared, MaxAttempts: 4, DeadLetter: "retries/dead", AckTimeout: time.Hour, Backoff: time.Millisecond, MaxBackoff: time.Second,
	})
	c := s.attach(sub, "")
	fail := func(value string, times int) client.Receipt {
		Must(topic.Append(s.ctx, text(value)))(s)
		for range times {
			OK(s, c.Nack(0, Take(s, c, 1)[0].Receipt))
		}
		return Take(s, c, 1)[0].Receipt
	}
	OK(s, c.Nack(0, fail("exhausted, and redriven", 3)))
	OK(s, c.Sync(s.ctx))
	Must(sub.Redrive(s.ctx))(s)
	Take(s, c, 1)
	OK(s, c.Reject("unreadable", fail("rejected", 0)))
	OK(s, c.Nack(time.Until(due), fail("awaiting its third attempt", 1)))
	fail("on its fourth attempt", 3)
	OK(s, c.Sync(s.ctx))
	OK(s, c.Close())
}

func (s *deployment) lanes() {
	topic := s.topic("lanes", client.TopicOptions{LanePolicy: client.Hold})
	sub := s.subscribe(topic, "rollout", client.SubscriptionOptions{Mode: client.Shared, LanePolicy: client.Fallback, LaneGrace: 48 * time.Hour})
	names := []string{"", "held", "falling back", "in grace", "promoted", "to base", "to dead letters", "discarded", "set again", "undeclared"}
	OK(s, sub.SetLane(s.ctx, "", client.LaneOptions{Filter: "kind != 'noise'"}))
	OK(s, sub.SetLane(s.ctx, "held", client.LaneOptions{Policy: client.Hold, Filter: "kind = 'noise'"}))
	for _, lane := range names[2:9] {
		OK(s, sub.SetLane(s.ctx, lane, client.LaneOptions{Policy: client.Fallback}))
	}
	OK(s, s.attach(sub, "in grace").Close())
	promoted := s.attach(sub, "promoted")
	OK(s, sub.PromoteLane(s.ctx, "promoted"))
	OK(s, promoted.Close())
	for lane, to := range map[string]client.Disposal{"to base": client.ToBase, "to dead letters": client.ToDeadLetter, "discarded": client.Discard, "set again": client.Discard} {
		OK(s, sub.RetireLane(s.ctx, lane, to))
	}
	OK(s, sub.SetLane(s.ctx, "set again", client.LaneOptions{Policy: client.Hold}))
	for _, lane := range names {
		Must(topic.Append(client.WithLane(s.ctx, lane), client.Record{Headers: []client.Header{header("kind", "order")}}, client.Record{Headers: []client.Header{header("kind", "noise")}}))(s)
	}
	Must(sub.Describe(s.ctx))(s) // it reads the backlog, which disposes of the retired lanes' share
}

func (s *deployment) retention() {
	small := client.TopicOptions{SegmentBytes: 4 << 10, MaxBytes: 16 << 10}
	trimmed := s.topic("trimmed", small)
	s.fill(trimmed, 1000)
	s.subscribe(trimmed, "late", client.SubscriptionOptions{})
	small.Evict = true
	evicted := s.topic("evicted", small)
	s.subscribe(evicted, "not told yet", client.SubscriptionOptions{})
	s.fill(evicted, 1000)
}

func (s *deployment) decaton() {
	const metadata = "0880d095ffbc3112036170701a03692d312002"
	unhex := func(text string) []byte { return Must(hex.DecodeString(text))(s) }
	Must(s.topic("decaton", client.TopicOptions{Format: client.Decaton}).Append(s.ctx,
		client.Record{Value: unhex("0a13" + metadata + "120568656c6c6f")},
		client.Record{Value: []byte("with a field that Reel does not know"), Headers: []client.Header{{Key: "dt_meta", Value: unhex(metadata + "7807")}}},
		client.Record{Value: []byte("native"), Meta: client.Metadata{App: "app"}}))(s)
}

func (s *deployment) partitions() {
	topic := Must(s.client.TopicWith(s.ctx, "partitioned", client.TopicOptions{}, client.Layout{Partitions: 2}))(s)
	s.subscribe(topic, "keys", client.SubscriptionOptions{Mode: client.KeyShared})
	Must(topic.Grow(s.ctx, 1))(s)
	for key := range 8 {
		Must(topic.Append(s.ctx, client.Record{Key: fmt.Append(nil, key)}))(s)
	}
}

func (s *deployment) deletions() {
	Must(s.topic("made anew", client.TopicOptions{}).Append(s.ctx, text("gone")))(s)
	OK(s, s.client.DeleteTopic(s.ctx, "made anew"))
	topic := s.topic("made anew", client.TopicOptions{})
	s.subscribe(topic, "deleted", client.SubscriptionOptions{})
	OK(s, topic.DeleteSubscription(s.ctx, "deleted"))
}

func (s *deployment) topic(name string, o client.TopicOptions) *client.Topic {
	return Must(s.client.Topic(s.ctx, name, o))(s)
}

func (s *deployment) subscribe(topic *client.Topic, name string, o client.SubscriptionOptions) *client.Subscription {
	return Must(topic.Subscribe(s.ctx, name, o))(s)
}

func (s *deployment) attach(sub *client.Subscription, lane string) *client.Consumer {
	return Must(sub.Attach(s.ctx, client.ConsumerOptions{Lane: lane}))(s)
}

// fill appends n messages, in batches that differ in their times.
func (s *deployment) fill(topic *client.Topic, n int) {
	for first := 0; first < n; first += 100 {
		Must(topic.Append(s.ctx, filler(first, 100, 40)...))(s)
		time.Sleep(time.Millisecond)
	}
}

// ackExcept receives n messages, and acks all but those whose offsets are multiples of hole.
func (s *deployment) ackExcept(sub *client.Subscription, n int, hole client.Offset) {
	c := s.attach(sub, "")
	for range n {
		if m := Take(s, c, 1)[0]; m.Offset%hole != 0 {
			OK(s, c.Ack(m.Receipt))
		}
	}
	OK(s, c.Sync(s.ctx))
	OK(s, c.Close())
}

func text(value string) client.Record { return client.Record{Value: []byte(value)} }

func header(key, value string) client.Header { return client.Header{Key: key, Value: []byte(value)} }

// filler takes room in a log, and little in an archive.
func filler(first, n, size int) (rs []client.Record) {
	for i := range n {
		rs = append(rs, client.Record{Value: fmt.Appendf(nil, "%0*d", size, (first+i)%130)})
	}
	return rs
}
