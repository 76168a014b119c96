package engine

import (
	"encoding/binary"
	"testing"
	"testing/synctest"

	"github.com/reel/reel/internal/env"
	"github.com/reel/reel/internal/vfs/memfs"
)

func TestABacklogIsReadAheadAndASeekStillHolds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ok := func(err error) {
			t.Helper()
			if err != nil {
				t.Fatal(err)
			}
		}
		const total = 8000
		ctx, o := t.Context(), Options{}
		env.Set(&o, env.Env{FS: memfs.New()})
		e, err := Open("data", o)
		ok(err)
		defer func() { ok(e.Close()) }()
		topic, err := e.Topic(ctx, "t", TopicOptions{SegmentBytes: 1 << 20})
		ok(err)
		for first := uint64(0); first < total; first += 100 {
			rs := make([]Record, 100)
			for i := range rs {
				rs[i].Value = binary.BigEndian.AppendUint64(make([]byte, 500), first+uint64(i))
			}
			_, err := topic.Append(ctx, rs...)
			ok(err)
		}
		sub, err := topic.Subscribe(ctx, "s", SubscriptionOptions{})
		ok(err)
		c, err := sub.Attach(ctx, ConsumerOptions{})
		ok(err)

		var buf Buffer
		receive := func(want Offset) (next Offset) {
			ms, err := c.ReceiveBatch(ctx, &buf)
			ok(err)
			for _, m := range ms {
				if m.Offset != want || binary.BigEndian.Uint64(m.Value[500:]) != uint64(want) || m.Epoch != c.Epoch() {
					t.Fatalf("got offset %d of epoch %d in place of %d", m.Offset, m.Epoch, want)
				}
				want++
			}
			ok(c.AckThrough(ms[len(ms)-1].Receipt))
			return want
		}
		next := receive(0)
		synctest.Wait()
		w := sub.current().reader.cache.find(next, sub.current().dispatcher.Router())
		if w == nil {
			t.Fatalf("offset %d has not been read ahead", next)
		}
		w.release()

		for _, from := range []Offset{3001, 7, 2000} {
			_, err := sub.Seek(ctx, AtOffset(from))
			ok(err)
			for next = from; next < min(from+6000, total); {
				next = receive(next)
			}
		}
	})
}
