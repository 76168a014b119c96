package conformance

import (
	"bytes"
	"context"
	"strings"
	"testing"
	"time"

	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

func TestRecordsComeBackWhole(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, sub := w.setup(0, wire.SubscriptionOptions{})
		full := wire.Record{
			Key: []byte("k"), Value: bytes.Repeat([]byte("v"), 1000),
			Headers: []wire.Header{{Key: "h", Value: []byte("1")}, {Key: "h", Value: []byte{0xff}}},
			Meta:    wire.Metadata{EventTime: time.Unix(5, 6), App: "app", Instance: "i", Lane: "canary", Retries: 2},
		}
		shared := wire.Header{Key: "shared", Value: []byte("s")}
		for i, c := range []wire.Compression{wire.Uncompressed, wire.Zstd, wire.S2} {
			a := Must(topic.AppendWith(w.ctx, wire.AppendOptions{Compression: c, Headers: []wire.Header{shared}}, full))(w)
			Equal(w, "appended", a, wire.Appended{First: wire.Offset(i)})
		}
		full.Headers = append([]wire.Header{shared}, full.Headers...)
		read, received := w.read(topic), Take(w, w.attach(sub, wire.ConsumerOptions{}), 3)
		for i := range 3 {
			want := wire.Message{Record: full, Offset: wire.Offset(i), Time: read[i].Time}
			Equal(w, "read", read[i], want)
			want.Epoch, want.Attempt, want.Receipt = 1, 1, received[i].Receipt
			Equal(w, "received", received[i], want)
			Equal(w, "append time", read[i].Time.Equal(time.Now()), true)
		}
	})
}

func TestLargestRecordFits(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, sub := w.setup(0, wire.SubscriptionOptions{})
		value := bytes.Repeat([]byte{7}, wire.MaxRecordBytes)
		Must(topic.Append(w.ctx, wire.Record{Value: value}))(w)
		Equal(w, "received whole", bytes.Equal(Take(w, w.attach(sub, wire.ConsumerOptions{}), 1)[0].Value, value), true)
	})
}

func TestRefusedAppendStoresNothingAndHarmsNoOther(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, _ := w.setup(1, wire.SubscriptionOptions{})
		good := wire.Record{Value: []byte("good")}
		Is(w, ErrorOf(topic.Append(w.ctx, good, wire.Record{Value: make([]byte, wire.MaxRecordBytes+1)})), wire.ErrTooLarge)
		Is(w, ErrorOf(topic.Append(w.ctx, good, wire.Record{Meta: wire.Metadata{Lane: "a\nb"}})), wire.ErrInvalid, "lane")
		ended, cancel := context.WithCancel(w.ctx)
		cancel()
		Is(w, ErrorOf(topic.Append(ended, good)), context.Canceled)
		Equal(w, "first offset", Must(topic.Append(w.ctx, good))(w), 1)
	})
}

func TestNumberedAppendIsStoredOnceAcrossACrash(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, _ := w.setup(2, wire.SubscriptionOptions{})
		_, known := topic.lastSequence("p")
		Equal(w, "known before its first append", known, false)
		o := wire.AppendOptions{Producer: "p", Sequence: 7}
		Equal(w, "first try", Must(topic.AppendWith(w.ctx, o, Numbered(2, 5)...))(w), wire.Appended{First: 2})
		w.crash()
		topic = Must(w.lookup("t"))(w)
		Equal(w, "second try", Must(topic.AppendWith(w.ctx, o, Numbered(2, 5)...))(w), wire.Appended{First: 2, Duplicate: true})
		last, _ := topic.lastSequence("p")
		Equal(w, "last sequence", last, 7)
		Equal(w, "stored", Offsets(w.read(topic)), Count(0, 5))
	})
}

func TestOpeningAgainChecksOptionsAndLookupNeverCreates(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		Is(w, ErrorOf(w.lookup("t")), wire.ErrNotFound)
		topic := Must(w.topic("t", wire.TopicOptions{MaxAge: time.Hour}))(w)
		Must(w.topic("t", wire.TopicOptions{}))(w)
		Is(w, ErrorOf(w.topic("t", wire.TopicOptions{MaxAge: time.Minute})), wire.ErrConflict)
		OK(w, topic.Configure(w.ctx, wire.TopicOptions{MaxBytes: 1 << 30}))
		Equal(w, "options", topic.stats().Options, wire.TopicOptions{MaxBytes: 1 << 30})

		Is(w, ErrorOf(topic.lookup("s")), wire.ErrNotFound)
		sub := Must(topic.subscribe("s", wire.SubscriptionOptions{Mode: wire.Shared}))(w)
		Must(topic.subscribe("s", wire.SubscriptionOptions{Start: wire.Latest()}))(w)
		Is(w, ErrorOf(topic.subscribe("s", wire.SubscriptionOptions{Mode: wire.Failover})), wire.ErrConflict)
		w.attach(sub, wire.ConsumerOptions{})
		Is(w, sub.Configure(w.ctx, wire.SubscriptionOptions{Mode: wire.Failover}), wire.ErrBusy)
		Equal(w, "topics", w.topics(), []string{"t"})
	})
}

