package engine_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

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

// openOrders opens an engine in a new directory, with a topic that holds the values.
// The function that it returns closes the engine and removes the directory.
func openOrders(values ...string) (*engine.Engine, *engine.Topic, func()) {
	ctx, dir := context.Background(), must(os.MkdirTemp("", "reel"))
	e := must(engine.Open(dir, engine.Options{}))
	orders := must(e.Topic(ctx, "orders", engine.TopicOptions{}))
	for _, value := range values {
		must(orders.Append(ctx, engine.Record{Value: []byte(value)}))
	}
	return e, orders, func() {
		check(e.Close())
		check(os.RemoveAll(dir))
	}
}

func ExampleOpen() {
	ctx, dir := context.Background(), must(os.MkdirTemp("", "reel"))
	defer func() { check(os.RemoveAll(dir)) }()

	e := must(engine.Open(dir, engine.Options{}))
	must(e.Topic(ctx, "orders", engine.TopicOptions{MaxAge: 24 * time.Hour}))
	check(e.Close())

	e = must(engine.Open(dir, engine.Options{MustExist: true}))
	fmt.Println(e.Topics(), must(e.LookupTopic(ctx, "orders")).Options().MaxAge)
	check(e.Close())
	// Output: [orders] 24h0m0s
}

func ExampleTopic_Append() {
	ctx := context.Background()
	_, orders, cleanUp := openOrders()
	defer cleanUp()

	// The records of one call are stored together or not at all, with one sync.
	first := must(orders.Append(ctx,
		engine.Record{Key: []byte("ann"), Value: []byte("tea")},
		engine.Record{Key: []byte("bob"), Value: []byte("cake")}))
	fmt.Println(first, orders.Offsets().End)
	// Output: 0 2
}

func ExampleTopic_AppendWith() {
	ctx := context.Background()
	_, orders, cleanUp := openOrders()
	defer cleanUp()

	// A batch with a producer and a sequence is stored once, however often it is sent.
	once := engine.AppendOptions{Producer: "till-1", Sequence: 1}
	for range 2 {
		appended := must(orders.AppendWith(ctx, once, engine.Record{Value: []byte("tea")}))
		fmt.Println(appended.First, appended.Duplicate)
	}
	// Output:
	// 0 false
	// 0 true
}

func ExampleTopic_Read() {
	ctx := context.Background()
	_, orders, cleanUp := openOrders("tea", "cake", "soup")
	defer cleanUp()

	for m, err := range orders.Read(ctx, engine.AtOffset(1), engine.Latest()) {
		check(err)
		fmt.Println(m.Offset, string(m.Value))
	}
	// Output:
	// 1 cake
	// 2 soup
}

func ExampleConsumer_ReceiveBatch() {
	ctx := context.Background()
	_, orders, cleanUp := openOrders("tea", "cake", "soup")
	defer cleanUp()
	billing := must(orders.Subscribe(ctx, "billing", engine.SubscriptionOptions{}))
	consumer := must(billing.Attach(ctx, engine.ConsumerOptions{}))

	buf := engine.Buffer{Max: 2} // reuse it from call to call
	ms := must(consumer.ReceiveBatch(ctx, &buf))
	for _, m := range ms {
		fmt.Println(string(m.Value))
	}
	check(consumer.AckThrough(ms[len(ms)-1].Receipt))
	fmt.Println("backlog:", billing.Stats().Backlog)
	// Output:
	// tea
	// cake
	// backlog: 1
}

func ExampleConsumer_Nack() {
	ctx := context.Background()
	e, orders, cleanUp := openOrders("tea")
	defer cleanUp()
	billing := must(orders.Subscribe(ctx, "billing", engine.SubscriptionOptions{MaxAttempts: 2, DeadLetter: "failed"}))
	consumer := must(billing.Attach(ctx, engine.ConsumerOptions{}))

	for range 2 {
		m := must(consumer.Receive(ctx))
		fmt.Println("attempt", m.Attempt)
		check(consumer.Nack(time.Millisecond, m.Receipt))
	}
	check(consumer.Sync(ctx)) // the message has no attempts left, so this waits for its move
	for m, err := range must(e.LookupTopic(ctx, "failed")).Read(ctx, engine.Earliest(), engine.Latest()) {
		check(err)
		fmt.Println("dead letter:", string(m.Value))
	}
	// Output:
	// attempt 1
	// attempt 2
	// dead letter: tea
}

func ExampleSubscription_Seek() {
	ctx := context.Background()
	_, orders, cleanUp := openOrders("tea", "cake")
	defer cleanUp()
	billing := must(orders.Subscribe(ctx, "billing", engine.SubscriptionOptions{}))
	consumer := must(billing.Attach(ctx, engine.ConsumerOptions{OnReset: func(r engine.Reset) error {
		fmt.Println("reset to offset", r.Offset, "in epoch", r.Epoch)
		return nil
	}}))
	for range 2 {
		check(consumer.Ack(must(consumer.Receive(ctx)).Receipt))
	}

	fmt.Println("replayed:", must(billing.Seek(ctx, engine.AtOffset(1))).Replayed)
	fmt.Println(string(must(consumer.Receive(ctx)).Value))
	// Output:
	// replayed: 1
	// reset to offset 1 in epoch 2
	// cake
}

func ExampleSubscription_Feed() {
	ctx := context.Background()
	_, orders, cleanUp := openOrders("tea", "cake")
	defer cleanUp()
	billing := must(orders.Subscribe(ctx, "billing", engine.SubscriptionOptions{}))

	// A broker would copy d.Batches to a connection. A sink must not block, and with
	// a Window of 2 this one is given at most two messages until more are granted.
	delivered := make(chan engine.Range, 2)
	feed := must(billing.Feed(ctx, engine.FeedOptions{Window: 2}, engine.Sink{
		Deliver: func(d *engine.Delivery) (more bool) {
			for _, span := range d.Spans {
				delivered <- span.Range
			}
			return true
		},
	}))
	feed.Start()

	r := <-delivered
	check(feed.Ack(feed.Epoch(), r))
	fmt.Println("acked", r, "and left", billing.Stats().Backlog)
	check(feed.Close())
	// Output: acked 0-1 and left 0
}

func ExampleEngine_Backup() {
	ctx, dest := context.Background(), must(os.MkdirTemp("", "reel-backup"))
	defer func() { check(os.RemoveAll(dest)) }()
	e, _, cleanUp := openOrders("tea", "cake")
	defer cleanUp()

	check(e.Backup(ctx, dest))
	for _, report := range must(engine.Verify(ctx, dest)) {
		fmt.Println(report.Topic, report.Offsets, len(report.Damage))
	}
	// Output: orders 0-1 0
}
