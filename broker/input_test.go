package broker_test

import (
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	"github.com/reel/reel/engine"
	"github.com/reel/reel/internal/env"
	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/internal/vfs/memfs"
	"github.com/reel/reel/wire"
)

func header(kind wire.FrameKind, length uint32) []byte {
	h := wire.AppendFrame(nil, kind, 1, nil)
	binary.LittleEndian.PutUint32(h, length)
	return h
}

func TestBrokenFramingEndsTheConnectionWithItsCause(t *testing.T) {
	withBroker(t, 1, broker.Options{}, func(s *fixture) {
		for _, c := range []struct {
			greeted bool
			input   []byte
			want    error
			says    string
		}{
			{false, []byte("POST /v1/topics HTTP/1.1\r\n\r\n"), wire.ErrInvalid, "protocol"},
			{false, header(wire.FramePing, 0), wire.ErrInvalid, "hello"},
			{false, wire.AppendFrame(nil, wire.FrameHello, 0, []byte(`{"protocol":"other"}`)), wire.ErrInvalid, "hello"},
			{false, header(wire.FrameHello, 1<<20), wire.ErrTooLarge, "limit of 16384"},
			{false, nil, wire.ErrUnavailable, "no hello within the limit of 30s"},
			{true, header(wire.FramePublish, wire.MaxBatchBytes+1), wire.ErrTooLarge, "limit of 33554432"},
			{true, header(wire.FrameRequest, 1<<31), wire.ErrTooLarge, "limit"},
			{true, header(200, 0), wire.ErrInvalid, "kind 200"},
			{true, header(wire.FrameDeliver, 0), wire.ErrInvalid, "out of place"},
			{true, wire.AppendFrame(nil, wire.FrameRequest, 0, []byte(`{}`)), wire.ErrInvalid, "id"},
			{true, header(wire.FramePing, 0)[:3], wire.ErrUnavailable, "longer than the limit of 30s"},
		} {
			r := s.connect("a")
			if c.greeted {
				r.hello()
				r.expect(wire.FrameHello)
			}
			if c.input != nil {
				r.write(c.input)
			}
			s.checkServesOthers()
			Is(s, r.connectionFault(), c.want, c.says)
		}
	})
}

func TestStalledTLSHandshakeIsCut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &fixture{T: t, Server: Start(t, broker.Options{TLS: new(tls.Config)})}
		began := time.Now()
		Is(t, ErrorOf(ReadFrame(s.connect("a"))), io.EOF)
		Equal(t, "cut in time", time.Since(began) <= 31*time.Second, true)
	})
}

func TestBadRequestIsRefusedAndTheConnectionStays(t *testing.T) {
	withBroker(t, 1, broker.Options{}, func(s *fixture) {
		r := s.handshake("a", "from-the-future")
		for json, want := range map[string]error{
			`{"op":`:                      wire.ErrInvalid,
			`{"op":"teleport"}`:           wire.ErrUnsupported,
			`{"op":"topic.open"}`:         wire.ErrInvalid,
			`{"op":"backup","path":"up"}`: wire.ErrInvalid,
			`{"op":"topic.open","topic":"new","requires":["from-the-future"]}`: wire.ErrUnsupported,
			`{"op":"topic.open","topic":"new","layout":{"partitions":-1}}`:     wire.ErrInvalid,
			`{"op":"publish","topic":"t","partition":-1}`:                      wire.ErrNotFound,
			`{"op":"attach","topic":"t","subscription":"s"}`:                   wire.ErrInvalid,
			`{"op":"subscription.seek","topic":"t","seek":{"to":"never"}}`:     wire.ErrInvalid,
		} {
			r.request(1, json)
			Is(s, r.fault(1), want)
		}
		r.checkAlive()
		Equal(s, "topics", s.Engine.Topics(), []string{"t"})
	})
}

