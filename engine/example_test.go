package engine_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/reel/reel/engine"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func Example() {
	ctx, dir := context.Background(), must(os.MkdirTemp("", "reel"))
	defer func() { check(os.RemoveAll(dir)) }()

	e := must(engine.Open(dir, engine.Options{}))
	orders := must(e.Topic(ctx, "orders", engine.TopicOptions{}))
	must(orders.Append(ctx, engine.Record{Value: []byte("tea")}, engine.Record{Value: []byte("cake")}))

	billing := must(orders.Subscribe(ctx, "billing", engine.SubscriptionOptions{}))
	consumer := must(billing.Attach(ctx, engine.ConsumerOptions{}))
	check(consumer.Ack(must(consumer.Receive(ctx)).Receipt)) // tea
	cake := must(consumer.Receive(ctx))

	must(billing.Seek(ctx, engine.Earliest()))
	fmt.Println(consumer.Ack(cake.Receipt))
	fmt.Println(string(must(consumer.Receive(ctx)).Value))
	check(e.Close())
	// Output:
	// stale epoch: 1, and the subscription is in epoch 2
	// tea
}
