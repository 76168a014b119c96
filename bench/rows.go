package main

import (
	"fmt"
	"regexp"
	"slices"
)

// row is one comparison. Its score is the median of its first side over that of
// the best of the others, or if there are no others, that median itself.
type row struct {
	name, title string
	group       group
	unit        unit
	sides       []side
	// must and goal are scores, or zero if the row has none. They hold for the
	// first of the sizes; the others are only reported.
	must, goal float64
	sizes      []int
	rounds     int
}

type side struct {
	name string
	run  workload
}

// group is the table that a row is in.
type group string

const (
	core   group = "core"
	peers  group = "peers"
	load   group = "load"
	bounds group = "bounds"
)

const (
	reelName   = "Reel"
	pebbleName = "Pebble"
	walName    = "tidwall/wal"
	jetName    = "JetStream"
)

func allRows() []row {
	in := func(g group, sizes []int, rows []row) []row {
		for i := range rows {
			rows[i].group = g
			if rows[i].sizes == nil {
				rows[i].sizes = sizes
			}
		}
		return rows
	}
	return slices.Concat(
		in(core, []int{100, 1024}, coreRows()),
		in(peers, []int{100}, peerRows()),
		in(load, []int{100}, loadRows()),
		in(bounds, []int{100}, boundRows()))
}

// chooseRows returns the rows whose name or group matches, with only size if that
// is set.
func chooseRows(pattern string, size int) (chosen []row, _ error) {
	re, err := regexp.Compile("^(?:" + pattern + ")$")
	if err != nil {
		return nil, fmt.Errorf("-rows: %w", err)
	}
	for _, r := range allRows() {
		if pattern != "" && !re.MatchString(r.name) && !re.MatchString(string(r.group)) {
			continue
		}
		if size != 0 {
			if size != r.sizes[0] {
				r.must, r.goal = 0, 0
			}
			r.sizes = []int{size}
		}
		chosen = append(chosen, r)
	}
	if chosen == nil {
		return nil, fmt.Errorf("no row matches %q; -list shows them", pattern)
	}
	return chosen, nil
}

// Where sides have different counts of messages, it is so that each is timed for
// long enough to be steady, and no longer.

func coreRows() []row {
	return []row{{
		name: "append-1", title: "Embedded relaxed append, 1 record a call", unit: perSecond, must: 4, goal: 10, rounds: 5,
		sides: []side{
			{reelName, appendRelaxed(openReelStore, 1_500_000, 1)},
			{pebbleName, appendRelaxed(openPebbleStore, 300_000, 1)},
		},
	}, {
		name: "append-100", title: "Embedded relaxed append, 100 a call", unit: perSecond, must: 4, goal: 12,
		sides: []side{
			{reelName, appendRelaxed(openReelStore, 4_000_000, 100)},
			{walName, appendRelaxed(openWAL, 800_000, 100)},
		},
	}, {
		name: "durable-1", title: "Embedded durable append, 1 writer", unit: perSecond, must: 0.9, goal: 1.5,
		sides: []side{
			{reelName, appendDurable(openReelStore, 1500, 1)},
			{walName, appendDurable(openWAL, 1500, 1)},
			{pebbleName, appendDurable(openPebbleStore, 1500, 1)},
		},
	}, {
		name: "durable-64", title: "Embedded durable append, 64 writers", unit: perSecond, must: 1.5, goal: 3, rounds: 5,
		sides: []side{
			{reelName, appendDurable(openReelStore, 50_000, 64)},
			{pebbleName, appendDurable(openPebbleStore, 30_000, 64)},
		},
	}, {
		name: "sustained", title: "Sustained durable append, 2 GB", unit: bytesPerSecond, must: 0.75, goal: 0.95,
		sizes: []int{1024, 100},
		sides: []side{{reelName, sustainReel}, {"pwrite + fdatasync", sustainFile}},
	}, {
		name: "consume", title: "Embedded batch consume, each acked", unit: perSecond, must: 75, goal: 180,
		sides: []side{
			{reelName, consumeReel(3_000_000, nil)},
			{"JetStream in-process", consumeJet(jetMode{asyncPersist: true, inProcess: true}, 200_000, 1)},
		},
	}, {
		name: "tcp-publish", title: "TCP publish, relaxed", unit: perSecond, must: 5, goal: 15,
		sides: []side{
			{reelName, publishReel(relaxed, 2_000_000, 1)},
			{"JetStream fast batch", publishJet(jetFastest, (*jet).publishFast, 200_000)},
		},
	}, {
		name: "tcp-durable", title: "TCP publish, durable", unit: perSecond, must: 50, goal: 150, rounds: 5,
		sides: []side{
			{reelName, publishReel(durable, 5_000_000, 1)},
			{"JetStream batches of 10,000", publishJet(jetMode{syncAlways: true}, atomicBatches(largestAtomicBatch), 100_000)},
		},
	}, {
		name: "tcp-consume", title: "TCP consume, each acked", unit: perSecond, must: 20, goal: 60,
		sides: []side{{reelName, consumeRemote(3_000_000, 1)}, {jetName, consumeJet(jetFastest, 200_000, 1)}},
	}, {
		name: "tcp-keys", title: "TCP KeyShared, 8 consumers, 10,000 keys", unit: perSecond, must: 5, goal: 20,
		sides: []side{
			{reelName, shareRemote(1_000_000, 8, 10_000)},
			{"JetStream, no key order", consumeJet(jetFastest, 200_000, 8)},
		},
	}, {
		name: "tcp-latency", title: "TCP latency p99, relaxed, 1,000 a second", unit: seconds, must: 1, goal: 1.0 / 2, rounds: 5,
		sides: []side{{reelName, latencyReel}, {jetName, latencyJet}},
	}, {
		name: "tcp-seek", title: "Seek to first new message", unit: seconds, must: 1.0 / 50, goal: 1.0 / 500,
		sides: []side{{reelName, rewindReel}, {jetName, rewindJet}},
	}, {
		name: "restart", title: "Restart after kill -9, 500 MB", unit: seconds, must: 1.0 / 5, goal: 1.0 / 20,
		sides: []side{{reelName, restartReel(0.01).run}, {jetName, restartJet.run}},
	}}
}

