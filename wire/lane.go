package wire

// LanePolicy says who gets a lane's messages while it has no consumers. The
// zero LanePolicy means "not specified", and in the end stands for Fallback.
type LanePolicy uint8

const (
	// Fallback gives them to base consumers if the lane never had its own, or has
	// had none for a grace period.
	Fallback LanePolicy = iota + 1
	// Hold keeps them for the lane's own consumers, however long that takes.
	Hold
)

var policyNames = []string{"", "fallback", "hold"}

// String returns what MarshalText does.
func (p LanePolicy) String() string { return enumName(policyNames, p) }

// MarshalText returns "fallback" or "hold".
func (p LanePolicy) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText reads what MarshalText writes.
func (p *LanePolicy) UnmarshalText(text []byte) error {
	return parseEnum(p, "lane policy", policyNames, text)
}

// LaneOptions are stored with a subscription, for one lane.
type LaneOptions struct {
	// Policy is the subscription's by default. The base lane has none.
	Policy LanePolicy `json:"policy,omitzero"`
	// Filter selects messages by their headers, in the language of [ParseFilter].
	// The rest are acked unseen. A lane with none uses the base lane's.
	Filter string `json:"filter,omitzero"`
}

// Validate returns an error if the policy or the filter is malformed.
func (o LaneOptions) Validate() error {
	if o.Filter != "" {
		if _, err := ParseFilter(o.Filter); err != nil {
			return err
		}
	}
	return checkEnum("lane policy", policyNames, o.Policy)
}

// Disposal says what becomes of a retired lane's messages.
type Disposal uint8

const (
	// ToBase gives them to base consumers.
	ToBase Disposal = iota
	// ToDeadLetter moves them to the dead-letter topic.
	ToDeadLetter
	// Discard acks them unseen.
	Discard
)

var disposalNames = []string{"base", "dead-letter", "discard"}

// String returns what MarshalText does.
func (d Disposal) String() string { return enumName(disposalNames, d) }

// MarshalText returns "base", "dead-letter" or "discard".
func (d Disposal) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// UnmarshalText reads what MarshalText writes.
func (d *Disposal) UnmarshalText(text []byte) error {
	return parseEnum(d, "disposal", disposalNames, text)
}

// Standing records whether a consumer serves its own lane, has been promoted to the
// base lane, or is retired, and as of which promotion or retirement. A consumer
// that reconnects presents it, and so keeps its role. The value is opaque, and zero
// for a new consumer.
type Standing uint64
