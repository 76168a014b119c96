package admin

import (
	"context"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/reel/reel/broker/internal/auth"
	"github.com/reel/reel/broker/internal/catalog"
	"github.com/reel/reel/broker/internal/listener"
	"github.com/reel/reel/engine"
	"github.com/reel/reel/wire"
)

// metric is a family of series.
type metric struct {
	desc *prometheus.Desc
	kind prometheus.ValueType
}

func gauge(name, help string, labels ...string) metric {
	return metric{prometheus.NewDesc("reel_"+name, help, labels, nil), prometheus.GaugeValue}
}

func counter(name, help string, labels ...string) metric {
	return metric{prometheus.NewDesc("reel_"+name+"_total", help, labels, nil), prometheus.CounterValue}
}

func with(labels []string, more ...string) []string { return slices.Concat(labels, more) }

var (
	perPartition    = []string{"topic", "partition"}
	perSubscription = with(perPartition, "subscription")
	perLane         = with(perSubscription, "lane")

	healthy        = gauge("healthy", "1 while this node can serve.")
	mapEpoch       = gauge("map_epoch", "The epoch of the partition map.")
	partitions     = gauge("cluster_partitions", "The whole cluster's partitions, by whether this node knows of a leader.", "state")
	unhealthy      = gauge("cluster_unhealthy_replicas", "This node's replicas that are not whole, caught up and voting.", "state")
	repairs        = counter("cluster_repairs", "Ranges mended from peers, replicas replaced, and reloads after disk errors, on this node.", "kind")
	scrubbed       = counter("cluster_scrubbed_bytes", "Bytes that this node's scrub has read.")
	connsOpen      = gauge("connections", "Open connections.", "protocol")
	connsAccepted  = counter("connections_accepted", "Connections accepted.", "protocol")
	connsRefused   = counter("connections_refused", "Connections refused at the limit.", "protocol")
	topicAppended  = counter("topic_messages", "Messages ever appended: the next offset.", perPartition...)
	topicRetained  = gauge("topic_retained_messages", "Messages in the log.", perPartition...)
	topicBytes     = gauge("topic_retained_bytes", "The size of the log.", perPartition...)
	topicDelayed   = gauge("topic_delayed_messages", "Messages that are not due yet.", perPartition...)
	topicHeld      = gauge("topic_retention_held", "1 while a subscription keeps a limit from removing a segment.", perPartition...)
	topicForms     = counter("topic_decaton_records", "Records appended to a Decaton topic, by form.", with(perPartition, "form")...)
	subEpoch       = gauge("subscription_epoch", "One more than the number of seeks.", perSubscription...)
	subPaused      = gauge("subscription_paused", "1 while an operator has paused it.", perSubscription...)
	subBacklog     = gauge("subscription_backlog_messages", "Unacked messages, by state.", with(perSubscription, "state")...)
	subOldest      = gauge("subscription_oldest_unacked_seconds", "The age of the lowest unacked message.", perSubscription...)
	subConsumers   = gauge("subscription_consumers", "Attached consumers, by the Decaton form that they ask for.", with(perSubscription, "form")...)
	subEvents      = counter("subscription_messages", "Messages by what happened to them.", with(perSubscription, "event")...)
	subStale       = counter("subscription_stale_acks", "Acks and nacks refused because they were from before a seek.", perSubscription...)
	laneBacklog    = gauge("lane_backlog_messages", "Ready and in-flight messages of a lane.", perLane...)
	laneConsumers  = gauge("lane_consumers", "Consumers that serve a lane.", perLane...)
	laneFallbacks  = counter("lane_fallbacks", "Deliveries of a lane's messages to base consumers.", perLane...)
	unreadableSubs = gauge("topic_unreadable_subscriptions", "Subscriptions that could not be described.", perPartition...)
)

type metrics struct {
	catalog     *catalog.Catalog
	connections map[string]func() listener.Stats
	process     *prometheus.Registry
	scrapeSlot  chan struct{} // one scrape gathers at a time, which bounds their memory
}

func newMetrics(c *catalog.Catalog, connections map[string]func() listener.Stats) *metrics {
	m := &metrics{c, connections, prometheus.NewRegistry(), make(chan struct{}, 1)}
	m.process.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return m
}

// ServeHTTP reports on the partitions that this node leads, as far as the caller
// may consume them. Nothing is counted on the data path for its sake.
func (m *metrics) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	ctx := r.Context()
	registry := prometheus.NewRegistry()
	registry.MustRegister(unchecked(func(out chan<- prometheus.Metric) {
		select {
		case m.scrapeSlot <- struct{}{}:
			defer func() { <-m.scrapeSlot }()
			m.collect(ctx, out)
		case <-ctx.Done():
		}
	}))
	// Labels are users' text. A series with an invalid one must not fail the whole scrape.
	o := promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError}
	promhttp.HandlerFor(prometheus.Gatherers{m.process, registry}, o).ServeHTTP(w, r)
}

// unchecked is a collector that does not declare its series beforehand.
type unchecked func(chan<- prometheus.Metric)

