// Package otelreel makes OpenTelemetry spans that follow a message from its producer to
// its handler. The trace context travels in the record's headers, so it is stored with
// the message and needs nothing of the broker. The package works with an engine and a
// client alike, and links neither.
//
// Spans follow OpenTelemetry's semantic conventions for messaging. An append makes a
// producer span named "send TOPIC". Each attempt to handle a message makes a consumer
// span named "process TOPIC", which is a child of that span and has a link to it.
package otelreel

import (
	"context"
	"maps"
	"slices"
	"strconv"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/reel/reel/wire"
)

const scopeName = "github.com/reel/reel/contrib/otelreel"

// Tracer makes the spans. Its zero value uses OpenTelemetry's global provider and
// propagator. It is safe for concurrent use.
type Tracer struct {
	// Provider makes the spans. The default is [otel.GetTracerProvider].
	Provider trace.TracerProvider
	// Propagator writes and reads the headers. The default is [otel.GetTextMapPropagator],
	// which carries nothing until the program sets one, such as [propagation.TraceContext].
	Propagator propagation.TextMapPropagator
}

// Topic is an engine's or a client's Topic.
type Topic interface {
	Name() string
	AppendWith(ctx context.Context, o wire.AppendOptions, rs ...wire.Record) (wire.Appended, error)
}

// Producer is an engine's or a client's Producer.
type Producer interface {
	SendFunc(ctx context.Context, r wire.Record, done func(wire.Appended, error)) error
}

// Append is [Tracer.AppendWith] with no options. It returns the offset of the first record.
func (t Tracer) Append(ctx context.Context, topic Topic, rs ...wire.Record) (wire.Offset, error) {
	a, err := t.AppendWith(ctx, topic, wire.AppendOptions{}, rs...)
	return a.First, err
}

// AppendWith calls topic.AppendWith inside one span, whose context each record carries
// in place of any that it had. The caller's records are not changed.
func (t Tracer) AppendWith(ctx context.Context, topic Topic, o wire.AppendOptions, rs ...wire.Record) (wire.Appended, error) {
	ctx, span := t.startSend(ctx, topic.Name())
	defer span.End()
	a, err := topic.AppendWith(ctx, o, t.inject(ctx, rs...)...)
	if len(rs) != 1 {
		span.SetAttributes(semconv.MessagingBatchMessageCount(len(rs)))
	}
	recordAppend(span, len(rs), a, err)
	return a, err
}

// SendFunc calls p.SendFunc inside a span that lasts until the record has an outcome.
// topic is the name of p's topic, and done may be nil. The span ends on the producer's
// goroutine, so the provider's span processors must not block; a batching one does not.
func (t Tracer) SendFunc(ctx context.Context, topic string, p Producer, r wire.Record, done func(wire.Appended, error)) error {
	ctx, span := t.startSend(ctx, topic)
	err := p.SendFunc(ctx, t.inject(ctx, r)[0], func(a wire.Appended, err error) {
		recordAppend(span, 1, a, err)
		span.End()
		if done != nil {
			done(a, err)
		}
	})
	if err != nil { // the record was not taken, so the callback never runs
		recordError(span, err)
		span.End()
	}
	return err
}

// Handler returns a handler that calls handle inside a span, in the trace and with the
// baggage that the message carries. Give it to a consumer's Work, or call it on a received
// message. topic and subscription are the names to show.
func (t Tracer) Handler(topic, subscription string, handle func(context.Context, wire.Message) error) func(context.Context, wire.Message) error {
	return func(ctx context.Context, m wire.Message) error {
		ctx, links := t.extract(ctx, m.Headers)
		ctx, span := t.start(ctx, semconv.MessagingOperationTypeProcess, topic,
			trace.WithSpanKind(trace.SpanKindConsumer),
			trace.WithLinks(links...),
			trace.WithAttributes(semconv.MessagingDestinationSubscriptionName(subscription), partitionID(m.Partition), messageID(m.Offset)))
		defer span.End()
		err := handle(ctx, m)
		if err != nil {
			recordError(span, err)
		}
		return err
	}
}

