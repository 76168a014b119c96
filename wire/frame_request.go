package wire

import "slices"

// Op names what a [Request] asks for. A broker refuses one that it does not know.
type Op string

// These open a stream, or read. They go to the leader of one partition.
// docs/protocol.md gives the fields that each reads, and its answer.
const (
	OpPublish Op = "publish"
	OpAttach  Op = "attach"
	OpRead    Op = "read"
	OpResolve Op = "resolve"
	// OpLastSequence asks how far a producer has got.
	OpLastSequence Op = "last-sequence"
	// OpSyncSubscription makes earlier acks, nacks and hand-overs durable.
	OpSyncSubscription Op = "subscription.sync"
)

// These go to any node. docs/protocol.md gives the fields that each reads, and its answer.
const (
	OpSync   Op = "sync"
	OpBackup Op = "backup"

	OpListTopics     Op = "topic.list"
	OpOpenTopic      Op = "topic.open"
	OpTopicMap       Op = "topic.map"
	OpGrowTopic      Op = "topic.grow"
	OpTopicOptions   Op = "topic.options"
	OpConfigureTopic Op = "topic.configure"
	OpTopicStats     Op = "topic.stats"
	OpDeleteTopic    Op = "topic.delete"

	OpListSubscriptions     Op = "subscription.list"
	OpSubscribe             Op = "subscription.open"
	OpConfigureSubscription Op = "subscription.configure"
	OpDeleteSubscription    Op = "subscription.delete"
	OpSubscriptionStats     Op = "subscription.stats"
	OpDescribe              Op = "subscription.describe"
	OpPause                 Op = "subscription.pause"
	OpResume                Op = "subscription.resume"
	OpSeek                  Op = "subscription.seek"
	OpHistory               Op = "subscription.history"
	OpSkip                  Op = "subscription.skip"
	OpRedrive               Op = "subscription.redrive"

	OpSetLane     Op = "lane.set"
	OpPromoteLane Op = "lane.promote"
	OpRetireLane  Op = "lane.retire"

	OpMove          Op = "topic.move"
	OpClusterStatus Op = "cluster.status"
	OpAddNode       Op = "cluster.add"
	OpRemoveNode    Op = "cluster.remove"
	OpFinalize      Op = "cluster.finalize"
)

// Request is the body of a FrameRequest. Each [Op] reads only the fields that it needs.
type Request struct {
	Op Op `json:"op"`
	// Requires names features without which the request must be refused. It lets
	// a broker refuse, by name, what it has never heard of.
	Requires []Feature `json:"requires,omitempty"`

	Topic string `json:"topic,omitzero"`
	// Partition narrows the request to one partition.
	Partition    *int   `json:"partition,omitempty"`
	Subscription string `json:"subscription,omitzero"`
	Lane         string `json:"lane,omitzero"`
	Producer     string `json:"producer,omitzero"`
	// MapEpoch is that of the map by which the request was routed.
	MapEpoch uint64 `json:"map_epoch,omitzero"`

	Layout              Layout              `json:"layout,omitzero"`
	TopicOptions        TopicOptions        `json:"topic_options,omitzero"`
	SubscriptionOptions SubscriptionOptions `json:"subscription_options,omitzero"`
	LaneOptions         LaneOptions         `json:"lane_options,omitzero"`
	Disposal            Disposal            `json:"disposal,omitzero"`
	Seek                SeekOptions         `json:"seek,omitzero"`
	Position            Position            `json:"position,omitzero"`
	Range               Range               `json:"range,omitzero"`
	Path                string              `json:"path,omitzero"`
	Node                Node                `json:"node,omitzero"`
	Features            []Feature           `json:"features,omitempty"`
	Session             Session             `json:"session,omitzero"`
	Attach              Attach              `json:"attach,omitzero"`
}

// Session ties together the streams that one producer or consumer opens on a
// partition, one connection after another. A later turn ends an earlier one.
type Session struct {
	// ID is random. Zero stands for no session.
	ID   uint64 `json:"id,string"`
	Turn uint32 `json:"turn"`
}

// Attach describes a consumer to its broker. Most fields are those of [ConsumerOptions].
type Attach struct {
	Name             string `json:"name,omitzero"`
	MaxInFlight      int    `json:"max_in_flight,omitzero"`
	MaxInFlightBytes int    `json:"max_in_flight_bytes,omitzero"`
	Priority         int    `json:"priority,omitzero"`
	Form             Form   `json:"form,omitzero"`
	// Window is the permits that each attachment and each epoch start with.
	Window int `json:"window"`
	// Last is where a returning consumer left off.
	Last Place `json:"last,omitzero"`
}

// Place is where a consumer stands in the life of its subscription.
type Place struct {
	Incarnation uint64   `json:"incarnation,omitzero,string"`
	Epoch       Epoch    `json:"epoch,omitzero"`
	Standing    Standing `json:"standing,omitzero,string"`
}

// Needs returns the features that r cannot do without: those that it names, and
// those that its fields use.
func (r *Request) Needs() []Feature {
	needs := slices.Clone(r.Requires)
	need := func(f Feature, used bool) {
		if used && !slices.Contains(needs, f) {
			needs = append(needs, f)
		}
	}
	t, s := &r.TopicOptions, &r.SubscriptionOptions
	need(FeatureLanes, r.Lane != "" || t.LanePolicy != 0 || s.LanePolicy != 0 || s.LaneGrace != 0)
	need(FeatureFilters, r.LaneOptions.Filter != "")
	need(FeatureDecaton, t.Format == Decaton || r.Attach.Form != FormNative)
	return needs
}

// Reply is the body of a FrameReply. Each [Op] sets only the fields that it needs.
type Reply struct {
	// Fault is why the partitions that have no result here have none.
	Fault *Fault `json:"fault,omitempty"`

	Names         []string           `json:"names,omitempty"`
	Map           *TopicMap          `json:"map,omitempty"`
	TopicOptions  TopicOptions       `json:"topic_options,omitzero"`
	TopicStats    []TopicStats       `json:"topic_stats,omitempty"`
	Stats         SubscriptionStats  `json:"stats,omitzero"`
	Subscriptions []SubscriptionInfo `json:"subscriptions,omitempty"`
	Seeks         []SeekResult       `json:"seeks,omitempty"`
	History       [][]SeekRecord     `json:"history,omitempty"`
	Offset        Offset             `json:"offset,omitzero"`
	Sequence      *uint64            `json:"sequence,omitempty"`
	Count         int                `json:"count,omitzero"`
	Cluster       *ClusterStatus     `json:"cluster,omitempty"`
	Attached      Attached           `json:"attached,omitzero"`
}

// Attached answers an [OpAttach].
type Attached struct {
	Place
	// Notify says that reset-notify is in use. If the epoch or the incarnation is
	// not the one that the consumer presented, a FrameReset then follows.
	Notify bool `json:"notify,omitzero"`
}

// Notice is the body of a FrameNotice. A client ignores one in which it knows no field.
type Notice struct {
	// Features replaces those that the broker offered.
	Features *FeatureSet `json:"features,omitempty"`
	// Map is the new map of a topic on which the connection has a stream.
	Map *TopicMap `json:"map,omitempty"`
	// Draining asks the client to finish with this connection.
	Draining bool `json:"draining,omitzero"`

	// The rest are for a consuming stream. Evicted messages were removed unacked.
	Evicted *Range `json:"evicted,omitempty"`
	// Stalled is why nothing more can be delivered, until the next delivery, the
	// next reset, or a notice that says Resumed.
	Stalled *Fault `json:"stalled,omitempty"`
	Resumed bool   `json:"resumed,omitzero"`
}
