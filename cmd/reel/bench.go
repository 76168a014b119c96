package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/reel/reel/client"
	"github.com/reel/reel/cmd/reel/internal/bench"
	"github.com/reel/reel/cmd/reel/internal/screen"
	"github.com/reel/reel/cmd/reel/internal/size"
	"github.com/reel/reel/wire"
)

// benchBytes is about how much is published unless --messages says otherwise.
const benchBytes = 200e6

func (a *app) benchCommand() *cobra.Command {
	o := bench.Options{Size: 100, Producers: 1, Consumers: 1, Samples: 2000}
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Measure throughput, latency and seeks on your own hardware",
		Long: `Measure throughput, latency and seeks through the client, and check that every
message arrives intact. With --server it uses a topic of its own on that broker.
Otherwise it runs a broker in this process, on a directory of its own inside
--dir or the system's temporary one. It removes what it made.`,
		Example: `reel bench
reel bench --dir /mnt/fast --size 1KiB --sync-interval 100ms
reel bench --server localhost:7650 --producers 4 --consumers 4`,
		PreRunE: func(*cobra.Command, []string) error {
			if o.Size < bench.MinSize || o.Size > wire.MaxRecordBytes {
				return fmt.Errorf("--size must be from %d bytes to %s", bench.MinSize, size.Format(wire.MaxRecordBytes))
			}
			if o.Messages == 0 {
				o.Messages = int(benchBytes / max(o.Size, 100))
			}
			o.Samples = min(o.Samples, o.Messages)
			return nil
		},
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			t := &a.target
			if err := t.resolve(); err != nil && !errors.Is(err, errNoTarget) {
				return err
			}
			where := "the broker at " + t.server
			if t.server == "" {
				t.dir, err = os.MkdirTemp(t.dir, "reel-bench-")
				if err != nil {
					return err
				}
				defer closeInto(&err, func() error { return os.RemoveAll(t.dir) })
				where = fmt.Sprintf("a broker in this process, on %q, that syncs before it confirms", t.dir)
				if t.syncInterval > 0 {
					where = fmt.Sprintf("a broker in this process, on %q, that syncs every %v", t.dir, t.syncInterval)
				}
			}
			a.notef("measuring %s", where)
			return a.withClient(cmd.Context(), mayCreate, func(c *client.Client) error { return a.bench(cmd.Context(), c, o) })
		},
	}
	f := cmd.Flags()
	f.Var(countFlag(&o.Messages, 1), "messages", "how many to publish (default 2,000,000, or fewer to make 200 MB)")
	f.Var(sizeFlag(&o.Size), "size", "the size of each")
	f.Var(countFlag(&o.Producers, 1), "producers", "how many publish at once")
	f.Var(countFlag(&o.Consumers, 1), "consumers", "how many share the subscription")
	f.Var(countFlag(&o.Samples, 1), "samples", "how many messages to time for latency")
	return a.withData(cmd)
}

func (a *app) bench(ctx context.Context, c *client.Client, o bench.Options) (err error) {
	t, err := c.Topic(ctx, "reel-bench-"+strings.ToLower(rand.Text()), client.TopicOptions{})
	if err != nil {
		return err
	}
	defer closeInto(&err, func() error { return c.DeleteTopic(context.WithoutCancel(ctx), t.Name()) })
	r, err := bench.Run(ctx, t, o)
	if err != nil {
		return err
	}
	rate := func(d time.Duration) string {
		perSecond := screen.Rate(o.Messages, d)
		return fmt.Sprintf("%s messages a second, %s/s", screen.Number(perSecond), screen.Bytes(perSecond*o.Size))
	}
	table := screen.NewTable("WORK", "RESULT", "HOW")
	table.Add("publish", rate(r.Publish), fmt.Sprintf("%s of %s, batched by %s", screen.Number(o.Messages), screen.Bytes(o.Size), screen.Count(o.Producers, "producer")))
	table.Add("consume", rate(r.Consume), screen.Count(o.Consumers, "consumer")+", every message checked and acked")
	table.Add("latency", fmt.Sprintf("median %s, p99 %s, max %s", screen.Elapsed(r.Latency.Median), screen.Elapsed(r.Latency.P99), screen.Elapsed(r.Latency.Max)),
		fmt.Sprintf("publish to receive, one every %v", bench.SendInterval))
	table.Add("seek", fmt.Sprintf("median %s, max %s", screen.Elapsed(r.Seek.Median), screen.Elapsed(r.Seek.Max)),
		fmt.Sprintf("to the first new message, prefetch %s", screen.Number(bench.SeekPrefetch)))
	return show(a, table.String(), r)
}
