package engine

import (
	"time"

	"github.com/reel/reel/wire"
)

// These types are shared with package client. Package wire documents them in full.
type (
	// Offset is a message's place in its log.
	Offset = wire.Offset
	// Epoch counts a subscription's seeks.
	Epoch = wire.Epoch
	// Range is a half-open range of offsets.
	Range = wire.Range
	// Position is a place in a log.
	Position = wire.Position
	// Record is what a producer appends.
	Record = wire.Record
	// Header is a named value beside a record's payload.
	Header = wire.Header
	// Metadata is stored in a record's header.
	Metadata = wire.Metadata
	// Message is a stored record.
	Message = wire.Message
	// Receipt names one delivery of one message.
	Receipt = wire.Receipt
	// Buffer is the reusable memory of a batch receive.
	Buffer = wire.Buffer
	// Mode says how consumers share messages.
	Mode = wire.Mode
	// Format says what a topic's records hold.
	Format = wire.Format
	// Form is a way for a Decaton record to carry its metadata.
	Form = wire.Form
	// Compression is a way to compress a batch.
	Compression = wire.Compression
	// TopicOptions are stored with a topic.
	TopicOptions = wire.TopicOptions
	// SubscriptionOptions are stored with a subscription.
	SubscriptionOptions = wire.SubscriptionOptions
	// ConsumerOptions last for one consumer.
	ConsumerOptions = wire.ConsumerOptions
	// AppendOptions apply to one append.
	AppendOptions = wire.AppendOptions
	// Appended is the outcome of an append.
	Appended = wire.Appended
	// LaneOptions are stored for one lane.
	LaneOptions = wire.LaneOptions
	// LanePolicy says who gets the messages of a lane with no consumers.
	LanePolicy = wire.LanePolicy
	// Disposal says what becomes of a retired lane's messages.
	Disposal = wire.Disposal
	// Standing is a consumer's place in the history of lanes.
	Standing = wire.Standing
	// SeekOptions describe a seek in full.
	SeekOptions = wire.SeekOptions
	// SeekResult is the outcome of a seek.
	SeekResult = wire.SeekResult
	// SeekRecord is an entry in the history of seeks.
	SeekRecord = wire.SeekRecord
	// Reset tells a consumer of a seek.
	Reset = wire.Reset
	// Delivery is a group of encoded messages for a Sink.
	Delivery = wire.Delivery
	// Span is a range of messages on one attempt.
	Span = wire.Span
	// Pass tells one delivery of an offset from the next.
	Pass = wire.Pass
	// TopicStats describe a topic.
	TopicStats = wire.TopicStats
	// SubscriptionStats count a subscription's unacked messages.
	SubscriptionStats = wire.SubscriptionStats
	// SubscriptionInfo describes a subscription in full.
	SubscriptionInfo = wire.SubscriptionInfo
	// ConsumerInfo describes an attached consumer.
	ConsumerInfo = wire.ConsumerInfo
	// LaneInfo describes a lane.
	LaneInfo = wire.LaneInfo
	// OldestMessage is a subscription's lowest unacked message.
	OldestMessage = wire.OldestMessage
	// BlockedKey is a key whose messages wait for an earlier one.
	BlockedKey = wire.BlockedKey
	// Totals count messages since the engine was opened.
	Totals = wire.Totals
	// RetentionHold names the message that keeps a topic from being trimmed.
	RetentionHold = wire.RetentionHold
	// FormCounts has a count for each Form.
	FormCounts = wire.FormCounts
	// DamageError reports messages that cannot be read.
	DamageError = wire.DamageError
	// EvictionError reports messages lost to a size limit.
	EvictionError = wire.EvictionError
)

// The modes of a subscription.
const (
	Exclusive = wire.Exclusive
	Failover  = wire.Failover
	Shared    = wire.Shared
	KeyShared = wire.KeyShared
)

// The policies of a lane.
const (
	Fallback = wire.Fallback
	Hold     = wire.Hold
)

// The disposals of a retired lane's messages.
const (
	ToBase       = wire.ToBase
	ToDeadLetter = wire.ToDeadLetter
	Discard      = wire.Discard
)

// The compressions of a batch.
const (
	Uncompressed = wire.Uncompressed
	Zstd         = wire.Zstd
	S2           = wire.S2
)

// The Decaton format, and its forms.
const (
	Decaton      = wire.Decaton
	FormNative   = wire.FormNative
	FormEnvelope = wire.FormEnvelope
	FormHeader   = wire.FormHeader
)

// Values with a special meaning.
const (
	Unlimited     = wire.Unlimited
	UnknownOffset = wire.UnknownOffset
	AnyPass       = wire.AnyPass
)

// Errors are wrapped with their details, so test for them with [errors.Is].
var (
	ErrClosed         = wire.ErrClosed
	ErrLocked         = wire.ErrLocked
	ErrStaleEpoch     = wire.ErrStaleEpoch
	ErrOutOfRange     = wire.ErrOutOfRange
	ErrTooLarge       = wire.ErrTooLarge
	ErrFull           = wire.ErrFull
	ErrBusy           = wire.ErrBusy
	ErrConflict       = wire.ErrConflict
	ErrNotFound       = wire.ErrNotFound
	ErrCorrupt        = wire.ErrCorrupt
	ErrFailed         = wire.ErrFailed
	ErrUnknownOutcome = wire.ErrUnknownOutcome
	ErrInvalid        = wire.ErrInvalid
	ErrUnsupported    = wire.ErrUnsupported
)

// Earliest is the oldest message that a log still holds. It is the zero Position.
func Earliest() Position { return wire.Earliest() }

// Latest is the end of a log, where the next message will go.
func Latest() Position { return wire.Latest() }

// AtOffset is the message at o. The end of the log is in range too.
func AtOffset(o Offset) Position { return wire.AtOffset(o) }

// AtTime is the first message appended at or after t, else the end of the log.
func AtTime(t time.Time) Position { return wire.AtTime(t) }
