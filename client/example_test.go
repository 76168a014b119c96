package client_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	"github.com/reel/reel/engine"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// serve stands in for "reel serve".
func serve() (addr string, stop func()) {
	dir, err := os.MkdirTemp("", "reel")
	check(err)
	e, err := engine.Open(dir, engine.Options{})
	check(err)
	b, err := broker.New(e, broker.Options{})
	check(err)
	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	go func() { check(b.Serve(l)) }()
	return l.Addr().String(), func() {
		check(b.Close())
		check(e.Close())
		check(os.RemoveAll(dir))
	}
}

func Example() {
	addr, stop := serve()
	defer stop()

	ctx := context.Background()
	c, err := client.Dial(ctx, addr, client.Options{})
	check(err)
	topic, err := c.Topic(ctx, "orders", client.TopicOptions{})
	check(err)
	_, err = topic.Append(ctx, client.Record{Value: []byte("first")}, client.Record{Value: []byte("second")})
	check(err)

	sub, err := topic.Subscribe(ctx, "billing", client.SubscriptionOptions{})
	check(err)
	consumer, err := sub.Attach(ctx, client.ConsumerOptions{OnReset: func(r client.Reset) error {
		fmt.Println("rewound to", r.Offset)
		return nil
	}})
	check(err)
	receive := func() {
		m, err := consumer.Receive(ctx)
		check(err)
		fmt.Printf("%s, in epoch %d\n", m.Value, m.Epoch)
		check(consumer.Ack(m.Receipt))
	}
	receive()
	_, err = sub.Seek(ctx, client.Earliest())
	check(err)
	receive()
	check(c.Close())
	// Output:
	// first, in epoch 1
	// rewound to 0
	// first, in epoch 2
}

// open returns a client of a new broker, and a topic with four partitions.
func open(ctx context.Context) (c *client.Client, topic *client.Topic, stop func()) {
	addr, stopBroker := serve()
	c, err := client.Dial(ctx, addr, client.Options{})
	check(err)
	topic, err = c.TopicWith(ctx, "orders", client.TopicOptions{}, client.Layout{Partitions: 4})
	check(err)
	return c, topic, func() {
		check(c.Close())
		stopBroker()
	}
}

func ExampleProducer() {
	ctx := context.Background()
	_, topic, stop := open(ctx)
	defer stop()

	p, err := topic.Producer(client.ProducerOptions{Compression: client.S2})
	check(err)
	for i := range 1000 {
		check(p.Send(ctx, client.Record{Key: fmt.Append(nil, "customer-", i%10), Value: []byte("order")}))
	}
	check(p.Close())
	fmt.Println(p.Stats().Stored, "stored")
	// Output: 1000 stored
}

func ExampleConsumer_Work() {
	ctx, cancel := context.WithCancel(context.Background())
	c, orders, stop := open(ctx)
	defer stop()
	_, err := orders.Append(ctx, client.Record{Value: []byte("order"), Meta: client.Metadata{Lane: "canary"}})
	check(err)
	sub, err := orders.Subscribe(ctx, "billing", client.SubscriptionOptions{})
	check(err)
	consumer, err := sub.Attach(ctx, client.ConsumerOptions{Lane: "canary"})
	check(err)
	invoices, err := c.Topic(ctx, "invoices", client.TopicOptions{})
	check(err)
	go func() {
		defer cancel()
		for m, err := range invoices.Follow(ctx, client.Earliest()) {
			check(err)
			fmt.Println("an invoice in lane", m.Meta.Lane)
			break
		}
	}()

	err = consumer.Work(ctx, client.WorkOptions{Workers: 8, PassLane: true}, func(ctx context.Context, m client.Message) error {
		_, err := invoices.Append(ctx, client.Record{Key: m.Key, Value: m.Value})
		return err // nil acks the message, and an error nacks it
	})
	fmt.Println(err)
	// Output:
	// an invoice in lane canary
	// context canceled
}
