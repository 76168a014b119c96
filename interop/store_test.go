package interop

import (
	"crypto/rand"
	"strconv"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/stretchr/testify/require"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
)

func TestAPulsarMessageIsANativeRecord(t *testing.T) {
	s := start(t, broker.Options{})
	event, due := time.UnixMilli(1_700_000_000_000), time.Now().Add(time.Hour).Truncate(time.Millisecond)
	must(s.producer(s.stock(), pulsar.ProducerOptions{CompressionType: pulsar.LZ4}).Send(s.ctx, &pulsar.ProducerMessage{
		Key: "k", Payload: []byte("v"), Properties: map[string]string{"colour": "red", "reel-lane": "canary"}, EventTime: event, DeliverAt: due,
	}))(t)
	var all []client.Message
	for m, err := range s.native().Read(s.ctx, client.Earliest(), client.Latest()) {
		all = append(all, must(m, err)(t))
	}
	require.Len(t, all, 1)
	require.Equal(t, []string{"k", "v"}, []string{string(all[0].Key), string(all[0].Value)})
	require.Contains(t, all[0].Headers, client.Header{Key: "colour", Value: []byte("red")})
	require.Equal(t, client.Metadata{EventTime: event, NotBefore: due, Lane: "canary"}, all[0].Meta)
}

func TestANativeRecordIsAPulsarMessage(t *testing.T) {
	s := start(t, broker.Options{})
	c := s.consumer(s.stock(), pulsar.ConsumerOptions{Type: pulsar.Shared})
	event, due := time.UnixMilli(1_700_000_000_000), time.Now().Add(300*time.Millisecond)
	must(s.native().Append(s.ctx, client.Record{}, client.Record{
		Key: []byte("k"), Value: []byte("v"), Headers: []client.Header{{Key: "colour", Value: []byte("red")}},
		Meta: client.Metadata{EventTime: event, NotBefore: due},
	}))(t)
	require.Empty(t, s.receive(c).Payload())
	m := s.receive(c)
	require.False(t, time.Now().Before(due))
	require.Equal(t, []string{"k", "v"}, []string{m.Key(), string(m.Payload())})
	require.Equal(t, map[string]string{"colour": "red"}, m.Properties())
	require.True(t, m.EventTime().Equal(event))
	require.EqualValues(t, 1, *m.Index())
}

func TestANativeBatchLargerThanTheQueueDoesNotBlockTheConnection(t *testing.T) {
	s := start(t, broker.Options{})
	records := make([]client.Record, 3000)
	for i := range records {
		records[i].Value = []byte(strconv.Itoa(i))
	}
	must(s.native().Append(s.ctx, records...))(t)
	stock := s.stock()
	c := s.consumer(stock, pulsar.ConsumerOptions{ReceiverQueueSize: 50})
	s.expect(c, 0, 1)
	s.publish(s.producer(stock, inBatches(10)), 3000, 3010)
	s.expect(c, 1, 3010)
}

func TestANativeRecordOverPulsarsLimitStillArrives(t *testing.T) {
	s := start(t, broker.Options{PulsarMaxMessageBytes: 256 << 10})
	noise, zeros := make([]byte, 1<<20), make([]byte, 1<<20)
	must(rand.Read(noise))(t)
	native := s.native()
	must(native.Append(s.ctx, client.Record{Value: noise}, client.Record{Value: zeros}))(t)
	c := s.consumer(s.stock(), pulsar.ConsumerOptions{})
	for _, want := range [][]byte{noise, zeros} {
		m := s.receive(c)
		require.True(t, string(m.Payload()) == string(want))
		require.NoError(t, c.Ack(m))
	}
	s.awaitBacklog(must(native.LookupSubscription(s.ctx, subscription))(t), 0)
}

