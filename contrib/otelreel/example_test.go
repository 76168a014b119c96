package otelreel_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"go.opentelemetry.io/otel/propagation"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/reel/reel/contrib/otelreel"
	"github.com/reel/reel/engine"
)

func Example() {
	ctx, dir := context.Background(), must(os.MkdirTemp("", "reel"))
	defer func() { check(os.RemoveAll(dir)) }()
	e := must(engine.Open(dir, engine.Options{}))
	defer func() { check(e.Close()) }()
	topic := must(e.Topic(ctx, "orders", engine.TopicOptions{}))
	consumer := must(must(topic.Subscribe(ctx, "billing", engine.SubscriptionOptions{})).Attach(ctx, engine.ConsumerOptions{}))
	recorder := tracetest.NewSpanRecorder()
	provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder))

	tracer := otelreel.Tracer{Provider: provider, Propagator: propagation.TraceContext{}}
	must(tracer.Append(ctx, topic, engine.Record{Value: []byte("two teas")}))

	handle := tracer.Handler("orders", "billing", func(ctx context.Context, m engine.Message) error {
		fmt.Println(string(m.Value)) // ctx has the span, in the producer's trace
		return nil
	})
	m := must(consumer.Receive(ctx))
	check(handle(ctx, m))
	check(consumer.Ack(m.Receipt))

	spans := recorder.Ended()
	fmt.Println(spans[1].Name(), "follows", spans[0].Name()+":", spans[1].Parent().SpanID() == spans[0].SpanContext().SpanID())
	// Output:
	// two teas
	// process orders follows send orders: true
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
