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

func (a *app) completeArgument(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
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
		return a.completeWith(cmd, func(ctx context.Context, c *client.Client) ([]string, error) { return storedNames(ctx, c, args) })
	case name == "NODE" && cmd.Name() != "add": // a node that is added has a new name
		return a.completeNode(cmd, args, prefix)
	}
	return words, cobra.ShellCompDirectiveNoFileComp
}

func (a *app) completeNode(cmd *cobra.Command, _ []string, _ string) ([]string, cobra.ShellCompDirective) {
	return a.completeWith(cmd, func(ctx context.Context, c *client.Client) (names []string, _ error) {
		s, err := c.Cluster(ctx)
		for _, n := range s.Nodes {
			names = append(names, n.Name)
		}
		return names, err
	})
}

// completeWith offers the words that list gets from the target.
func (a *app) completeWith(cmd *cobra.Command, list func(context.Context, *client.Client) ([]string, error)) (words []string, _ cobra.ShellCompDirective) {
	ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
	defer cancel()
	// An error is not reported: if the data cannot be reached, nothing is offered.
	_ = a.withClient(ctx, mustExist, func(c *client.Client) (err error) {
		words, err = list(ctx, c)
		return err
	})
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
