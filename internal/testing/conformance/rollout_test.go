package conformance

import (
	"encoding/hex"
	"errors"
	"testing"
	"time"

	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

// appendLanes appends one record for each of the lanes named.
func (w *fixture) appendLanes(t topic, lanes ...string) {
	w.Helper()
	var rs []wire.Record
	for _, lane := range lanes {
		rs = append(rs, wire.Record{Meta: wire.Metadata{Lane: lane}})
	}
	Must(t.Append(w.ctx, rs...))(w)
}

func TestLanesFallBackOrHold(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, sub := w.setup(0, wire.SubscriptionOptions{})
		OK(w, sub.SetLane(w.ctx, "held", wire.LaneOptions{Policy: wire.Hold}))
		base, canary := w.attach(sub, wire.ConsumerOptions{}), w.attach(sub, wire.ConsumerOptions{Lane: "canary"})
		w.appendLanes(topic, "", "canary", "held", "unserved")
		Equal(w, "base", Offsets(TakeAll(w, base)), []wire.Offset{0, 3})
		Equal(w, "canary", Offsets(TakeAll(w, canary)), []wire.Offset{1})

		OK(w, canary.Close())
		Equal(w, "within the grace period", TakeAll(w, base), nil)
		time.Sleep(30 * time.Second)
		Equal(w, "after it", Offsets(TakeAll(w, base)), []wire.Offset{1})
		OK(w, sub.RetireLane(w.ctx, "held", wire.ToBase))
		Equal(w, "retired", Offsets(TakeAll(w, base)), []wire.Offset{2})
	})
}

func TestPromotedLaneTakesOverTheBase(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, sub := w.setup(0, wire.SubscriptionOptions{})
		old, canary := w.attach(sub, wire.ConsumerOptions{}), w.attach(sub, wire.ConsumerOptions{Lane: "canary"})
		w.appendLanes(topic, "")
		held := Take(w, old, 1)
		OK(w, errors.Join(sub.PromoteLane(w.ctx, "canary"), old.Ack(held[0].Receipt)))
		w.appendLanes(topic, "", "canary")
		Equal(w, "old", TakeAll(w, old), nil)
		Equal(w, "promoted", Offsets(TakeAll(w, canary)), Count(1, 3))
	})
}

func TestFilterRunsInTheBroker(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, sub := w.setup(0, wire.SubscriptionOptions{})
		Is(w, sub.SetLane(w.ctx, "", wire.LaneOptions{Filter: "region ="}), wire.ErrInvalid, "filter")
		OK(w, sub.SetLane(w.ctx, "", wire.LaneOptions{Filter: `region = "eu"`}))
		for _, region := range []string{"us", "eu", "us"} {
			Must(topic.Append(w.ctx, wire.Record{Headers: []wire.Header{{Key: "region", Value: []byte(region)}}}))(w)
		}
		Equal(w, "selected", Offsets(TakeAll(w, w.attach(sub, wire.ConsumerOptions{}))), Count(1, 2))
	})
}

func TestDecatonFormsAreLiftedAndLowered(t *testing.T) {
	const meta = "0880d095ffbc3112036170701a03692d31"
	for name, receiver := range receivers {
		t.Run(name, func(t *testing.T) {
			onBothAPIs(t, func(w *fixture) {
				envelope := Must(hex.DecodeString("0a11" + meta + "120568656c6c6f"))(w)
				topic := Must(w.topic("t", wire.TopicOptions{Format: wire.Decaton}))(w)
				Is(w, ErrorOf(topic.Append(w.ctx, wire.Record{Value: envelope}, wire.Record{Value: []byte{0xff}})), wire.ErrInvalid, "envelope")
				Equal(w, "first offset", Must(topic.Append(w.ctx, wire.Record{Value: envelope}))(w), 0)
				in := func(form wire.Form) wire.Message {
					sub := Must(topic.subscribe(form.String(), wire.SubscriptionOptions{}))(w)
					return Take(w, receiver(w.attach(sub, wire.ConsumerOptions{Form: form})), 1)[0]
				}
				native := in(wire.FormNative)
				Equal(w, "native", []string{string(native.Value), native.Meta.App}, []string{"hello", "app"})
				Equal(w, "envelope", in(wire.FormEnvelope).Value, envelope)
				Equal(w, "header", string(in(wire.FormHeader).Value), "hello")
				Equal(w, "forms", topic.stats().Forms, wire.FormCounts{Envelope: 1})
			})
		})
	}
}
