package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	"github.com/reel/reel/cmd/reel/internal/lines"
	"github.com/reel/reel/cmd/reel/internal/screen"
)

// nodeOptions are the flags of serve that make it a node.
type nodeOptions struct {
	name               string
	peers              []string
	secretFile, caFile string
}

func (n *nodeOptions) addFlags(f *pflag.FlagSet) {
	f.Var(nameFlag(&n.name, "node"), "node", "be the node of a cluster that has this name")
	f.StringSliceVar(&n.peers, "peers", nil, "each node's `NAME=HOST:PORT`, this one's included; it is the default for --listen")
	f.StringVar(&n.secretFile, "cluster-secret-file", "", "nodes prove to each other that they know the secret in `FILE`")
	f.StringVar(&n.caFile, "cluster-ca", "", "with TLS, trust other nodes' certificates by the authorities in `FILE`")
}

// check validates the cluster's flags, and sets the options that need no file to
// be read.
func (n *nodeOptions) check(o *broker.Options) error {
	if n.name == "" && len(n.peers) == 0 && n.secretFile == "" && n.caFile == "" {
		return nil
	}
	peers := map[string]string{}
	for _, peer := range n.peers {
		name, addr, ok := strings.Cut(peer, "=")
		if !ok || peers[name] != "" {
			return fmt.Errorf("--peers %q: want NAME=HOST:PORT, with each name once", peer)
		}
		peers[name] = addr
	}
	switch {
	case peers[n.name] == "":
		return errors.New("a cluster's node needs --node NAME, and --peers with that name among them")
	case o.TokenFile != "" && n.secretFile == "":
		return errors.New("with --tokens a node needs --cluster-secret-file, since whoever passes for a node has every right")
	}
	o.Cluster.Node, o.Cluster.Peers = n.name, peers
	return nil
}

func (n *nodeOptions) loadFiles(o *broker.ClusterOptions) (err error) {
	if n.secretFile != "" {
		o.Secret, err = lines.Only(n.secretFile)
		if err != nil {
			return fmt.Errorf("--cluster-secret-file: %w", err)
		}
	}
	if n.caFile != "" {
		o.TLS = new(tls.Config)
		o.TLS.RootCAs, err = loadAuthorities(n.caFile)
	}
	return err
}

func (a *app) clusterCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "cluster", Short: "Show and change a cluster's nodes and features"}
	cmd.AddCommand(a.clusterStatusCommand(), a.clusterAddCommand(), a.clusterRemoveCommand(), a.clusterFeaturesCommand())
	return a.withData(cmd)
}

func (a *app) clusterStatusCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "status",
		Short:   "Show the nodes, and how many partitions each holds and leads",
		Example: "reel cluster status --server 127.0.0.1:7650",
		RunE: a.onClient(func(ctx context.Context, c *client.Client, _ []string) error {
			s, err := c.Cluster(ctx)
			if err != nil {
				return err
			}
			table := screen.NewTable("NODE", "ADDRESS", "STATE", "REPLICAS", "LEADS", "PULSAR")
			for _, n := range s.Nodes {
				table.Add(n.Name, n.Addr, n.State, fmt.Sprint(n.Replicas), fmt.Sprint(n.Leads), n.PulsarAddr)
			}
			quorum := fmt.Sprintf("its metadata is led by %q", s.Leader)
			if s.Leader == "" {
				quorum = fmt.Sprintf("NO QUORUM: this is what node %q last knew", s.From)
			}
			summary := fmt.Sprintf("cluster %s; %s\n%s, %d without a leader, %d moving; map epoch %d\n\n",
				s.ID, quorum, screen.Count(s.Partitions, "partition"), s.Leaderless, s.Moving, s.MapEpoch)
			return show(a, summary+table.String(), s)
		}),
	}
}

func (a *app) clusterAddCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "add NODE ADDRESS",
		Short:   "Make room for a node, which is then started on an empty directory",
		Long:    "Make room for a node, which is then started on an empty directory. Partitions\nthat are short of replicas get one there; others stay until they are moved.",
		Example: "reel cluster add d 127.0.0.1:7680 --server 127.0.0.1:7650",
		RunE: a.onClient(func(ctx context.Context, c *client.Client, args []string) error {
			if err := c.AddNode(ctx, args[0], args[1]); err != nil {
				return err
			}
			s, err := c.Cluster(ctx)
			var peers []string
			for _, n := range s.Nodes {
				peers = append(peers, n.Name+"="+n.Addr)
			}
			return a.noteIfDone(err, "added node %q; start it with --node %s --peers %s", args[0], args[0], strings.Join(peers, ","))
		}),
	}
}