func (t Tracer) startSend(ctx context.Context, topic string) (context.Context, trace.Span) {
	return t.start(ctx, semconv.MessagingOperationTypeSend, topic, trace.WithSpanKind(trace.SpanKindProducer))
}

// start begins a span for an operation, which is named after its type.
func (t Tracer) start(ctx context.Context, operationType attribute.KeyValue, topic string, options ...trace.SpanStartOption) (context.Context, trace.Span) {
	provider := t.Provider
	if provider == nil {
		provider = otel.GetTracerProvider()
	}
	operation := operationType.Value.AsString()
	options = append(options, trace.WithAttributes(
		semconv.MessagingSystemNameKey.String("reel"),
		operationType,
		semconv.MessagingOperationName(operation),
		semconv.MessagingDestinationName(topic)))
	return provider.Tracer(scopeName, trace.WithSchemaURL(semconv.SchemaURL)).Start(ctx, operation+" "+topic, options...)
}

func (t Tracer) propagator() propagation.TextMapPropagator {
	if t.Propagator == nil {
		return otel.GetTextMapPropagator()
	}
	return t.Propagator
}

// inject returns rs, or if ctx has anything to propagate, copies whose headers carry it.
func (t Tracer) inject(ctx context.Context, rs ...wire.Record) []wire.Record {
	carrier := propagation.MapCarrier{}
	t.propagator().Inject(ctx, carrier)
	if len(carrier) == 0 {
		return rs
	}
	keys := slices.Sorted(maps.Keys(carrier))
	added := make([]wire.Header, len(keys))
	for i, key := range keys {
		added[i] = wire.Header{Key: key, Value: []byte(carrier[key])}
	}
	// A forwarded record loses all of its old context, so that an old tracestate is
	// never read with a new traceparent.
	replaced := append(keys, t.propagator().Fields()...)
	isReplaced := func(h wire.Header) bool { return slices.Contains(replaced, h.Key) }
	rs = slices.Clone(rs)
	for i := range rs {
		rs[i].Headers = append(slices.DeleteFunc(slices.Clone(rs[i].Headers), isReplaced), added...)
	}
	return rs
}

// extract adds to ctx what the headers carry. If that includes a span, it returns links
// to that span and to the one that it displaces from ctx.
func (t Tracer) extract(ctx context.Context, headers []wire.Header) (context.Context, []trace.Link) {
	carrier := make(propagation.MapCarrier, len(headers))
	for _, h := range headers {
		carrier[h.Key] = string(h.Value)
	}
	ambient := trace.SpanContextFromContext(ctx)
	ctx = t.propagator().Extract(ctx, carrier)
	producer := trace.SpanContextFromContext(ctx)
	switch {
	case producer.Equal(ambient):
		return ctx, nil
	case ambient.IsValid():
		return ctx, []trace.Link{{SpanContext: producer}, {SpanContext: ambient}}
	}
	return ctx, []trace.Link{{SpanContext: producer}}
}

// recordAppend adds the outcome of an append of count records to its span.
func recordAppend(span trace.Span, count int, a wire.Appended, err error) {
	if err != nil {
		recordError(span, err)
		return
	}
	span.SetAttributes(partitionID(a.Partition))
	if count == 1 && a.First != wire.UnknownOffset {
		span.SetAttributes(messageID(a.First))
	}
}

func recordError(span trace.Span, err error) {
	span.SetAttributes(semconv.ErrorType(err))
	span.SetStatus(codes.Error, err.Error())
}

func partitionID(partition int) attribute.KeyValue {
	return semconv.MessagingDestinationPartitionID(strconv.Itoa(partition))
}

func messageID(o wire.Offset) attribute.KeyValue {
	return semconv.MessagingMessageID(strconv.FormatUint(uint64(o), 10))
}