func (unchecked) Describe(chan<- *prometheus.Desc)       {}
func (f unchecked) Collect(out chan<- prometheus.Metric) { f(out) }

// scrape is where the samples for one request go.
type scrape chan<- prometheus.Metric

func put[N ~int | ~int64 | ~uint64 | ~float64](s scrape, m metric, value N, labels ...string) {
	sample, err := prometheus.NewConstMetric(m.desc, m.kind, float64(value), labels...)
	if err != nil {
		sample = prometheus.NewInvalidMetric(m.desc, err)
	}
	s <- sample
}

func boolToInt(b bool) int {
	if b {
		return 1
	}
	return 0
}

func (m *metrics) collect(ctx context.Context, s scrape) {
	put(s, healthy, boolToInt(m.catalog.Health() == nil))
	put(s, mapEpoch, m.catalog.Epoch())
	for protocol, count := range m.connections {
		stats := count()
		put(s, connsOpen, stats.Open, protocol)
		put(s, connsAccepted, stats.Accepted, protocol)
		put(s, connsRefused, stats.Refused, protocol)
	}
	if len(m.catalog.Nodes()) > 0 {
		s.cluster(m.catalog)
	}
	who := auth.FromContext(ctx)
	for p, t := range m.catalog.LedPartitions(ctx) {
		if catalog.Allows(who, wire.OpTopicStats, p.Topic) {
			s.partition(ctx, t, p.Topic, strconv.Itoa(p.Number))
		}
	}
}

func (s scrape) cluster(c *catalog.Catalog) {
	all, leaderless := 0, 0
	for _, topic := range c.Topics() {
		m, _ := c.KnownMap(topic)
		for _, p := range m.Partitions {
			all, leaderless = all+1, leaderless+boolToInt(p.Leader.Name == "")
		}
	}
	put(s, partitions, all-leaderless, "served")
	put(s, partitions, leaderless, "leaderless")
	done, problems := c.Repairs()
	for state, n := range problems {
		put(s, unhealthy, n, state)
	}
	put(s, repairs, done.Ranges, "range")
	put(s, repairs, done.Replicas, "replica")
	put(s, repairs, done.Reloads, "reload")
	put(s, scrubbed, done.ScrubbedBytes)
}

func (s scrape) partition(ctx context.Context, t *engine.Topic, labels ...string) {
	stats := t.Stats()
	put(s, topicAppended, stats.Offsets.End, labels...)
	put(s, topicRetained, stats.Offsets.Len(), labels...)
	put(s, topicBytes, stats.Bytes, labels...)
	put(s, topicDelayed, stats.Delayed, labels...)
	put(s, topicHeld, boolToInt(stats.HeldBy != nil), labels...)
	if stats.Options.Format == wire.Decaton {
		s.forms(topicForms, stats.Forms, labels)
	}
	unreadable := 0
	for _, name := range t.Subscriptions() {
		var info wire.SubscriptionInfo
		sub, err := t.LookupSubscription(ctx, name)
		if err == nil {
			info, err = sub.Describe(ctx)
		}
		if err != nil {
			unreadable++
		} else if !info.Options.Transient { // their names are made up, and would fill the series database
			s.subscription(&info, with(labels, name)...)
		}
	}
	put(s, unreadableSubs, unreadable, labels...)
}

func (s scrape) forms(m metric, n wire.FormCounts, labels []string) {
	put(s, m, n.Native, with(labels, "native")...)
	put(s, m, n.Envelope, with(labels, "envelope")...)
	put(s, m, n.Header, with(labels, "header")...)
}

func (s scrape) subscription(info *wire.SubscriptionInfo, labels ...string) {
	put(s, subEpoch, info.Epoch, labels...)
	put(s, subPaused, boolToInt(info.Paused), labels...)
	put(s, subBacklog, info.Ready, with(labels, "ready")...)
	put(s, subBacklog, info.InFlight, with(labels, "in_flight")...)
	put(s, subBacklog, info.Delayed, with(labels, "delayed")...)
	var age time.Duration
	if info.Oldest != nil && !info.Oldest.Time.IsZero() {
		age = time.Since(info.Oldest.Time)
	}
	put(s, subOldest, age.Seconds(), labels...)

	var consumers wire.FormCounts
	for _, c := range info.Consumers {
		consumers.Add(c.Form, 1)
	}
	s.forms(subConsumers, consumers, labels)

	n := info.Totals
	for event, count := range map[string]uint64{
		"delivered": n.Delivered, "acked": n.Acked, "failed": n.Failed,
		"dead_lettered": n.DeadLettered, "skipped": n.Skipped, "evicted": n.Evicted,
	} {
		put(s, subEvents, count, with(labels, event)...)
	}
	put(s, subStale, n.Stale, labels...)

	for _, lane := range info.Lanes {
		labels := with(labels, lane.Name)
		put(s, laneBacklog, lane.Backlog, labels...)
		put(s, laneConsumers, lane.Consumers, labels...)
		put(s, laneFallbacks, lane.Fallbacks, labels...)
	}
}
