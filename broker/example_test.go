package broker_test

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

// A program serves its engine over TCP, and reads for itself what a remote client appends.
func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "reel")
	check(err)
	defer func() { check(os.RemoveAll(dir)) }()

	e, err := engine.Open(dir, engine.Options{})
	check(err)
	defer func() { check(e.Close()) }()
	b, err := broker.New(e, broker.Options{})
	check(err)
	defer func() { check(b.Close()) }() // before the engine

	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	go func() { check(b.Serve(l)) }() // Serve returns nil when the broker closes

	// This part could run in another program.
	c, err := client.Dial(ctx, l.Addr().String(), client.Options{})
	check(err)
	defer func() { check(c.Close()) }()
	remote, err := c.Topic(ctx, "orders", client.TopicOptions{})
	check(err)
	_, err = remote.Append(ctx, client.Record{Value: []byte("two lamps")})
	check(err)

	// The same topic, straight from the engine.
	orders, err := e.LookupTopic(ctx, "orders")
	check(err)
	billing, err := orders.Subscribe(ctx, "billing", engine.SubscriptionOptions{})
	check(err)
	consumer, err := billing.Attach(ctx, engine.ConsumerOptions{})
	check(err)
	m, err := consumer.Receive(ctx)
	check(err)
	fmt.Println(m.Offset, string(m.Value))
	// Output: 0 two lamps
}
