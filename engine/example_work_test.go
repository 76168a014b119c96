package engine_test

import (
	"context"
	"fmt"
	"os"

	"github.com/reel/reel/engine"
)

func ExampleConsumer_Work() {
	_, orders, done := openOrders()
	defer done()
	ctx, stop := context.WithCancel(context.Background())
	must(orders.Append(engine.WithLane(ctx, "canary"), engine.Record{Value: []byte("tea")}))
	billing := must(orders.Subscribe(ctx, "billing", engine.SubscriptionOptions{}))
	consumer := must(billing.Attach(ctx, engine.ConsumerOptions{}))

	fmt.Println(consumer.Work(ctx, engine.WorkOptions{Workers: 8}, func(_ context.Context, m engine.Message) error {
		fmt.Printf("%s in lane %s\n", m.Value, m.Meta.Lane)
		stop()
		return nil // which acks the message
	}))
	// Output:
	// tea in lane canary
	// context canceled
}

func ExampleProducer() {
	_, orders, done := openOrders()
	defer done()
	p := must(orders.Producer(engine.ProducerOptions{}))
	for range 1000 {
		check(p.Send(context.Background(), engine.Record{Value: []byte("tea")}))
	}
	check(p.Close())
	fmt.Println(p.Stats().Stored, "stored")
	// Output: 1000 stored
}

func ExampleEvents() {
	ctx, dir := context.Background(), must(os.MkdirTemp("", "reel"))
	defer func() { check(os.RemoveAll(dir)) }()
	seeks := make(chan engine.SeekEvent, 1)
	e := must(engine.Open(dir, engine.Options{Events: &engine.Events{
		Seek: func(s engine.SeekEvent) { seeks <- s },
	}}))
	orders := must(e.Topic(ctx, "orders", engine.TopicOptions{}))
	must(must(orders.Subscribe(ctx, "billing", engine.SubscriptionOptions{})).Seek(ctx, engine.Earliest()))
	s := <-seeks
	fmt.Println(s.Subscription, "is in epoch", s.Seek.Epoch)
	check(e.Close())
	// Output: billing is in epoch 2
}
