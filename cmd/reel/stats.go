package main

import (
	"context"
	"time"

	"github.com/spf13/cobra"

	"github.com/reel/reel/client"
	"github.com/reel/reel/cmd/reel/internal/report"
	"github.com/reel/reel/cmd/reel/internal/screen"
)

func (a *app) statsCommand() *cobra.Command {
	var watch bool
	interval := time.Second
	cmd := &cobra.Command{
		Use:   "stats [TOPIC] [SUBSCRIPTION]",
		Short: "Show backlogs, and why a subscription is stuck",
		Long: `Show each topic with its subscriptions, their backlogs, and what holds them up.
Name a topic to see consumers, lanes and the oldest unacked message too.`,
		Example: `reel stats --dir data
reel stats orders billing --json --dir data
reel stats orders --watch --server localhost:7650`,
		SuggestFor: []string{"status", "info"},
		RunE: a.onClient(func(ctx context.Context, c *client.Client, args []string) error {
			if watch {
				return a.watchStats(ctx, c, args, max(interval, 10*time.Millisecond))
			}
			return a.showStats(ctx, c, args, func() error { return nil })
		}),
	}
	cmd.Flags().BoolVarP(&watch, "watch", "w", false, "show them again and again, until interrupted")
	cmd.Flags().Var(durationFlag(&interval), "interval", "with --watch: how often")
	markNeeds(cmd, "watch", "interval")
	return a.withData(cmd)
}

// showStats calls begin once it has the figures, just before it prints them.
func (a *app) showStats(ctx context.Context, c *client.Client, args []string, begin func() error) error {
	var all []report.Partition
	err := eachTopic(ctx, c, args, func(t *client.Topic) error {
		stats, err := t.Stats(ctx)
		var infos []client.SubscriptionInfo
		closeInto(&err, func() error {
			return describeSubscriptions(ctx, t, args, func(_ subscription, more []client.SubscriptionInfo) { infos = append(infos, more...) })
		})
		if err == nil || len(infos) > 0 || len(args) < 2 {
			for _, s := range stats {
				all = append(all, report.NewPartition(s, t.Partitions(), infos))
			}
		}
		return err
	})
	if err == nil && len(all) == 0 {
		defer a.notef("there are no topics")
	}
	closeInto(&err, begin)
	closeInto(&err, func() error { return show(a, report.Text(all, len(args) > 0, time.Now()), all...) })
	return err
}

func (a *app) watchStats(ctx context.Context, c *client.Client, args []string, interval time.Duration) error {
	heading := func() error {
		if a.json {
			return nil
		}
		const clearScreen = "\x1b[H\x1b[2J"
		return a.write([]byte(screen.If(screen.IsTerminal(a.stdout), clearScreen) + "--- " + time.Now().Format(time.DateTime) + "\n"))
	}
	tick := time.NewTicker(interval)
	defer tick.Stop()
	for {
		if err := a.showStats(ctx, c, args, heading); err != nil && ctx.Err() == nil {
			return err
		}
		select {
		case <-tick.C:
		case <-ctx.Done():
			return nil
		}
	}
}
