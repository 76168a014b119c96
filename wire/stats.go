package wire

import "time"

// TopicStats describe one log.
type TopicStats struct {
	Name      string       `json:"name"`
	Partition int          `json:"partition"`
	Options   TopicOptions `json:"options"`
	// Offsets and Bytes measure what is retained.
	Offsets Range `json:"offsets"`
	Bytes   int64 `json:"bytes"`
	// Delayed counts messages whose NotBefore is still to come.
	Delayed uint64 `json:"delayed"`
	// HeldBy is set while a limit would remove a segment but for a subscription.
	HeldBy *RetentionHold `json:"held_by,omitempty"`
	// Forms counts, since Open, the records appended to a Decaton topic in each form.
	Forms FormCounts `json:"forms,omitzero"`
}

// RetentionHold names the message that keeps a topic from being trimmed.
type RetentionHold struct {
	Subscription string `json:"subscription"`
	Offset       Offset `json:"offset"`
	// State is as in [OldestMessage], or "damaged" if the cursor cannot be read.
	State string `json:"state"`
}

// FormCounts has a count for each [Form].
type FormCounts struct {
	Native   uint64 `json:"native"`
	Envelope uint64 `json:"envelope"`
	Header   uint64 `json:"header"`
}

// Add adds n to the count for f.
func (c *FormCounts) Add(f Form, n uint64) {
	switch f {
	case FormEnvelope:
		c.Envelope += n
	case FormHeader:
		c.Header += n
	default:
		c.Native += n
	}
}

// SubscriptionStats count a subscription's unacked messages.
type SubscriptionStats struct {
	Epoch Epoch `json:"epoch"`
	// Backlog is Ready + InFlight + Delayed.
	Backlog uint64 `json:"backlog"`
	// Ready includes messages that are held for a lane or blocked by their key.
	Ready    uint64 `json:"ready"`
	InFlight uint64 `json:"in_flight"`
	// Delayed messages wait for their NotBefore, or for a retry.
	Delayed uint64 `json:"delayed"`
	// Limit names the limit that is holding up dispatch, if one is.
	Limit string `json:"limit,omitzero"`
}

// SubscriptionInfo is all that there is to say about a subscription on one
// partition, and should answer "why is it stuck?".
type SubscriptionInfo struct {
	Name      string `json:"name"`
	Partition int    `json:"partition"`
	// Incarnation is random, and differs after a subscription has been made anew
	// or restored from a backup. Epochs compare only within one.
	Incarnation uint64              `json:"incarnation,string"`
	Options     SubscriptionOptions `json:"options"`
	Paused      bool                `json:"paused"`
	SubscriptionStats
	// Floor is the lowest unacked offset, or the end of the log.
	Floor     Offset         `json:"floor"`
	Oldest    *OldestMessage `json:"oldest,omitempty"`
	Consumers []ConsumerInfo `json:"consumers,omitempty"`
	// Lanes has the base lane first. It is empty if no lane was ever in play.
	Lanes []LaneInfo `json:"lanes,omitempty"`
	// Blocked lists the few keys that hold back the most messages.
	Blocked []BlockedKey `json:"blocked,omitempty"`
	Totals  Totals       `json:"totals"`
	// Error is what last stopped a delivery or a move to the dead-letter topic.
	Error string `json:"error,omitzero"`
}

// OldestMessage is a subscription's lowest unacked message.
type OldestMessage struct {
	Offset Offset    `json:"offset"`
	Time   time.Time `json:"time,omitzero"`
	// State is "ready", "in flight", "delayed", "awaiting retry", "held" (for a
	// lane with no consumer) or "dead-lettering".
	State string `json:"state"`
	// Consumer holds it, if it is in flight.
	Consumer string `json:"consumer,omitzero"`
	Failures int    `json:"failures"`
}

// ConsumerInfo describes an attached consumer.
type ConsumerInfo struct {
	Name string `json:"name"`
	Lane string `json:"lane,omitzero"`
	// Role is "active", "standby", or "retired" if it only finishes what it holds.
	Role        string `json:"role"`
	Form        Form   `json:"form,omitzero"`
	InFlight    uint64 `json:"in_flight"`
	MaxInFlight int    `json:"max_in_flight"`
	// Oldest is the lowest offset that it holds, if InFlight is not zero.
	Oldest    Offset `json:"oldest"`
	Delivered uint64 `json:"delivered"`
}

// LaneInfo describes a lane. The base lane has no name.
type LaneInfo struct {
	Name string `json:"name"`
	// LaneOptions has the policy in force, wherever that was set.
	LaneOptions
	// State is "served", "held", "grace", "falling back", "promoted" or "retired".
	State string `json:"state"`
	// Disposal is what becomes of the messages of a retired lane.
	Disposal  Disposal `json:"disposal,omitzero"`
	Consumers int      `json:"consumers"`
	// Backlog counts ready and in-flight messages. Delayed ones join when due.
	Backlog  uint64 `json:"backlog"`
	InFlight uint64 `json:"in_flight"`
	// Fallbacks counts, since Open, its deliveries to base consumers.
	Fallbacks uint64 `json:"fallbacks"`
}

// BlockedKey is a key whose messages wait for an earlier one.
type BlockedKey struct {
	Key  []byte `json:"key_base64"`
	Lane string `json:"lane,omitzero"`
	// Offset is the message in the way, and Holder the consumer that has it, if any.
	Offset  Offset `json:"offset"`
	Holder  string `json:"holder,omitzero"`
	Waiting int    `json:"waiting"`
}

// Totals count messages since the engine was opened.
type Totals struct {
	Delivered uint64 `json:"delivered"`
	Acked     uint64 `json:"acked"`
	// Failed attempts are nacks, timeouts and what lost consumers held.
	Failed       uint64 `json:"failed"`
	DeadLettered uint64 `json:"dead_lettered"`
	// Skipped messages were acked unseen, as by a filter.
	Skipped uint64 `json:"skipped"`
	Evicted uint64 `json:"evicted"`
	// Stale counts the acks and nacks that were refused for their epoch.
	Stale uint64 `json:"stale"`
}
