package metrics_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/reel/reel/engine"
	"github.com/reel/reel/metrics"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

func ExampleNewCollector() {
	ctx, dir := context.Background(), must(os.MkdirTemp("", "reel"))
	defer func() { check(os.RemoveAll(dir)) }()
	e := must(engine.Open(dir, engine.Options{}))
	defer func() { check(e.Close()) }()
	orders := must(e.Topic(ctx, "orders", engine.TopicOptions{}))
	must(orders.Subscribe(ctx, "billing", engine.SubscriptionOptions{}))
	must(orders.Append(ctx, engine.Record{}, engine.Record{}))

	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(metrics.NewCollector(e)) // promhttp.HandlerFor would serve it
	for _, family := range must(registry.Gather()) {
		switch name := family.GetName(); name {
		case "reel_healthy", "reel_subscription_epoch", "reel_topic_retained_messages":
			fmt.Println(name, family.GetMetric()[0].GetGauge().GetValue())
		}
	}
	// Output:
	// reel_healthy 1
	// reel_subscription_epoch 1
	// reel_topic_retained_messages 2
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