func TestBadNamesAreRefused(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, sub := w.setup(0, wire.SubscriptionOptions{})
		for name, want := range map[string]error{"a\x00": wire.ErrInvalid, "\xff": wire.ErrInvalid, strings.Repeat("x", 256): wire.ErrTooLarge} {
			Is(w, ErrorOf(w.topic(name, wire.TopicOptions{})), want)
			Is(w, ErrorOf(topic.subscribe(name, wire.SubscriptionOptions{})), want)
			Is(w, ErrorOf(sub.attach(wire.ConsumerOptions{Name: name})), want)
			Is(w, sub.SetLane(w.ctx, name, wire.LaneOptions{}), want)
		}
	})
}

func TestReadStopsBeforeItsEnd(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, _ := w.setup(100, wire.SubscriptionOptions{})
		time.Sleep(time.Minute)
		later := time.Now()
		Must(topic.Append(w.ctx, Numbered(100, 200)...))(w)
		read := func(from, to wire.Position) (ms []wire.Message, err error) {
			for m, err := range topic.Read(w.ctx, from, to) {
				if err != nil {
					return ms, err
				}
				ms = append(ms, m)
			}
			return ms, nil
		}
		Equal(w, "by offset", Offsets(Must(read(wire.AtOffset(95), wire.AtOffset(105)))(w)), Count(95, 105))
		Equal(w, "by time", Offsets(Must(read(wire.AtTime(later), wire.Latest()))(w)), Count(100, 200))
		Equal(w, "backwards", Offsets(Must(read(wire.AtOffset(9), wire.AtOffset(3)))(w)), nil)
		Is(w, ErrorOf(read(wire.AtOffset(201), wire.Latest())), wire.ErrOutOfRange)
	})
}

func TestFollowWaitsForMore(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, _ := w.setup(2, wire.SubscriptionOptions{})
		ctx, cancel := context.WithTimeout(w.ctx, time.Minute)
		defer cancel()
		time.AfterFunc(time.Second, func() {
			if _, err := topic.Append(ctx, Numbered(2, 4)...); err != nil {
				w.Error(err)
			}
		})
		var got []wire.Offset
		var last error
		for m, err := range topic.Follow(ctx, wire.AtOffset(1)) {
			last = err
			if err == nil {
				got = append(got, m.Offset)
			}
		}
		Equal(w, "followed", got, Count(1, 4))
		Is(w, last, context.DeadlineExceeded)
	})
}

func TestDeletingEndsConsumersAndFreesTheName(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, sub := w.setup(0, wire.SubscriptionOptions{})
		c := w.attach(sub, wire.ConsumerOptions{})
		OK(w, topic.DeleteSubscription(w.ctx, "s"))
		Is(w, ErrorOf(c.Receive(w.ctx)), wire.ErrNotFound)

		topic, sub = w.setup(3, wire.SubscriptionOptions{Start: wire.Latest()})
		c = w.attach(sub, wire.ConsumerOptions{})
		OK(w, w.DeleteTopic(w.ctx, "t"))
		Is(w, ErrorOf(c.Receive(w.ctx)), wire.ErrNotFound)
		Is(w, ErrorOf(topic.Append(w.ctx, wire.Record{})), wire.ErrNotFound)
		Is(w, w.DeleteTopic(w.ctx, "t"), wire.ErrNotFound)

		topic, _ = w.setup(1, wire.SubscriptionOptions{})
		Equal(w, "new topic", Offsets(w.read(topic)), Count(0, 1))
	})
}

func TestFullTopicNamesTheSubscriptionInTheWay(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic := Must(w.topic("t", wire.TopicOptions{MaxBytes: 1 << 20}))(w)
		sub := Must(topic.subscribe("slow", wire.SubscriptionOptions{}))(w)
		record := wire.Record{Value: make([]byte, 64<<10)}
		var err error
		for i := 0; i < 100 && err == nil; i++ {
			_, err = topic.Append(w.ctx, record)
		}
		Is(w, err, wire.ErrFull, `"slow"`)
		Must(sub.Seek(w.ctx, wire.Latest()))(w)
		Must(topic.Append(w.ctx, record))(w)
	})
}

func TestEvictionIsToldOnce(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic := Must(w.topic("t", wire.TopicOptions{MaxBytes: 1 << 20, Evict: true}))(w)
		sub := Must(topic.subscribe("s", wire.SubscriptionOptions{}))(w)
		for range 40 {
			Must(topic.Append(w.ctx, wire.Record{Value: make([]byte, 64<<10)}))(w)
		}
		time.Sleep(time.Minute)
		start, c := topic.stats().Offsets.First, w.attach(sub, wire.ConsumerOptions{})
		Equal(w, "notice", ErrorOf(c.Receive(w.ctx)), error(&wire.EvictionError{Lost: wire.Range{End: start}}))
		Equal(w, "the rest", Offsets(TakeAll(w, c)), Count(start, 40))
	})
}
