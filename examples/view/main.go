// View is a materialised view that rebuilds itself on a seek. It adds up the
// topic "sales", each of whose messages is the name of an item, at the prices in a
// JSON file, and prints the totals as they change:
//
//	view prices.json
//
// If a price turns out to have been wrong for the last hour, correct the file and
// rewind. The program goes on running, and redoes only that hour:
//
//	reel seek sales revenue 1h
//
// It needs a broker, at $REEL_SERVER or else at 127.0.0.1:7650.
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"

	"github.com/reel/reel/client"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: view PRICES")
	}
	if err := run(os.Args[1]); err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

func run(priceFile string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	c, err := client.Dial(ctx, cmp.Or(os.Getenv("REEL_SERVER"), "127.0.0.1"), client.Options{})
	if err != nil {
		return err
	}
	v := view{
		load: func() (prices map[string]int, err error) {
			text, err := os.ReadFile(priceFile)
			if err == nil {
				err = json.Unmarshal(text, &prices)
			}
			return prices, err
		},
		show: func(totals map[string]int) { fmt.Printf("%#v\n", totals) },
	}
	return errors.Join(v.follow(ctx, c), c.Close())
}
