package conformance

import (
	"testing"

	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

func TestReceivingNeedsNoBuffer(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, sub := w.setup(2, wire.SubscriptionOptions{})
		c := w.attach(sub, wire.ConsumerOptions{})
		Is(w, c.View(w.ctx, nil, nil), wire.ErrInvalid)
		Equal(w, "batch", Offsets(Must(c.ReceiveBatch(w.ctx, nil))(w)), Count(0, 2))
		Must(topic.Append(w.ctx, wire.Record{}))(w)
		OK(w, c.View(w.ctx, nil, func(ms []wire.Message) error {
			Equal(w, "view", Offsets(ms), Count(2, 3))
			return nil
		}))
	})
}

func TestABareDecatonTaskIsIntactOrRefused(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic := Must(w.topic("t", wire.TopicOptions{Format: wire.Decaton}))(w)
		task := wire.Record{Value: []byte("\x08\x2a\x12\x05alice\x18\x07")}
		Is(w, ErrorOf(topic.Append(w.ctx, task)), wire.ErrInvalid, "bare task")
		task.Headers = []wire.Header{{Key: "reel.dt.form", Value: []byte("native")}}
		Must(topic.Append(w.ctx, task))(w)
		Equal(w, "value", w.read(topic)[0].Value, task.Value)
	})
}