func peerRows() []row {
	return []row{{
		name: "consume-pebble", title: "Embedded acked consume, against a plain read", unit: perSecond, must: 3, rounds: 5,
		sides: []side{{reelName, consumeWarm(2_000_000)}, {pebbleName, readThrough(openPebbleStore, 2_000_000)}},
	}, {
		name: "consume-pebble-default", title: "Embedded acked consume, against a plain read with Pebble's default cache", unit: perSecond,
		sides: []side{{reelName, consumeWarm(2_000_000)}, {pebbleName, readThrough(openPebbleWithDefaultCache, 2_000_000)}},
	}, {
		name: "consume-wal", title: "Embedded acked consume, against a plain read", unit: perSecond,
		sides: []side{{reelName, consumeWarm(1_000_000)}, {walName, readThrough(openWAL, 1_000_000)}},
	}, {
		name: "seek-read", title: "Embedded read of one message by offset", unit: perSecond,
		sides: []side{
			{reelName, readAtRandom(openReelStore)},
			{walName, readAtRandom(openWAL)},
			{pebbleName, readAtRandom(openPebbleStore)},
		},
	}, {
		name: "seek-cursor", title: "Embedded durable seek, and one message", unit: seconds,
		sides: []side{{reelName, moveReelCursor}, {pebbleName, movePebbleCursor}},
	}, {
		name: "tcp-publish-async", title: "TCP publish, relaxed", unit: perSecond, must: 10,
		sides: []side{
			{reelName, publishReel(relaxed, 2_000_000, 1)},
			{"JetStream PublishAsync", publishJet(jetFastest, (*jet).publishAsync, 80_000)},
		},
	}, {
		name: "tcp-durable-default", title: "TCP publish, durable, within JetStream's default limits", unit: perSecond,
		sides: []side{
			{reelName, publishReel(durable, 2_000_000, 1)},
			{"JetStream batches of 1,000", publishJet(jetMode{syncAlways: true}, atomicBatches(1000), 30_000)},
			{"JetStream batches of 100", publishJet(jetMode{syncAlways: true}, atomicBatches(100), 10_000)},
		},
	}, {
		name: "restart-burst", title: "Restart after kill -9 in a burst of 500 MB", unit: seconds, rounds: 1,
		sides: []side{{reelName, restartReel(1).run}, {jetName, restartJet.run}},
	}, {
		name: "replicated", title: "TCP publish, durable, on three nodes", unit: perSecond, must: 10,
		sides: []side{
			{reelName, publishReelCluster},
			{"JetStream fast batch", publishJetCluster((*jet).publishFast, 100_000)},
			{"JetStream batches of 1,000", publishJetCluster(atomicBatches(1000), 60_000)},
		},
	}}
}

