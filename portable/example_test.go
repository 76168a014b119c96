package portable_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	"github.com/reel/reel/engine"
	"github.com/reel/reel/portable"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

func Example() {
	ctx, dir := context.Background(), must(os.MkdirTemp("", "reel"))
	defer func() { check(os.RemoveAll(dir)) }()
	order := func(b portable.Backend) {
		orders := must(b.Topic(ctx, "orders", engine.TopicOptions{}))
		fmt.Println("stored at", must(orders.Append(ctx, engine.Record{Value: []byte("tea")})))
	}

	e := must(engine.Open(dir, engine.Options{}))
	defer func() { check(e.Close()) }()
	order(portable.Embedded(e))

	b := must(broker.New(e, broker.Options{}))
	defer func() { check(b.Close()) }()
	c := must(client.Dial(ctx, "in-process", client.Options{Dial: b.Dial}))
	defer func() { check(c.Close()) }()
	order(portable.Remote(c))
	// Output:
	// stored at 0
	// stored at 1
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
