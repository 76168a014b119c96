package pulsar

import (
	"net/http"
	"testing"
	"time"

	"github.com/reel/reel/broker/internal/auth"
	"github.com/reel/reel/broker/internal/pulsar/protocol"
	"github.com/reel/reel/wire"
)

const (
	namespacePath = "/admin/v2/namespaces/public/default"
	topicPath     = "/admin/v2/persistent/public/default/" + topic
)

func producing(name string, access protocol.Access) *protocol.Producer {
	return &protocol.Producer{Topic: topic, Name: name, Access: access}
}

func (p *peer) sendNumbered(sequences ...uint64) *peer {
	return p.sendEntry(batch(sequences, make([]string, len(sequences))))
}

func (w *harness) deduplicate() {
	w.http(auth.Anyone(), "POST "+namespacePath+"/deduplication", "true", http.StatusNoContent)
}

func TestRepeatsAreDroppedOnlyWhenAskedFor(t *testing.T) {
	withHarness(t, func(w *harness) {
		p := w.connect().send(producing("p", 0)).sendNumbered(0).sendNumbered(0).want("after -1", "stored 0", "stored 1")
		w.deduplicate()
		p.sendNumbered(1, 2).sendNumbered(1, 2).sendNumbered(5).want("stored 2", "stored 2", "stored 4")
		p.send(&protocol.CloseProducer{}, producing("p", 0)).want("Success", "after 5")
		p.sendNumbered(4).sendNumbered(6).want("stored -1", "stored 5")
	})
}

func TestDeduplicationSparesWhatWasOvertaken(t *testing.T) {
	withHarness(t, func(w *harness) {
		w.deduplicate()
		p := w.connect().send(producing("p", 0)).sendNumbered(0, 3).sendNumbered(1, 2).want("after -1", "stored 0", "stored 2")
		p.sendNumbered(7, 8).sendNumbered(4, 6).sendNumbered(6).want("stored 4", "stored 6", "stored -1")
		for i, want := range []string{"stored 8", "stored 9", "stored -1", "stored -1"} {
			p.sendEntry(protocol.Metadata{Sequence: 5, Chunks: 2, Chunk: protocol.Some(int32(i % 2))}, []byte("x")).want(want)
		}
	})
}

func TestDeduplicationSparesWhatWasOvertakenAcrossAReconnect(t *testing.T) {
	withHarness(t, func(w *harness) {
		w.deduplicate()
		w.connect().send(producing("p", 0)).sendNumbered(0).sendNumbered(1, 4).want("after -1", "stored 0", "stored 1")
		back := producing("p", 0)
		back.Epoch = 1
		p := w.connect().send(back).sendNumbered(0).sendNumbered(5).sendNumbered(2, 3).want("after 4", "stored 0", "stored 3", "stored 4")
		p.sendNumbered(6, 7).sendNumbered(6).want("stored 6", "stored -1")
	})
}

func TestAProducerThatWaitedOutAFullTopicIsToldItsLastSequence(t *testing.T) {
	withHarness(t, func(w *harness) {
		w.deduplicate()
		w.connect().send(subscribe(protocol.Exclusive, "slow"))
		noError(w.catalog.ConfigureTopic(w.ctx, topic, wire.TopicOptions{MaxBytes: 1 << 20}))
		active := w.connect().send(producing("p", protocol.WaitForExclusive))
		standby := w.connect().send(producing("p", protocol.WaitForExclusive)).want("waiting")
		active.sendEntry(protocol.Metadata{Sequence: 7}, make([]byte, 600<<10))
		active.sendEntry(protocol.Metadata{Sequence: 8}, make([]byte, 600<<10)).want("after -1", "stored 0", "CloseProducer")
		standby.want("after 7")
	})
}

func TestDeduplicationWaitsForTheLastChunk(t *testing.T) {
	withHarness(t, func(w *harness) {
		w.deduplicate()
		p := w.connect().send(producing("p", 0)).want("after -1")
		for i, want := range []string{"stored 0", "stored 1", "stored -1", "stored 1"} {
			p.sendEntry(protocol.Metadata{Chunks: 2, Chunk: protocol.Some(int32(i % 2))}, []byte("x")).want(want)
		}
	})
}

func TestAccessModes(t *testing.T) {
	withHarness(t, func(w *harness) {
		shared := w.connect().send(producing("shared", 0)).want("after -1")
		other := w.connect().send(producing("shared", 0), producing("only", protocol.ExclusiveAccess))
		other.want(failed(protocol.ProducerBusy), failed(protocol.ProducerFenced))

		patient := w.connect().send(producing("patient", protocol.WaitForExclusive)).want("waiting")
		patient.sendNumbered(0).want()
		shared.send(&protocol.CloseProducer{})
		patient.want("after -1")
		back := producing("patient", protocol.WaitForExclusive)
		back.TopicEpoch = patient.last.(*protocol.ProducerReply).TopicEpoch
		other.send(producing("late", 0)).want(failed(protocol.ProducerBusy))

		other.send(producing("rude", protocol.ExclusiveWithFencing)).want("after -1")
		patient.sendNumbered(0).want("CloseProducer")
		other.sendNumbered(0).send(&protocol.CloseProducer{}).want("stored 0", "Success")
		patient.send(back).want(failed(protocol.ProducerFenced))
	})
}

