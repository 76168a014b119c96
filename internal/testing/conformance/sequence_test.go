package conformance

import (
	"testing"

	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/wire"
)

func (w *fixture) appendAs(t topic, sequence uint64, records int) (wire.Appended, error) {
	return t.AppendWith(w.ctx, wire.AppendOptions{Producer: "p", Sequence: sequence}, Numbered(0, records)...)
}

func TestAnOldSequenceIsADuplicateOnlyIfItIsKnownToBeStored(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, _ := w.setup(0, wire.SubscriptionOptions{})
		Must(w.appendAs(topic, 1, 1))(w)
		for sequence := uint64(3); sequence <= 66; sequence++ {
			Must(w.appendAs(topic, sequence, 1))(w)
		}
		Is(w, ErrorOf(w.appendAs(topic, 2, 1)), wire.ErrConflict, "no record")
		for sequence := uint64(67); sequence <= 80; sequence++ {
			Must(w.appendAs(topic, sequence, 1))(w)
		}
		OK(w, w.Sync(w.ctx))
		w.crash()
		topic = Must(w.lookup("t"))(w)
		Is(w, ErrorOf(w.appendAs(topic, 2, 1)), wire.ErrConflict, "no record")
		Equal(w, "sequence 3", Must(w.appendAs(topic, 3, 1))(w), wire.Appended{First: wire.UnknownOffset, Duplicate: true})
	})
}

func TestAProducerOrASequenceAloneIsRefused(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, _ := w.setup(0, wire.SubscriptionOptions{})
		Is(w, ErrorOf(topic.AppendWith(w.ctx, wire.AppendOptions{Sequence: 1}, wire.Record{})), wire.ErrInvalid, "needs a Producer")
		Must(w.appendAs(topic, 0, 1))(w)
		Is(w, ErrorOf(w.appendAs(topic, 0, 1)), wire.ErrConflict, "no Sequence")
		Must(w.appendAs(topic, 1, 1))(w)
		Equal(w, "0, from a producer that counts", Must(w.appendAs(topic, 0, 1))(w), wire.Appended{Duplicate: true})
	})
}

func TestAnAppendOfNoRecordsStoresItsSequence(t *testing.T) {
	onBothAPIs(t, func(w *fixture) {
		topic, _ := w.setup(0, wire.SubscriptionOptions{})
		Must(w.appendAs(topic, 5, 0))(w)
		w.crash()
		topic = Must(w.lookup("t"))(w)
		last, _ := topic.lastSequence("p")
		Equal(w, "after the empty append", last, 5)
		Must(w.appendAs(topic, 6, 1))(w)
		w.crash()
		last, _ = Must(w.lookup("t"))(w).lastSequence("p")
		Equal(w, "after the next, at the same offset", last, 6)
	})
}
