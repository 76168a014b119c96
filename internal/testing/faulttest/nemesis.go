package faulttest

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	bt "github.com/reel/reel/internal/testing/brokertest"
)

// Target is a cluster that can be broken. Each of its funcs returns the one that
// undoes it.
type Target struct {
	Nodes []string
	// Net carries all traffic, of nodes and clients.
	Net               *bt.Network
	Kill, Stop, Pause func(node string) (undo func())
}

// InjectFaults breaks the cluster under a workload so many times, one or two at a
// time, and leaves it healed.
func (w *Workload) InjectFaults(target Target, rng *rand.Rand, faults int) {
	n := nemesis{w, target, rng}
	kinds := map[string]func(string) func(){
		"kill": target.Kill, "stop": target.Stop, "pause": target.Pause,
		"isolate": n.isolate, "isolate with a consumer": n.isolateWithConsumer, "block one way": n.blockOneWay,
		"reset": n.reset, "move": n.move,
	}
	names, counts := slices.Sorted(maps.Keys(kinds)), map[string]int{}
	sleep := func(ms ...int) { time.Sleep(time.Duration(ms[rng.IntN(len(ms))]) * time.Millisecond) }
	for faults > 0 {
		var undo []func()
		for _, victim := range n.victims(min(faults, 1+rng.IntN(4)/3)) {
			kind := names[rng.IntN(len(names))]
			undo = append(undo, kinds[kind](victim))
			counts[kind]++
			faults--
		}
		// Some faults last long enough for a new leader to answer seeks.
		sleep(300, 1500, 3000, 8000)
		target.Net.Heal()
		for _, f := range undo {
			f()
		}
		sleep(100, 1000, 2000, 6000)
	}
	w.t.Logf("faults: %v", counts)
}

type nemesis struct {
	*Workload
	Target
	rng *rand.Rand
}

func (n nemesis) shuffled() []string {
	nodes := slices.Clone(n.Nodes)
	n.rng.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })
	return nodes
}

// victims picks nodes, of which the first is usually the leader.
func (n nemesis) victims(count int) []string {
	nodes, leader := n.shuffled(), n.rng.IntN(4) > 0
	ctx, cancel := context.WithTimeout(n.t.Context(), time.Second)
	defer cancel()
	if p, _ := n.Map(ctx); leader && p.Leader.Name != "" {
		i := slices.Index(nodes, p.Leader.Name)
		nodes[0], nodes[i] = nodes[i], nodes[0]
	}
	return nodes[:count]
}

// healed is the undo of a fault that ends when the network is healed.
func healed() {}

// isolate cuts a node off from the other nodes but not from its clients, so that a
// leader takes writes that must be truncated later.
func (n nemesis) isolate(node string) func() { return n.separate(node, node) }

// isolateWithConsumer leaves a consumer with a leader that the others depose.
func (n nemesis) isolateWithConsumer(node string) func() {
	n.separate(Consumers[n.rng.IntN(len(Consumers))], node)
	return n.isolate(node)
}

// separate keeps a host from every node but one.
func (n nemesis) separate(host, except string) func() {
	for _, other := range n.Nodes {
		if other != except {
			n.Net.Block(host, other)
			n.Net.Block(other, host)
		}
	}
	return healed
}

func (n nemesis) blockOneWay(node string) func() {
	if n.rng.IntN(2) == 0 {
		n.Net.Block(node, "")
	} else {
		n.Net.Block("", node)
	}
	return healed
}

func (n nemesis) reset(node string) func() {
	n.Net.Reset(node)
	return healed
}

// move starts to move the partition and does not wait, so that later faults and
// moves overlap with it.
func (n nemesis) move(string) func() {
	ctx, cancel := context.WithTimeout(n.t.Context(), time.Second)
	defer cancel()
	_ = n.Move(ctx, n.shuffled()[:3]...) // there may be no quorum
	return healed
}