func loadRows() []row {
	return []row{{
		name: "topics", title: "TCP publish, relaxed, over many topics", unit: perSecond,
		sides: []side{
			{"1,000 topics", publishReel(relaxed, 2_000_000, 1000)},
			{"100 topics", publishReel(relaxed, 2_000_000, 100)},
			{"1 topic", publishReel(relaxed, 2_000_000, 1)},
		},
	}, {
		name: "topics-durable", title: "TCP publish, durable, over many topics", unit: perSecond,
		sides: []side{
			{"1,000 topics", publishReel(durable, 1_000_000, 1000)},
			{"100 topics", publishReel(durable, 1_000_000, 100)},
			{"1 topic", publishReel(durable, 1_000_000, 1)},
		},
	}, {
		name: "subscriptions", title: "TCP deliveries, over many subscriptions", unit: perSecond,
		sides: []side{
			{"100 subscriptions", consumeRemote(50_000, 100)},
			{"10 subscriptions", consumeRemote(500_000, 10)},
			{"1 subscription", consumeRemote(3_000_000, 1)},
		},
	}, {
		name: "seek-time", title: "Seek by time in a cold log, and one message", unit: seconds, sizes: []int{1024}, rounds: 1,
		sides: []side{{"10 GB", seekByTime(10e9)}, {"1 GB", seekByTime(1e9)}},
	}, {
		name: "cold-replay", title: "TCP latency p99 beside a cold replay", unit: seconds, sizes: []int{1024},
		sides: []side{{"replaying 2 GB", latencyBesideReplay}, {"alone", latencyReel}},
	}, {
		name: "roll-relaxed", title: "Embedded latency p99 across rolls, relaxed", unit: seconds, sizes: []int{1024},
		sides: []side{{"8 rolls", latencyAcrossRolls(relaxed, 8)}, {"none", latencyAcrossRolls(relaxed, 0)}},
	}, {
		name: "roll-durable", title: "Embedded latency p99 across rolls, durable", unit: seconds, sizes: []int{1024},
		sides: []side{{"8 rolls", latencyAcrossRolls(durable, 8)}, {"none", latencyAcrossRolls(durable, 0)}},
	}, {
		name: "pulsar-publish", title: "Publish through the Pulsar gateway, relaxed", unit: perSecond,
		sides: []side{{"Pulsar's Go client", publishPulsar}, {"Reel's client", publishReel(relaxed, 2_000_000, 1)}},
	}, {
		name: "pulsar-consume", title: "Consume through the Pulsar gateway, each acked", unit: perSecond,
		sides: []side{{"Pulsar's Go client", consumePulsar}, {"Reel's client", consumeRemote(3_000_000, 1)}},
	}}
}

// linear is the score of a tenfold row whose time grows with its work. The rate
// would be the same; the rest is an allowance for noise.
const linear = 0.8

func boundRows() []row {
	plain := side{"no lanes", consumeReel(1_000_000, nil)}
	return []row{{
		name: "lanes-unused", title: "Embedded consume of a topic without lanes", unit: perSecond, must: 0.97, rounds: 25,
		sides: []side{{"a lane set", consumeReel(2_000_000, holdCanary)}, {"none set", consumeReel(2_000_000, nil)}},
	}, {
		name: "lanes-held", title: "Base consume with 1M held in a lane", unit: perSecond, must: 0.5, rounds: 9,
		sides: []side{{"every other batch held", consumeBesideHeld(backlogBatch)}, plain},
	}, {
		name: "lanes-mixed", title: "Base consume with 1M held in a lane", unit: perSecond,
		sides: []side{{"every other record held", consumeBesideHeld(1)}, plain},
	}, {
		name: "holes", title: "Saved state for 1M ack holes", unit: byteCount, must: 2 << 20, sizes: []int{16}, rounds: 1,
		sides: []side{{reelName, savedHoles}},
	}, {
		name: "delayed", title: "Heap for 10M delayed messages", unit: byteCount, must: 64 << 20, sizes: []int{16}, rounds: 1,
		sides: []side{{reelName, delayedHeap}},
	}, {
		name: "descriptors", title: "Descriptors for 10,000 topics", unit: count, must: descriptorLimit, rounds: 1,
		sides: []side{{reelName, manyTopics}},
	}, {
		name: "tenfold-backlog", title: "Open and drain a backlog", unit: perSecond, must: linear,
		sides: []side{{"10M", growBacklog(10_000_000)}, {"1M", growBacklog(1_000_000)}},
	}, {
		name: "tenfold-holes", title: "Make, save, load and fill ack holes", unit: perSecond, must: linear, sizes: []int{16},
		sides: []side{{"1M", growHoles(1_000_000)}, {"100,000", growHoles(100_000)}},
	}, {
		name: "tenfold-shared", title: "Shared consumers", unit: perSecond, must: linear,
		sides: []side{{"1,000", growConsumers(1000, 0)}, {"100", growConsumers(100, 0)}},
	}, {
		name: "tenfold-keys", title: "KeyShared consumers, 10,000 keys", unit: perSecond, must: linear,
		sides: []side{{"1,000", growConsumers(1000, 10_000)}, {"100", growConsumers(100, 10_000)}},
	}}
}
