package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
)

// Both clusters have all their nodes, and their client, in this process and on
// one disk. The client talks to the leader.
var nodeNames = []string{"a", "b", "c"}

// startReelCluster returns a client of a healthy cluster.
func startReelCluster(ctx context.Context, t *trial) (*client.Client, error) {
	peers, listeners := map[string]string{}, map[string]net.Listener{}
	for _, name := range nodeNames {
		l, err := listen()
		if err != nil {
			return nil, err
		}
		peers[name], listeners[name] = l.Addr().String(), l
	}
	var brokers []*broker.Broker
	for _, name := range nodeNames {
		e, err := openEngine(t, filepath.Join(t.Dir, name), durable)
		if err != nil {
			return nil, err
		}
		o := broker.Options{Cluster: broker.ClusterOptions{Node: name, Peers: peers}}
		b, err := startBroker(t, e, o, listeners[name], (*broker.Broker).Serve)
		if err != nil {
			return nil, err
		}
		brokers = append(brokers, b)
	}
	for _, b := range brokers {
		if err := poll(ctx, b.Health); err != nil {
			return nil, err
		}
	}
	return dial(ctx, t, peers[nodeNames[0]])
}

func publishReelCluster(ctx context.Context, t *trial) error {
	c, err := startReelCluster(ctx, t)
	if err != nil {
		return err
	}
	topic, err := c.TopicWith(ctx, topicName, client.TopicOptions{}, client.Layout{Partitions: 1, Replicas: len(nodeNames)})
	if err == nil {
		_, err = topic.Stats(ctx) // which waits for a leader
	}
	if err != nil {
		return err
	}
	n := t.messages(2_000_000)
	if err := t.rate(n, func() error { return publish(ctx, &t.payload, n, topic) }); err != nil {
		return err
	}
	return t.checkInOrder(n, scanMessages(topic.Read(ctx, client.Earliest(), client.Latest())))
}

func publishJetCluster(publish jetPublisher, messages int) workload {
	return func(ctx context.Context, t *trial) error {
		mode := jetMode{syncAlways: true}
		servers, err := startJetCluster(ctx, t, mode)
		if err != nil {
			return err
		}
		j, err := dialJet(t, servers[nodeNames[0]], mode)
		if err != nil {
			return err
		}
		err = poll(ctx, func() error { // a request that comes too soon gets no answer
			ctx, cancel := context.WithTimeout(ctx, time.Second)
			defer cancel()
			return j.openStream(ctx, mode, len(nodeNames))
		})
		if err != nil {
			return err
		}
		var leader *server.Server
		err = poll(ctx, func() error {
			for _, leader = range servers {
				if leader.JetStreamIsStreamLeader(server.DEFAULT_GLOBAL_ACCOUNT, topicName) {
					return nil
				}
			}
			return errors.New("the stream has no leader")
		})
		if err == nil {
			j, err = dialJet(t, leader, mode)
		}
		if err == nil {
			j.stream, err = j.js.Stream(ctx, topicName)
		}
		if err != nil {
			return err
		}
		return j.timePublish(ctx, t, publish, t.messages(messages))
	}
}

func startJetCluster(ctx context.Context, t *trial, mode jetMode) (map[string]*server.Server, error) {
	// A server must be told the routes before any has started, and takes no listener.
	var ports []int
	var routes []string
	var reserved []net.Listener
	for range nodeNames {
		l, err := listen()
		if err != nil {
			return nil, err
		}
		ports, routes = append(ports, l.Addr().(*net.TCPAddr).Port), append(routes, fmt.Sprint("nats://", l.Addr()))
		reserved = append(reserved, l)
	}
	servers := map[string]*server.Server{}
	for i, name := range nodeNames {
		o := jetOptions(filepath.Join(t.Dir, name), mode)
		o.ServerName, o.Routes = name, server.RoutesFromStr(strings.Join(routes, ","))
		o.Cluster = server.ClusterOpts{Name: topicName, Host: o.Host, Port: ports[i]}
		err := reserved[i].Close()
		if err == nil {
			servers[name], err = startJetServer(ctx, t, o)
		}
		if err != nil {
			return nil, err
		}
	}
	return servers, poll(ctx, func() error {
		for _, s := range servers {
			if len(s.JetStreamClusterPeers()) == len(servers) {
				return nil
			}
		}
		return errors.New("the JetStream cluster has not formed")
	})
}
