package reelpubsub_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"gocloud.dev/pubsub"

	_ "github.com/reel/reel/contrib/reelpubsub"
)

func Example() {
	ctx, dir := context.Background(), must(os.MkdirTemp("", "reel"))
	defer func() { check(os.RemoveAll(dir)) }()

	topic := must(pubsub.OpenTopic(ctx, "reel://"+dir+"?topic=orders"))
	sub := must(pubsub.OpenSubscription(ctx, "reel://"+dir+"?topic=orders&subscription=billing"))

	check(topic.Send(ctx, &pubsub.Message{Body: []byte("two teas")}))
	m := must(sub.Receive(ctx))
	fmt.Println(string(m.Body))
	m.Ack()

	check(sub.Shutdown(ctx))
	check(topic.Shutdown(ctx))
	// Output: two teas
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
