package main

import (
	"context"
	"errors"
	"maps"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/client"
	"github.com/reel/reel/reeltest"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func TestViewRedoesWhatASeekReplaysAndCountsNothingTwice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, ctx := reeltest.Start(t), t.Context()
		c := server.Client()
		sales := must(c.Topic(ctx, "sales", client.TopicOptions{}))
		sell := func() { must(sales.Append(ctx, client.Record{Value: []byte("tea")})) }

		var price atomic.Int64
		var shown atomic.Value
		start := func() (stop func()) {
			v := view{
				load: func() (map[string]int, error) { return map[string]int{"tea": int(price.Load())}, nil },
				show: func(totals map[string]int) { shown.Store(maps.Clone(totals)) },
			}
			ctx, cancel := context.WithCancel(ctx)
			own, ended := server.Client(), make(chan error, 1)
			go func() { ended <- v.follow(ctx, own) }()
			return func() {
				cancel()
				if err := <-ended; !errors.Is(err, context.Canceled) {
					t.Error(err)
				}
				_ = own.Close() // the crash took some acks, and it says so
			}
		}
		want := func(when string, total int) {
			t.Helper()
			time.Sleep(time.Minute)
			if got := shown.Load().(map[string]int)["tea"]; got != total {
				t.Fatalf("%s the total is %d, want %d", when, got, total)
			}
		}

		price.Store(1)
		sell()
		sell()
		stop := start()
		want("at the start", 2)

		sell()
		synctest.Wait()
		server.Crash() // before the ack is saved
		want("after a crash", 3)

		price.Store(10)
		must(must(sales.LookupSubscription(ctx, "revenue")).Seek(ctx, client.AtOffset(1)))
		want("after a seek", 1+10+10)

		stop()
		defer start()()
		want("after a restart", 10+10+10)
	})
}