func (a *app) clusterRemoveCommand() *cobra.Command {
	var force, noWait bool
	cmd := &cobra.Command{
		Use:     "remove NODE",
		Short:   "Move a node's replicas to the others, and take it out of the cluster",
		Long:    "Move a node's replicas to the others, and take it out of the cluster. It may be\nup or down. The cluster goes on with this even if the command is interrupted.",
		Example: "reel cluster remove c --force --server 127.0.0.1:7650",
		RunE: a.onClient(func(ctx context.Context, c *client.Client, args []string) error {
			name := args[0]
			if err := a.confirm(ctx, force, fmt.Sprintf("Remove node %q, which will delete its replicas?", name)); err != nil {
				return err
			}
			if err := c.RemoveNode(ctx, name); err != nil || noWait {
				return a.noteIfDone(err, "node %q is leaving", name)
			}
			return a.noteIfDone(a.await(ctx, func() (string, error) {
				s, err := c.Cluster(ctx)
				i := slices.IndexFunc(s.Nodes, func(n client.NodeStatus) bool { return n.Name == name })
				if i < 0 || s.From == name && s.Leader == "" && s.Nodes[i].Replicas == 0 {
					return "", err // the node that answers may be the one that has left
				}
				return fmt.Sprintf("node %q is leaving, and holds %s", name, screen.Count(s.Nodes[i].Replicas, "replica")), err
			}), "removed node %q; it can be stopped", name)
		}),
	}
	cmd.Flags().BoolVar(&force, "force", false, "do not ask, even on a terminal")
	cmd.Flags().BoolVar(&noWait, "no-wait", false, "do not wait for the replicas to move")
	return cmd
}

// await polls until nothing is left to wait for. From time to time it prints what
// it is still waiting for.
func (a *app) await(ctx context.Context, pending func() (string, error)) error {
	for said := time.Now(); ; {
		what, err := pending()
		if what == "" || err != nil {
			return err
		} else if time.Since(said) > 10*time.Second {
			said = time.Now()
			a.notef("%s", what)
		}
		select {
		case <-time.After(200 * time.Millisecond):
		case <-ctx.Done():
			return fmt.Errorf("%w: the cluster goes on by itself", ctx.Err())
		}
	}
}

func (a *app) clusterFeaturesCommand() *cobra.Command {
	var names []string
	cmd := &cobra.Command{
		Use:   "features",
		Short: "Show the features that touch stored data, or finalize some",
		Long: `Show the features that touch stored data. One is used only once it has been
finalized, which every node must support, even one that is down. From then on no
node that lacks it can join, so there is no going back to an older release.`,
		Example: `reel cluster features --server 127.0.0.1:7650
reel cluster features --finalize lanes --server 127.0.0.1:7650`,
		RunE: a.onClient(func(ctx context.Context, c *client.Client, _ []string) error {
			for _, name := range names {
				if err := c.Finalize(ctx, client.Feature(name)); err != nil {
					return err
				}
			}
			s, err := c.Cluster(ctx)
			if err != nil {
				return err
			}
			table := screen.NewTable("FEATURE", "STATE", "LACKING")
			for _, f := range s.Features {
				state := cmp.Or(screen.If(f.Finalized, "finalized"), screen.If(len(f.Lacking) == 0, "can be finalized"), "waiting")
				table.Add(string(f.Name), state, strings.Join(f.Lacking, ","))
			}
			return show(a, table.String(), s.Features...)
		}),
	}
	cmd.Flags().StringSliceVar(&names, "finalize", nil, "use the feature `NAME` from now on")
	return cmd
}

func (a *app) topicMoveCommand() *cobra.Command {
	var to []string
	var partition partitionFlag
	var noWait bool
	cmd := &cobra.Command{
		Use:   "move TOPIC",
		Short: "Move a topic's partitions to other nodes of a cluster",
		Long: `Move a topic's partitions, or one of them, to exactly the nodes that are named.
The first will lead. Offsets and cursors are kept, and clients follow. The cluster
goes on with a move even if the command is interrupted; a later move replaces it.`,
		Example: "reel topic move orders --partition 2 --to c,a,b --server 127.0.0.1:7650",
		PreRunE: func(*cobra.Command, []string) error {
			if len(to) == 0 {
				return errors.New("say which nodes to move to, with --to NODES")
			}
			return nil
		},
		RunE: a.onClient(func(ctx context.Context, c *client.Client, args []string) error {
			t, err := c.LookupTopic(ctx, args[0])
			if err != nil {
				return err
			}
			m, err := narrow(t, partition).Move(ctx, to...)
			if err == nil && !noWait {
				err = a.await(ctx, func() (string, error) {
					m, err = t.Map(ctx)
					if err != nil {
						return "", err
					}
					moving, err := countMoving(ctx, c, m, partition)
					return screen.If(moving > 0, "still moving "+screen.Count(moving, "partition")), err
				})
			}
			if err != nil {
				return err
			}
			return a.showMap(m)
		}),
	}
	cmd.Flags().StringSliceVar(&to, "to", nil, "the `NODES` that will hold the replicas")
	cmd.Flags().Var(&partition, "partition", "move only this partition")
	cmd.Flags().BoolVar(&noWait, "no-wait", false, "do not wait for the move to end")
	return cmd
}

func countMoving(ctx context.Context, c *client.Client, m client.TopicMap, only partitionFlag) (moving int, _ error) {
	if len(m.Partitions[0].Replicas) == 0 { // a proxy hides where partitions are
		s, err := c.Cluster(ctx)
		return s.Moving, err
	}
	for i, p := range m.Partitions {
		if len(p.MovingTo) > 0 && (!only.set || i == only.n) {
			moving++
		}
	}
	return moving, nil
}
