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