func TestEndlesslySlowFramesCostOnlyTheirHost(t *testing.T) {
	withBroker(t, 1, broker.Options{MaxBufferedBytes: 64 << 20}, func(s *fixture) {
		var slow []rawClient
		for range 8 {
			r := s.handshake("slow")
			r.write(header(wire.FramePublish, wire.MaxBatchBytes))
			synctest.Wait()
			slow = append(slow, r)
		}
		for range 5 { // a trickle buys no time
			slow[0].write([]byte{0})
			time.Sleep(5 * time.Second)
			s.checkServesOthers()
		}
		began := time.Now()
		Is(s, slow[0].connectionFault(), wire.ErrUnavailable, "limit of 30s")
		Equal(s, "cut within", time.Since(began) <= 6*time.Second, true)
	})
}

// forge returns a batch with the header of another, and a new body that passes its checksums.
func forge(batch, body []byte) []byte {
	p := append(batch[:wire.HeaderBytes:wire.HeaderBytes], body...)
	binary.LittleEndian.PutUint32(p[4:], uint32(len(p)))
	binary.LittleEndian.PutUint64(p[48:], xxhash.Sum64(body))
	wire.Stamp{}.Put(p, 0)
	return p
}

func allocatedBy(f func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

func TestBadBatchEndsItsStreamAndNothingOvertakesIt(t *testing.T) {
	good := encode(wire.BatchOptions{}, Numbered(0, 1)...)
	packed := encode(wire.BatchOptions{Compression: wire.Zstd}, wire.Record{Value: make([]byte, wire.MaxRecordBytes)})
	_, n := binary.Uvarint(packed[wire.HeaderBytes:])
	claiming := func(size uint64) []byte {
		return forge(packed, append(binary.AppendUvarint(nil, size), packed[wire.HeaderBytes+n:]...))
	}
	for name, c := range map[string]struct {
		batch []byte
		want  error
	}{
		"flipped bit":          {append(good[:len(good)-1:len(good)-1], 'x'), wire.ErrCorrupt},
		"trailing bytes":       {append(good[:len(good):len(good)], 0), wire.ErrInvalid},
		"malformed record":     {forge(good, []byte{0xfe}), wire.ErrCorrupt},
		"bomb":                 {claiming(1 << 40), wire.ErrTooLarge},
		"bomb that denies it":  {claiming(100), wire.ErrCorrupt},
		"not made for clients": {wire.NewBatch(wire.KindGap, 1<<20, nil).Bytes(), wire.ErrInvalid},
	} {
		t.Run(name, func(t *testing.T) {
			withBroker(t, 1, broker.Options{}, func(s *fixture) {
				r := s.handshake("a", wire.FeatureZstd)
				r.open(1, publishRequest)
				r.send(wire.FramePublish, 1, good)
				r.expect(wire.FrameStored)
				spent := allocatedBy(func() {
					r.send(wire.FramePublish, 1, c.batch)
					r.send(wire.FramePublish, 1, good)
					Is(s, r.fault(1), c.want)
				})
				Equal(s, fmt.Sprint(spent, " bytes allocated is little"), spent < 2<<20, true)
				r.checkAlive()
				Equal(s, "stored", Must(s.topic.Resolve(s.ctx, client.Latest()))(s), 2)
			})
		})
	}
}

func TestLateBatchOfAnEarlierTurnIsNotStored(t *testing.T) {
	withBroker(t, 0, broker.Options{}, func(s *fixture) {
		turn := func(n int) string {
			return fmt.Sprintf(`{"op":"publish","topic":"t","session":{"id":"7","turn":%d}}`, n)
		}
		old, fresh := s.handshake("a"), s.handshake("a")
		old.open(1, turn(1))
		fresh.open(1, turn(2))
		old.send(wire.FramePublish, 1, encode(wire.BatchOptions{}, wire.Record{}))
		Is(s, old.fault(1), wire.ErrConflict)
		old.request(2, turn(1))
		Is(s, old.fault(2), wire.ErrConflict)
		Equal(s, "stored", Must(s.topic.Resolve(s.ctx, client.Latest()))(s), 0)

		sessions := s.Broker.Sessions()
		OK(s, fresh.Close())
		synctest.Wait()
		Equal(s, "sessions", s.Broker.Sessions(), sessions-1)
	})
}

func TestBadSettlementEndsOnlyThatConsumer(t *testing.T) {
	for name, c := range map[string]struct {
		frame []byte
		want  error
		says  string
	}{
		"never delivered": {wire.AppendSettle(nil, 1, &wire.Settle{Verb: wire.VerbAck, Epoch: 1, Ranges: []wire.Range{{First: 50, End: 51}}}), wire.ErrInvalid, "offset 50"},
		"past the end":    {wire.AppendSettle(nil, 1, &wire.Settle{Verb: wire.VerbAck, Epoch: 1, Ranges: []wire.Range{{First: 1 << 60, End: 1<<60 + 1}}}), wire.ErrInvalid, "not delivered"},
		"not negotiated":  {wire.AppendSettle(nil, 1, &wire.Settle{Verb: wire.VerbAck, Epoch: 1, Ranges: []wire.Range{{End: 2}}}), wire.ErrUnsupported, "range-acks"},
		"malformed":       {wire.AppendFrame(nil, wire.FrameSettle, 1, []byte{99}), wire.ErrInvalid, "settle"},
	} {
		t.Run(name, func(t *testing.T) {
			withBroker(t, 100, broker.Options{}, func(s *fixture) {
				r := s.handshake("a")
				r.open(1, attachRequest)
				r.expect(wire.FrameDeliver)
				r.write(c.frame)
				Is(s, r.fault(1), c.want, c.says)
				r.checkAlive()
				Equal(s, "left for the next consumer", Offsets(TakeAll(s, s.attach(client.Options{}, 0))), Count(0, 100))
			})
		})
	}
}

func TestFloodOfConnectionsCostsOnlyItsHost(t *testing.T) {
	withBroker(t, 1, broker.Options{MaxConnections: 8}, func(s *fixture) {
		patient, first := s.connect("patient"), s.connect("flood")
		for range 500 {
			s.connect("flood")
		}
		Is(s, ErrorOf(ReadFrame(first)), io.EOF)
		patient.hello()
		patient.expect(wire.FrameHello)

		refusal := func(host string) error {
			r := s.connect(host)
			r.hello()
			return r.fault(0)
		}
		for range 4 {
			s.handshake("flood")
		}
		Is(s, refusal("flood"), wire.ErrUnavailable, "limit of 4 connections from one host")
		s.handshake("b")
		last := s.handshake("c")
		Is(s, refusal("d"), wire.ErrUnavailable, "limit of 8 connections")
		OK(s, last.Close())
		synctest.Wait()
		s.handshake("d")
		s.checkServesOthers()
	})
}

func TestRequestsInProgressAreLimited(t *testing.T) {
	withBroker(t, 0, broker.Options{}, func(s *fixture) {
		r := s.handshake("a")
		waits := fmt.Sprintf(`{"op":"read","topic":"t","padding":%q}`, strings.Repeat("x", 500<<10))
		for id := range uint32(9) {
			r.request(id+1, waits)
		}
		Is(s, r.fault(9), wire.ErrUnavailable, "limit")
		r.send(wire.FrameCancel, 3, nil)
		r.expect(wire.FrameEnd)
	})
}

func TestClientThatNeverReadsIsBufferedLittleAndCut(t *testing.T) {
	withBroker(t, 0, broker.Options{}, func(s *fixture) {
		r := s.handshake("deaf")
		r.open(1, `{"op":"attach","topic":"t","subscription":"s","attach":{"window":1000}}`)
		for range 200 {
			Must(s.topic.Append(s.ctx, wire.Record{Value: make([]byte, 100<<10)}))(s)
		}
		Equal(s, "at most 2 MiB is queued", s.stats().InFlight <= 20, true)
		for began := time.Now(); s.stats().InFlight > 0; time.Sleep(time.Second) {
			_, _ = r.Write(wire.AppendFrame(nil, wire.FramePing, 0, nil)) // until it is cut
			Equal(s, "cut in time", time.Since(began) <= 31*time.Second, true)
		}
		ms := TakeAll(s, s.attach(client.Options{}, 0))
		Equal(s, "left for the next consumer", Offsets(ms), Count(0, 200))
		Equal(s, "attempt", ms[0].Attempt, 1)
	})
}

func TestManyConsumersThatWakeAtOnceDoNotOverfillTheirConnection(t *testing.T) {
	withBroker(t, 0, broker.Options{MaxBufferedBytes: 64 << 20}, func(s *fixture) {
		peer := s.Dial(client.Options{})
		topic := Must(peer.LookupTopic(s.ctx, "t"))(s)
		consumers := make([]*client.Consumer, 20)
		for i := range consumers {
			sub := Must(topic.Subscribe(s.ctx, fmt.Sprint(i), client.SubscriptionOptions{}))(s)
			consumers[i] = Must(sub.AttachWith(s.ctx, client.ConsumerOptions{}, 1))(s)
		}
		peer.Link().Down.Block()
		Must(s.topic.Append(s.ctx, wire.Record{Value: make([]byte, 4<<20)}))(s)
		Must(s.topic.Append(s.ctx, wire.Record{}))(s)
		synctest.Wait()
		peer.Link().Down.Release()
		for _, c := range consumers {
			ms := Take(s, c, 2)
			Equal(s, "offsets", Offsets(ms), Count(0, 2))
			Equal(s, "attempt", ms[0].Attempt, 1)
		}
		Equal(s, "dials", peer.Dials(), 1)
	})
}

func TestSilentConsumerIsLostAndAnIdleClientIsNot(t *testing.T) {
	withBroker(t, 10, broker.Options{}, func(s *fixture) {
		idle, silent := s.handshake("a"), s.handshake("a")
		silent.open(1, attachRequest)
		silent.expect(wire.FrameDeliver)
		c, began := s.attach(client.Options{}, 0), time.Now()
		Take(s, c, 10)
		Equal(s, "taken over within four leases", time.Since(began) <= 4*lease, true)
		time.Sleep(time.Hour)
		idle.checkAlive()
		Equal(s, "dials", c.peer.Dials(), 1)
	})
}

func TestRightsAreCheckedForEachRequest(t *testing.T) {
	tokens := filepath.Join(t.TempDir(), "tokens")
	OK(t, os.WriteFile(tokens, []byte("a admin-0123456789abcdef admin:*\np produce-0123456789abcdef produce:t*\nc consume-0123456789abcdef consume:t*\n"), 0o600))
	synctest.Test(t, func(t *testing.T) {
		ctx, server := t.Context(), Start(t, broker.Options{TokenFile: tokens})
		as := func(role string) *Peer { return server.Dial(client.Options{Token: role + "-0123456789abcdef"}) }
		Must(Must(as("admin").Topic(ctx, "t", client.TopicOptions{}))(t).Subscribe(ctx, "s", client.SubscriptionOptions{}))(t)
		Must(as("admin").Topic(ctx, "secret", client.TopicOptions{}))(t)

		producer, consumer := as("produce"), as("consume")
		Equal(t, "listed", Must(producer.Topics(ctx))(t), []string{"t"})
		in, out := Must(producer.LookupTopic(ctx, "t"))(t), Must(consumer.LookupTopic(ctx, "t"))(t)
		Must(in.Append(ctx, client.Record{}))(t)
		Must(producer.Topic(ctx, "t2", client.TopicOptions{}))(t)
		sub := Must(out.LookupSubscription(ctx, "s"))(t)
		Take(t, Must(sub.Attach(ctx, client.ConsumerOptions{}))(t), 1)
		Must(sub.Seek(ctx, client.Earliest()))(t)
		for _, err := range []error{
			ErrorOf(producer.LookupTopic(ctx, "secret")),
			ErrorOf(producer.TopicWith(ctx, "t3", client.TopicOptions{}, client.Layout{Partitions: 2})),
			ErrorOf(in.Subscribe(ctx, "s", client.SubscriptionOptions{})),
			ErrorOf(in.Resolve(ctx, client.Latest())),
			ErrorOf(in.Grow(ctx, 1)),
			in.Configure(ctx, client.TopicOptions{}),
			ErrorOf(out.Append(ctx, client.Record{})),
			ErrorOf(out.Subscribe(ctx, "s2", client.SubscriptionOptions{DeadLetter: "secret"})),
			out.DeleteSubscription(ctx, "s"),
			sub.Configure(ctx, client.SubscriptionOptions{}),
			sub.Pause(ctx),
			sub.Skip(ctx, client.Range{End: 1}),
			sub.SetLane(ctx, "l", client.LaneOptions{}),
			consumer.DeleteTopic(ctx, "t"),
			consumer.Backup(ctx, "/backup"),
		} {
			Is(t, err, client.ErrDenied)
		}
	})
}

// FuzzConnection says anything at all to a broker whose disk is in memory, after
// a proper hello. The broker must go on serving, and shut down cleanly.
func FuzzConnection(f *testing.F) {
	frames := func(json string, rest ...byte) []byte {
		return append(wire.AppendFrame(nil, wire.FrameRequest, 3, []byte(json)), rest...)
	}
	f.Add(wire.AppendFrame(nil, wire.FramePublish, 1, encode(wire.BatchOptions{Producer: "p", Compression: wire.S2}, Numbered(0, 50)...)))
	for verb := wire.VerbAck; verb <= wire.VerbConfirm; verb++ {
		f.Add(wire.AppendSettle(nil, 2, &wire.Settle{Verb: verb, Epoch: 1, Pass: 1, Permits: 2, Ranges: []wire.Range{{First: 1, End: 1 << 62}}}))
	}
	f.Add(frames(`{"op":"subscription.seek","topic":"t","subscription":"s","seek":{"to":"3","wait_ns":1}}`, header(wire.FrameCancel, 0)...))
	f.Add(frames(`{"op":"read","topic":"t","partition":0,"range":{"first":2,"end":99}}`, header(wire.FramePing, 0)...))
	f.Add(frames(`{"op":"subscription.skip","topic":"t","subscription":"s","range":{"first":2,"end":18446744073709551615}}`))
	f.Add(frames(`{"op":"lane.set","topic":"t","subscription":"s","lane":"l","lane_options":{"policy":"hold","filter":"a = 1"}}`))
	f.Add(frames(`{"op":"attach","topic":"t","subscription":"s","session":{"id":"1"},"attach":{"window":1,"last":{"epoch":9,"standing":"4"}}}`))
	f.Add(frames(`{"op":"topic.delete","topic":"t"}`))
	f.Fuzz(func(t *testing.T, input []byte) {
		synctest.Test(t, func(t *testing.T) {
			var o engine.Options
			env.Set(&o, env.Env{FS: memfs.New()})
			ctx, e := t.Context(), Must(engine.Open("/data", o))(t)
			b := Must(broker.New(e, broker.Options{}))(t)
			topic := Must(e.Topic(ctx, "t", engine.TopicOptions{}))(t)
			Must(topic.Append(ctx, Numbered(0, 20)...))(t)
			Must(topic.Subscribe(ctx, "s", engine.SubscriptionOptions{Mode: engine.Shared}))(t)

			conn := Must(b.Dial(ctx, ""))(t)
			go io.Copy(io.Discard, conn) //nolint:errcheck // it ends with the connection
			r := rawClient{&fixture{T: t}, conn}
			r.hello(wire.Features()...)
			r.request(1, publishRequest)
			r.request(2, attachRequest)
			synctest.Wait()
			_, _ = conn.Write(input) // the broker may hang up
			synctest.Wait()

			c := Must(client.Dial(ctx, "in-process", client.Options{Dial: b.Dial}))(t)
			Must(Must(c.Topic(ctx, "after", client.TopicOptions{}))(t).Append(ctx, client.Record{}))(t)
			for _, closer := range []io.Closer{c, conn, b, e} {
				OK(t, closer.Close())
			}
		})
	})
}
