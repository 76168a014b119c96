package main

import (
	"context"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/reel/reel/client"
)

// completionTimeout keeps a broker that does not answer from freezing the shell.
const completionTimeout = 5 * time.Second

func (a *app) completeArgument(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
	names, _ := parameters(cmd)
	if len(args) >= len(names) {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	var words []string
	switch name := names[len(args)]; {
	case name == "FILE":
		return nil, cobra.ShellCompDirectiveDefault
	case name == "DEST":
		return nil, cobra.ShellCompDirectiveFilterDirs
	case name == "POSITION":
		words = []string{"earliest", "latest"}
	case strings.Contains(name, "|"):
		words = strings.Split(name, "|")
	case name == "TOPIC", name == "SUBSCRIPTION", name == "LANE":
		ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
		defer cancel()
		// An error is not reported: if the data cannot be reached, nothing is offered.
		_ = a.withClient(ctx, mustExist, func(c *client.Client) (err error) {
			words, err = storedNames(ctx, c, args)
			return err
		})
	}
	return words, cobra.ShellCompDirectiveNoFileComp
}

// storedNames lists the topics, a topic's subscriptions, or a subscription's lanes.
func storedNames(ctx context.Context, c *client.Client, path []string) (names []string, err error) {
	switch len(path) {
	case 0:
		return c.Topics(ctx)
	case 1:
		err = eachTopic(ctx, c, path, func(t *client.Topic) (err error) {
			names, err = t.Subscriptions(ctx)
			return err
		})
	default:
		err = eachSubscription(ctx, c, path, func(_ subscription, infos []client.SubscriptionInfo) {
			for _, lane := range infos[0].Lanes {
				if lane.Name != "" {
					names = append(names, lane.Name)
				}
			}
		})
	}
	return names, err
}
