package main

import (
	"cmp"
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/reel/reel/client"
	"github.com/reel/reel/cmd/reel/internal/report"
	"github.com/reel/reel/cmd/reel/internal/screen"
)

func (a *app) laneCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "lane",
		Aliases: []string{"lanes"},
		Short:   "Set up, promote and retire lanes of canary traffic",
		Long: `A message may name a lane, and a consumer serves one. Those that name none are
in the base lane. So a canary's messages reach only the canary's consumers, on
the same topic and subscription as all the others.`,
	}
	cmd.AddCommand(a.laneSetCommand(), a.lanePromoteCommand(), a.laneRetireCommand(), a.laneListCommand())
	return a.withData(cmd)
}

func (a *app) laneSetCommand() *cobra.Command {
	var o client.LaneOptions
	cmd := &cobra.Command{
		Use:   "set TOPIC SUBSCRIPTION LANE hold|fallback|default",
		Short: "Start a canary, or change a lane's policy or filter",
		Long: `Say who gets a lane's messages while it has no consumer: nobody (hold), or the
base consumers after a grace period (fallback). Setting a lane that was promoted
or retired starts a new canary under its name.`,
		Example: `reel lane set orders billing canary hold --dir data
reel lane set orders billing canary fallback --filter 'region = eu' --dir data`,
		PreRunE: func(_ *cobra.Command, args []string) error {
			if err := enumFlag(&o.Policy, lanePolicies...).Set(args[3]); err != nil {
				return fmt.Errorf("policy %q: %w", args[3], err)
			}
			return nil
		},
	}
	cmd.Flags().Var(filterFlag(&o.Filter), "filter", "the lane's own filter; '' for the subscription's")
	cmd.RunE = a.onSubscription(func(ctx context.Context, s subscription, args []string) error {
		old, err := lookupLane(ctx, s, args[2])
		if err != nil {
			return err
		}
		if ended := old.State == "promoted" || old.State == "retired"; !ended && !cmd.Flags().Changed("filter") {
			o.Filter = old.Filter
		}
		return a.noteIfDone(s.SetLane(ctx, args[2], o), "set lane %q of %v to %s", args[2], s, cmp.Or(o.Policy.String(), "the default policy"))
	})
	return cmd
}

// lookupLane returns the zero LaneInfo for a lane that the subscription does not list.
func lookupLane(ctx context.Context, s subscription, name string) (client.LaneInfo, error) {
	infos, err := s.Describe(ctx)
	for _, info := range infos {
		for _, lane := range info.Lanes {
			if lane.Name == name {
				return lane, nil
			}
		}
	}
	return client.LaneInfo{}, err
}

func (a *app) lanePromoteCommand() *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use:   "promote TOPIC SUBSCRIPTION LANE",
		Short: "End a canary: its consumers become the base ones",
		Long: `End a canary that went well. The lane's consumers become the base ones, and keep
its messages. The former base consumers finish what they hold and get no more.`,
		Example: "reel lane promote orders billing canary --dir data",
		RunE: a.onSubscription(func(ctx context.Context, s subscription, args []string) error {
			promote := s.PromoteLane
			if force {
				promote = s.ForcePromoteLane
			}
			return a.noteIfDone(promote(ctx, args[2]), "promoted lane %q of %v", args[2], s)
		}),
	}
	cmd.Flags().BoolVar(&force, "force", false, "promote even if the lane has no consumer to replace the base ones")
	return cmd
}

func (a *app) laneRetireCommand() *cobra.Command {
	var to client.Disposal
	cmd := &cobra.Command{
		Use:     "retire TOPIC SUBSCRIPTION LANE",
		Short:   "End a canary: its consumers get no more",
		Long:    "End a canary that went badly. The lane's consumers finish what they hold and get\nno more. Its messages go where --to says.",
		Example: "reel lane retire orders billing canary --to dead-letter --dir data",
		RunE: a.onSubscription(func(ctx context.Context, s subscription, args []string) error {
			// A rollback with a typo in it must not seem to have worked.
			if lane, err := lookupLane(ctx, s, args[2]); err != nil {
				return err
			} else if lane.Name == "" {
				return fmt.Errorf("lane %q of %v: %w", args[2], s, client.ErrNotFound)
			}
			return a.noteIfDone(s.RetireLane(ctx, args[2], to), "retired lane %q of %v, to %v", args[2], s, to)
		}),
	}
	cmd.Flags().Var(enumFlag(&to, "base", "dead-letter", "discard"), "to", "base (the default), dead-letter or discard")
	return cmd
}

func (a *app) laneListCommand() *cobra.Command {
	type entry struct {
		Topic        string `json:"topic"`
		Subscription string `json:"subscription"`
		Partition    int    `json:"partition"`
		client.LaneInfo
	}
	return &cobra.Command{
		Use:     "list [TOPIC] [SUBSCRIPTION]",
		Aliases: []string{"ls"},
		Short:   "List lanes, with their state and backlog",
		Example: "reel lane list orders billing --dir data",
		RunE: a.onClient(func(ctx context.Context, c *client.Client, args []string) error {
			var entries []entry
			table := screen.NewTable(append([]string{"TOPIC", "SUBSCRIPTION", "PARTITION"}, report.LaneHeadings...)...)
			err := eachSubscription(ctx, c, args, func(s subscription, infos []client.SubscriptionInfo) {
				for _, info := range infos {
					for _, lane := range info.Lanes {
						entries = append(entries, entry{s.topic.Name(), s.Name(), info.Partition, lane})
						table.Add(append([]string{
							screen.If(len(args) < 1, s.topic.Name()),
							screen.If(len(args) < 2, s.Name()),
							screen.If(s.topic.Partitions() > 1, fmt.Sprint(info.Partition)),
						}, report.LaneCells(lane)...)...)
					}
				}
			})
			closeInto(&err, func() error { return show(a, table.String(), entries...) })
			return err
		}),
	}
}

// noteLaneWarning says so if a consumer that has just attached to a lane is probably in
// the wrong one.
func (a *app) noteLaneWarning(ctx context.Context, s subscription, lane string) {
	infos, _ := s.Describe(ctx) // a failure must not stop the consumer
	for _, info := range infos {
		for _, c := range info.Consumers {
			if c.Lane == lane && c.Warning != "" {
				a.notef("warning: %s", c.Warning)
				return
			}
		}
	}
}
