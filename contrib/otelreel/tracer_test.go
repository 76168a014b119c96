package otelreel_test

import (
	"context"
	"errors"
	"slices"
	"testing"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/baggage"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/reel/reel/client"
	"github.com/reel/reel/contrib/otelreel"
	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/reeltest"
	"github.com/reel/reel/wire"
)

// fixture has a tracer that records, and a consumer of the topic "orders".
type fixture struct {
	tracer   otelreel.Tracer
	recorder *tracetest.SpanRecorder
	topic    otelreel.Topic
	consumer Receiver
}

func newTracer() (otelreel.Tracer, *tracetest.SpanRecorder) {
	recorder := tracetest.NewSpanRecorder()
	return otelreel.Tracer{
		Provider:   sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder)),
		Propagator: propagation.NewCompositeTextMapPropagator(propagation.TraceContext{}, propagation.Baggage{}),
	}, recorder
}

func withEngineAndClient(t *testing.T, test func(*testing.T, fixture)) {
	t.Run("engine", func(t *testing.T) {
		ctx := t.Context()
		tracer, recorder := newTracer()
		topic := Must(reeltest.Start(t).Engine().Topic(ctx, "orders", wire.TopicOptions{}))(t)
		sub := Must(topic.Subscribe(ctx, "billing", wire.SubscriptionOptions{}))(t)
		test(t, fixture{tracer, recorder, topic, Must(sub.Attach(ctx, wire.ConsumerOptions{}))(t)})
	})
	t.Run("client", func(t *testing.T) {
		ctx := t.Context()
		tracer, recorder := newTracer()
		topic := Must(reeltest.Start(t).Client().Topic(ctx, "orders", wire.TopicOptions{}))(t)
		sub := Must(topic.Subscribe(ctx, "billing", wire.SubscriptionOptions{}))(t)
		test(t, fixture{tracer, recorder, topic, Must(sub.Attach(ctx, wire.ConsumerOptions{}))(t)})
	})
}

func attributes(span sdktrace.ReadOnlySpan) (pairs []string) {
	for _, a := range span.Attributes() {
		pairs = append(pairs, string(a.Key)+"="+a.Value.String())
	}
	slices.Sort(pairs)
	return pairs
}

func links(span sdktrace.ReadOnlySpan) (ids []trace.SpanID) {
	for _, l := range span.Links() {
		ids = append(ids, l.SpanContext.SpanID())
	}
	return ids
}

func traceparent(span sdktrace.ReadOnlySpan) wire.Header {
	c := span.SpanContext()
	return wire.Header{Key: "traceparent", Value: []byte("00-" + c.TraceID().String() + "-" + c.SpanID().String() + "-01")}
}

func TestATraceFollowsAMessageToItsHandler(t *testing.T) {
	withEngineAndClient(t, func(t *testing.T, f fixture) {
		ctx, request := f.tracer.Provider.Tracer("test").Start(t.Context(), "request")
		ctx = baggage.ContextWithBaggage(ctx, Must(baggage.Parse("user=ann"))(t))
		Must(f.tracer.Append(ctx, f.topic, wire.Record{}))(t)

		ctx, worker := f.tracer.Provider.Tracer("test").Start(t.Context(), "worker")
		var handled context.Context
		OK(t, f.tracer.Handler("orders", "billing", func(ctx context.Context, _ wire.Message) error {
			handled = ctx
			return nil
		})(ctx, Take(t, f.consumer, 1)[0]))

		spans := f.recorder.Ended()
		Equal(t, "the number of spans", len(spans), 2)
		send, process := spans[0], spans[1]
		Equal(t, "the names", []string{send.Name(), process.Name()}, []string{"send orders", "process orders"})
		Equal(t, "the kinds", []trace.SpanKind{send.SpanKind(), process.SpanKind()}, []trace.SpanKind{trace.SpanKindProducer, trace.SpanKindConsumer})
		Equal(t, "the send's parent", send.Parent().SpanID(), request.SpanContext().SpanID())
		Equal(t, "the handler's parent", process.Parent().SpanID(), send.SpanContext().SpanID())
		Equal(t, "the handler's trace", process.SpanContext().TraceID(), request.SpanContext().TraceID())
		Equal(t, "the handler's links", links(process), []trace.SpanID{send.SpanContext().SpanID(), worker.SpanContext().SpanID()})
		Equal(t, "the span in its context", trace.SpanContextFromContext(handled).SpanID(), process.SpanContext().SpanID())
		Equal(t, "the baggage", baggage.FromContext(handled).String(), "user=ann")
		Equal(t, "the send's attributes", attributes(send), []string{
			"messaging.destination.name=orders", "messaging.destination.partition.id=0", "messaging.message.id=0",
			"messaging.operation.name=send", "messaging.operation.type=send", "messaging.system.name=reel",
		})
		Equal(t, "the handler's attributes", attributes(process), []string{
			"messaging.destination.name=orders", "messaging.destination.partition.id=0",
			"messaging.destination.subscription.name=billing", "messaging.message.id=0",
			"messaging.operation.name=process", "messaging.operation.type=process", "messaging.system.name=reel",
		})
	})
}

