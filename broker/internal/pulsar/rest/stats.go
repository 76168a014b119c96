package rest

import (
	"errors"
	"slices"

	"github.com/reel/reel/broker/internal/pulsar/registry"
	"github.com/reel/reel/wire"
)

// Client describes the connection of a producer or a consumer.
type Client struct {
	Address    string            `json:"address,omitzero"`
	Version    string            `json:"clientVersion,omitzero"`
	Since      string            `json:"connectedSince,omitzero"`
	Properties map[string]string `json:"metadata,omitzero"`
}

// Producer describes an attached producer.
type Producer struct {
	Client
	ID     uint64 `json:"producerId"`
	Name   string `json:"producerName"`
	Access string `json:"accessMode"`
}

// Consumer describes an attached consumer.
type Consumer struct {
	Client
	Name    string `json:"consumerName"`
	Permits int    `json:"availablePermits"`

	Subscription           string            `json:"-"`
	SubscriptionProperties map[string]string `json:"-"`
}

// The statistics leave out what Reel does not count, such as rates.
type (
	topicStats struct {
		In            uint64                        `json:"msgInCounter"`
		Out           uint64                        `json:"msgOutCounter"`
		Bytes         int64                         `json:"storageSize"`
		BacklogBytes  int64                         `json:"backlogSize"`
		Producers     []Producer                    `json:"publishers"`
		Subscriptions map[string]*subscriptionStats `json:"subscriptions"`
	}
	subscriptionStats struct {
		Type         string            `json:"type"`
		Durable      bool              `json:"isDurable"`
		Active       string            `json:"activeConsumerName,omitzero"`
		Backlog      uint64            `json:"msgBacklog"`
		BacklogDue   uint64            `json:"msgBacklogNoDelayed"`
		BacklogBytes int64             `json:"backlogSize"`
		Delayed      uint64            `json:"msgDelayed"`
		Unacked      uint64            `json:"unackedMessages"`
		Out          uint64            `json:"msgOutCounter"`
		Consumers    []consumerStats   `json:"consumers"`
		Properties   map[string]string `json:"subscriptionProperties,omitempty"`
	}
	consumerStats struct {
		Consumer
		Unacked uint64 `json:"unackedMessages"`
		Out     uint64 `json:"msgOutCounter"`
	}
)

func newTopicStats() *topicStats {
	return &topicStats{Producers: []Producer{}, Subscriptions: make(map[string]*subscriptionStats)}
}

func (t *topicStats) addLog(log wire.TopicStats, producers []Producer) {
	t.In, t.Bytes = t.In+uint64(log.Offsets.End), t.Bytes+log.Bytes
	t.Producers = append(t.Producers, producers...)
}

func (t *topicStats) addSubscription(log wire.TopicStats, info wire.SubscriptionInfo, attached []Consumer) {
	s := t.Subscriptions[info.Name]
	if s == nil {
		s = &subscriptionStats{Type: registry.TypeOf(info.Options.Mode).String(), Durable: !info.Options.Transient, Consumers: []consumerStats{}}
		t.Subscriptions[info.Name] = s
	}
	s.Backlog += info.Backlog
	s.BacklogDue += info.Backlog - info.Delayed
	s.BacklogBytes += registry.BacklogBytes(log, info.Backlog)
	s.Delayed += info.Delayed
	s.Unacked += info.InFlight
	s.Out += info.Totals.Delivered
	t.Out, t.BacklogBytes = t.Out+info.Totals.Delivered, max(t.BacklogBytes, s.BacklogBytes)

	// The engine knows native consumers, and only the gateway its own standbys.
	ours := slices.DeleteFunc(slices.Clone(attached), func(c Consumer) bool { return c.Subscription != info.Name })
	for _, c := range ours {
		if len(s.Properties) == 0 {
			s.Properties = c.SubscriptionProperties
		}
	}
	single := info.Options.Mode == wire.Exclusive || info.Options.Mode == wire.Failover
	for _, c := range info.Consumers {
		about := Consumer{Name: c.Name}
		if i := slices.IndexFunc(ours, func(ours Consumer) bool { return ours.Name == c.Name }); i >= 0 {
			about = ours[i]
			ours = slices.Delete(ours, i, i+1)
		}
		if single && c.Role == "active" && c.Lane == "" {
			s.Active = c.Name
		}
		s.Consumers = append(s.Consumers, consumerStats{about, c.InFlight, c.Delivered})
	}
	for _, c := range ours {
		s.Consumers = append(s.Consumers, consumerStats{Consumer: c})
	}
}

func (t *topicStats) hasClients() bool {
	for _, s := range t.Subscriptions {
		if len(s.Consumers) > 0 {
			return true
		}
	}
	return len(t.Producers) > 0
}

// collectStats describes what the path names, in sum and by partition.
func (r *request) collectStats() (total *topicStats, each map[int]*topicStats, err error) {
	logs, err := r.catalog.TopicStats(r.ctx, r.address.Topic)
	if err != nil {
		return nil, nil, err
	}
	names, err := r.catalog.Subscriptions(r.ctx, r.address.Topic)
	if err != nil {
		return nil, nil, err
	}
	infos := make(map[int][]wire.SubscriptionInfo)
	for _, name := range names {
		// A subscription need not be on every partition.
		some, err := r.catalog.Describe(r.ctx, r.target(name))
		if err != nil && !errors.Is(err, wire.ErrNotFound) {
			return nil, nil, err
		}
		for _, info := range some {
			infos[info.Partition] = append(infos[info.Partition], info)
		}
	}
	total, each = newTopicStats(), make(map[int]*topicStats)
	for _, log := range logs {
		if r.address.OfPartition && log.Partition != r.address.Partition {
			continue
		}
		producers, consumers := r.clients.Attached(registry.Address{Topic: r.address.Topic, Partition: log.Partition})
		each[log.Partition] = newTopicStats()
		for _, t := range []*topicStats{total, each[log.Partition]} {
			t.addLog(log, producers)
			for _, info := range infos[log.Partition] {
				t.addSubscription(log, info, consumers)
			}
		}
	}
	return total, each, nil
}

func (r *request) stats() error {
	total, _, err := r.collectStats()
	if err != nil {
		return err
	}
	return r.reply(total)
}

func (r *request) partitionedStats() error {
	if err := r.needKind(true); err != nil {
		return err
	}
	total, each, err := r.collectStats()
	if err != nil {
		return err
	}
	named := make(map[string]*topicStats)
	if r.URL.Query().Get("perPartition") != "false" {
		for i, t := range each {
			named[registry.PartitionName(r.address.Topic, i)] = t
		}
	}
	return r.reply(struct {
		*topicStats
		Metadata   partitionCount         `json:"metadata"`
		Partitions map[string]*topicStats `json:"partitions"`
	}{total, partitionCount{len(each)}, named})
}