func TestAProducerTakesOverFromItsOwnDeadConnection(t *testing.T) {
	withHarness(t, func(w *harness) {
		old := w.connect().send(producing("p", 0)).want("after -1")
		again := producing("p", 0)
		again.Epoch = 1
		w.connect().send(again).sendNumbered(0).want("after -1", "stored 0")
		old.sendNumbered(1).want()
	})
}

func TestARefusedEntryKeepsItsPlaceAmongTheReceipts(t *testing.T) {
	withHarness(t, func(w *harness) {
		p := w.connect().send(producing("p", 0)).sendNumbered(0)
		p.sendEntry(protocol.Metadata{Messages: protocol.Some[int32](2)}, []byte("junk")).sendNumbered(2)
		p.want("after -1", "stored 0", "send "+failed(protocol.NotAllowed), "stored 1")
	})
}

func TestADamagedEntryEndsTheConnection(t *testing.T) {
	withHarness(t, func(w *harness) {
		frame := new(protocol.Coder).AppendEntry(nil, &protocol.Send{}, nil, &protocol.Metadata{}, []byte("x"))
		frame[len(frame)-1]++
		w.connect().send(producing("p", 0)).write(frame).want("after -1", "send "+failed(protocol.ChecksumError), "hung up")
	})
}

func TestAFullTopicHoldsItsProducersAndStoresNothingOutOfOrder(t *testing.T) {
	withHarness(t, func(w *harness) {
		w.connect().send(subscribe(protocol.Exclusive, "slow"))
		noError(w.catalog.ConfigureTopic(w.ctx, topic, wire.TopicOptions{MaxBytes: 1 << 20}))
		p := w.connect().send(producing("p", 0)).sendEntry(protocol.Metadata{}, make([]byte, 600<<10))
		p.sendEntry(protocol.Metadata{}, make([]byte, 600<<10)).sendNumbered(2).want("after -1", "stored 0", "CloseProducer")
		p.send(producing("p", 0)).want(failed(protocol.ProducerHeld))
		if end := w.log().Offsets().End; end != 1 {
			t.Errorf("%d messages were stored", end)
		}
	})
}

func TestAQuotaStopsProducersUntilTheBacklogIsAcked(t *testing.T) {
	withHarness(t, func(w *harness) {
		c := w.connect().send(subscribe(protocol.Exclusive, "c"), flow(9))
		w.http(auth.Anyone(), "POST "+topicPath+"/backlogQuota", `{"limitSize":1,"policy":"producer_exception"}`, http.StatusNoContent)
		p := w.connect().send(producing("p", 0)).sendNumbered(0).want("after -1", "stored 0")
		p.after(time.Second).sendNumbered(1).want("CloseProducer")
		p.send(producing("p", 0)).want(failed(protocol.ProducerBlocked))
		c.send(ack(id(0)))
		p.after(time.Second).send(producing("p", 0)).want("after -1")
	})
}

func TestDeletingATopicClosesItsClients(t *testing.T) {
	withHarness(t, func(w *harness) {
		p := w.connect().send(producing("p", 0)).want("after -1")
		c := w.connect().send(subscribe(protocol.Exclusive, "c")).want("Success")
		noError(w.catalog.DeleteTopic(w.ctx, topic))
		p.after(time.Second).want("CloseProducer")
		c.want("CloseConsumer")
		p.send(producing("p", 0)).sendNumbered(0).want("after -1", "stored 0")
		c.send(subscribe(protocol.Exclusive, "c"), flow(1)).want("Success", "0=")
	})
}

func TestClientsOfADeletedTopicDoNotBringBackItsPartitions(t *testing.T) {
	withHarness(t, func(w *harness) {
		w.http(auth.Anyone(), "PUT "+topicPath+"/partitions", "2", http.StatusNoContent)
		producer, consumer := producing("p", 0), subscribe(protocol.Exclusive, "c")
		producer.Topic, consumer.Topic = topic+"-partition-0", topic+"-partition-1"
		p, c := w.connect().send(producer).want("after -1"), w.connect().send(consumer).want("Success")
		w.http(auth.Anyone(), "DELETE "+topicPath+"/partitions?force=true", "", http.StatusNoContent)
		p.after(time.Second).send(producer).want("CloseProducer", failed(protocol.TopicNotFound))
		c.send(consumer).want("CloseConsumer", failed(protocol.TopicNotFound))
		w.http(auth.Anyone(), "PUT "+topicPath+"/partitions", "2", http.StatusNoContent)
	})
}
