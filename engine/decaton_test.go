package engine_test

import (
	"encoding/hex"
	"fmt"
	"iter"
	"slices"
	"testing"
	"time"

	"github.com/reel/reel/engine"
	"github.com/reel/reel/wire"
)

// taskMeta is {1700000000000, "app", "i-1"}, which also parses as an envelope.
var taskMeta = must(hex.DecodeString("0880d095ffbc3112036170701a03692d31"))

func task(form engine.Form, payload []byte) engine.Record {
	if form == engine.FormHeader {
		return engine.Record{Value: payload, Headers: []engine.Header{{Key: "dt_meta", Value: taskMeta}}}
	}
	return engine.Record{Value: slices.Concat([]byte{0x0a, byte(len(taskMeta))}, taskMeta, []byte{0x12, byte(len(payload))}, payload)}
}

func permutations(items []int) iter.Seq[[]int] {
	return func(yield func([]int) bool) {
		if len(items) == 0 {
			yield(nil)
		}
		for i, first := range items {
			for rest := range permutations(slices.Delete(slices.Clone(items), i, i+1)) {
				if !yield(append(rest, first)) {
					return
				}
			}
		}
	}
}

func TestProducersAndConsumersUpgradeInAnyOrder(t *testing.T) {
	for order := range permutations([]int{0, 1, 2, 3}) {
		withHarness(t, engine.Options{}, func(r *harness) {
			r.create(engine.TopicOptions{Format: engine.Decaton}, engine.SubscriptionOptions{Mode: engine.Shared})
			upgradeInOrder(r, order)
		})
	}
}

// upgradeInOrder moves two producers (0, 1) and two consumers (2, 3) from
// envelopes to headers. Each task is retried twice: once as Decaton does it, by
// appending it again, and once by a nack.
func upgradeInOrder(r *harness, order []int) {
	forms := [4]engine.Form{engine.FormEnvelope, engine.FormEnvelope, engine.FormEnvelope, engine.FormEnvelope}
	consumers := make([]*engine.Consumer, 4)
	for i := 2; i < 4; i++ {
		consumers[i] = r.attach(engine.ConsumerOptions{Form: forms[i]})
	}
	sent, done, appendedAgain := 0, map[string]int{}, map[string]bool{}
	work := func(i int) {
		for _, m := range r.take(consumers[i], 2) {
			read := m.Record
			equal(r, must(wire.LiftDecaton(&read)), forms[i])
			equal(r, read.Meta.App+" "+read.Meta.Instance, "app i-1")
			switch id := string(read.Value); {
			case !appendedAgain[id]:
				appendedAgain[id] = true
				r.append(m.Record)
				r.ack(consumers[i], m)
			case read.Meta.Retries == 0:
				r.ok(consumers[i].Nack(time.Second, m.Receipt))
			default:
				done[id]++
				r.ack(consumers[i], m)
			}
		}
	}
	payload := func(n int) []byte { return task(engine.FormEnvelope, []byte{byte(n)}).Value } // a trap for a guesser
	for _, next := range order {
		for producer := range 2 {
			r.append(task(forms[producer], payload(sent)))
			sent++
			work(2 + producer)
		}
		forms[next] = engine.FormHeader
		if next >= 2 {
			r.ok(consumers[next].Close())
			consumers[next] = r.attach(engine.ConsumerOptions{Form: forms[next]})
		}
	}
	for r.sub.Stats().Backlog > 0 {
		r.sleep(time.Second)
		work(2)
		work(3)
	}
	equal(r, len(done), sent)
	for n := range sent {
		equal(r, done[string(payload(n))], 1)
	}
}

func TestADecatonTopicLiftsMetadataAndRefusesWhatDoesNotParse(t *testing.T) {
	withHarness(t, engine.Options{}, func(r *harness) {
		r.create(engine.TopicOptions{Format: engine.Decaton}, engine.SubscriptionOptions{})
		// {retry 2, scheduled 1700000005000} around "hello"
		scheduled := must(hex.DecodeString("0a1a0880d095ffbc3112036170701a03692d3120022888f795ffbc31120568656c6c6f"))
		due := time.UnixMilli(1700000005000)
		r.skew.Store(int64(time.Until(due) - time.Minute))

		_, err := r.topic.Append(r.ctx, task(engine.FormHeader, nil), engine.Record{Value: []byte("\x0a\xff")})
		r.fails(err, engine.ErrInvalid, "record 2 of 2")
		var builder wire.Builder
		r.ok(builder.Reset(wire.BatchOptions{Compression: wire.Zstd, Producer: "p"}))
		r.ok(builder.Add(&engine.Record{Value: scheduled}))
		r.ok(builder.Add(new(task(engine.FormHeader, []byte("now")))))
		r.ok(r.topic.AppendBatch(builder.Batch(), func(_ engine.Appended, err error) { check(err) }))
		equal(r, r.topic.Stats().Forms, wire.FormCounts{Envelope: 1, Header: 1})
		_, numberedProducer := r.topic.LastSequence("p")
		equal(r, numberedProducer, true)

		c, began := r.attachUnlimited(), time.Now()
		equal(r, string(must(c.Receive(r.ctx)).Value), "now")
		m := must(c.Receive(r.ctx))
		equal(r, fmt.Sprintf("%s %d %v", m.Value, m.Meta.Retries, time.Since(began)), "hello 2 1m0s")
	})
}