func TestAStockClientJoinsALane(t *testing.T) {
	s := start(t, broker.Options{})
	stock, canary := s.stock(), map[string]string{"reel-lane": "canary"}
	base := s.consumer(stock, pulsar.ConsumerOptions{})
	inLane := s.consumer(stock, pulsar.ConsumerOptions{Properties: canary})

	// One batch for both lanes, and then a producer that is all canary.
	p := s.producer(stock, inBatches(10))
	for _, m := range []pulsar.ProducerMessage{{Payload: []byte("0")}, {Payload: []byte("10"), Properties: canary}, {Payload: []byte("1")}} {
		p.SendAsync(s.ctx, &m, nil)
	}
	require.NoError(t, p.FlushWithCtx(s.ctx))
	s.publish(s.producer(stock, pulsar.ProducerOptions{Properties: canary}), 11, 13)
	s.publish(p, 2, 4)

	for _, m := range s.expect(base, 0, 4) {
		require.NoError(t, base.Ack(m))
	}
	sub := must(s.native().LookupSubscription(s.ctx, subscription))(t)
	s.awaitBacklog(sub, 3)
	for _, m := range s.expect(inLane, 10, 13) {
		require.Equal(t, canary, m.Properties())
		require.NoError(t, inLane.Ack(m))
	}
	s.awaitBacklog(sub, 0)
}

func TestPartitionsAndPatternsAreTheNativeOnes(t *testing.T) {
	s := start(t, broker.Options{})
	admin, name := s.admin()
	require.NoError(t, admin.Topics().Create(name, 3))
	native := s.native()
	for i := range 3 {
		must(native.Partition(i).Append(s.ctx, client.Record{Value: []byte(strconv.Itoa(i))}))(t)
	}
	// By way of HTTP, which has lookups of its own.
	c := s.consumer(s.connect(pulsar.ClientOptions{URL: "http://" + s.http}), pulsar.ConsumerOptions{TopicsPattern: "persistent://public/default/ord.*"})
	for range 3 {
		m := s.receive(c)
		require.Equal(t, "persistent://public/default/orders-partition-"+string(m.Payload()), m.Topic())
	}
}

func TestCursorsSchemasAndSequencesOutlastARestart(t *testing.T) {
	s := start(t, broker.Options{})
	admin, _ := s.admin()
	require.NoError(t, admin.Namespaces().SetDeduplicationStatus("public/default", true))
	named := inBatches(5)
	named.Name, named.Schema = "till", pulsar.NewStringSchema(nil)
	before := s.stock()
	s.publish(s.producer(before, named), 0, 10)
	c := s.consumer(before, pulsar.ConsumerOptions{AckWithResponse: true, EnableBatchIndexAcknowledgment: true})
	require.NoError(t, c.AckCumulative(s.expect(c, 0, 7)[6]))
	before.Close()
	s.stop()
	s.run(nil)

	after := s.stock()
	p := s.producer(after, named)
	p.SendAsync(s.ctx, &pulsar.ProducerMessage{Payload: []byte("repeat"), SequenceID: new(int64(9))}, nil)
	require.NoError(t, p.FlushWithCtx(s.ctx))
	s.publish(p, 10, 12)
	var text *string
	require.NoError(t, s.expect(s.consumer(after, pulsar.ConsumerOptions{}), 7, 12)[0].GetSchemaValue(&text))
	require.Equal(t, "7", *text)
}

func TestDeduplicationKeepsABatchThatADelayedMessagePasses(t *testing.T) {
	s := start(t, broker.Options{})
	admin, _ := s.admin()
	require.NoError(t, admin.Namespaces().SetDeduplicationStatus("public/default", true))
	p := s.producer(s.stock(), inBatches(10))
	ids := make(chan pulsar.MessageID, 1)
	s.publish(p, 0, 1)
	p.SendAsync(s.ctx, &pulsar.ProducerMessage{Payload: []byte("batched")}, func(id pulsar.MessageID, _ *pulsar.ProducerMessage, _ error) { ids <- id })
	for range 2 { // the batched message has its sequence id once the first of these is stored
		must(p.Send(s.ctx, &pulsar.ProducerMessage{Payload: []byte("delayed"), DeliverAfter: time.Hour}))(t)
	}
	require.NoError(t, p.FlushWithCtx(s.ctx))
	require.EqualValues(t, 3, (<-ids).EntryID())
}