func TestABatchCarriesOneSpanInPlaceOfItsOldContext(t *testing.T) {
	withEngineAndClient(t, func(t *testing.T, f fixture) {
		own := wire.Header{Key: "region", Value: []byte("eu")}
		old := []wire.Header{{Key: "traceparent", Value: []byte("old")}, {Key: "tracestate", Value: []byte("a=b")}, own}
		rs := []wire.Record{{Headers: slices.Clone(old)}, {}}
		Must(f.tracer.Append(t.Context(), f.topic, rs...))(t)
		Equal(t, "the caller's records", rs, []wire.Record{{Headers: old}, {}})

		send, ms := f.recorder.Ended()[0], Take(t, f.consumer, 2)
		Equal(t, "the first's headers", ms[0].Headers, []wire.Header{own, traceparent(send)})
		Equal(t, "the second's headers", ms[1].Headers, []wire.Header{traceparent(send)})
		Equal(t, "the first attribute", attributes(send)[0], "messaging.batch.message_count=2")
	})
}

func TestFailuresMarkTheirSpans(t *testing.T) {
	withEngineAndClient(t, func(t *testing.T, f fixture) {
		invalid := wire.Record{Meta: wire.Metadata{Lane: "\x00"}}
		Is(t, ErrorOf(f.tracer.Append(t.Context(), f.topic, invalid)), wire.ErrInvalid)
		failure := errors.New("no tea")
		garbled := wire.Message{Record: wire.Record{Headers: []wire.Header{{Key: "traceparent", Value: []byte("\xff")}}}}
		Is(t, f.tracer.Handler("orders", "billing", func(context.Context, wire.Message) error { return failure })(t.Context(), garbled), failure)

		spans := f.recorder.Ended()
		Equal(t, "the send's status", spans[0].Status().Code, codes.Error)
		Equal(t, "the handler's status", spans[1].Status(), sdktrace.Status{Code: codes.Error, Description: "no tea"})
		Equal(t, "its first attribute", attributes(spans[1])[0], "error.type=*errors.errorString")
		Equal(t, "whether it has a parent or a link", spans[1].Parent().IsValid() || len(links(spans[1])) > 0, false)
	})
}

func TestAProducersSpanReachesWork(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	tracer, recorder := newTracer()
	topic := Must(reeltest.Start(t).Client().Topic(ctx, "orders", wire.TopicOptions{}))(t)
	consumer := Must(Must(topic.Subscribe(ctx, "billing", wire.SubscriptionOptions{}))(t).Attach(ctx, wire.ConsumerOptions{}))(t)
	producer := Must(topic.Producer(client.ProducerOptions{}))(t)

	outcome := make(chan error, 1)
	OK(t, tracer.SendFunc(ctx, "orders", producer, wire.Record{}, func(_ wire.Appended, err error) { outcome <- err }))
	OK(t, <-outcome)
	Is(t, consumer.Work(ctx, client.WorkOptions{}, tracer.Handler("orders", "billing", func(context.Context, wire.Message) error {
		stop()
		return nil
	})), context.Canceled)
	OK(t, producer.Close())
	Is(t, tracer.SendFunc(t.Context(), "orders", producer, wire.Record{}, nil), wire.ErrClosed)

	spans := recorder.Ended()
	Equal(t, "the number of spans", len(spans), 3)
	Equal(t, "whether the send has its offset", slices.Contains(attributes(spans[0]), "messaging.message.id=0"), true)
	Equal(t, "the handler's parent", spans[1].Parent().SpanID(), spans[0].SpanContext().SpanID())
	Equal(t, "the refused send's status", spans[2].Status().Code, codes.Error)
}

func TestTheZeroTracerUsesTheGlobals(t *testing.T) {
	withEngineAndClient(t, func(t *testing.T, f fixture) {
		otel.SetTracerProvider(f.tracer.Provider)
		otel.SetTextMapPropagator(f.tracer.Propagator)
		Must(otelreel.Tracer{}.Append(t.Context(), f.topic, wire.Record{}))(t)
		Equal(t, "the headers", Take(t, f.consumer, 1)[0].Headers, []wire.Header{traceparent(f.recorder.Ended()[0])})
	})
}
