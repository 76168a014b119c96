package client

import (
	"time"

	"github.com/reel/reel/wire"
)

// These types are the engine's too. Package wire describes them.
type (
	Offset   = wire.Offset
	Epoch    = wire.Epoch
	Range    = wire.Range
	Position = wire.Position
	Record   = wire.Record
	Header   = wire.Header
	Metadata = wire.Metadata
	Message  = wire.Message
	Receipt  = wire.Receipt
	Buffer   = wire.Buffer

	TopicOptions        = wire.TopicOptions
	SubscriptionOptions = wire.SubscriptionOptions
	ConsumerOptions     = wire.ConsumerOptions
	AppendOptions       = wire.AppendOptions
	LaneOptions         = wire.LaneOptions
	SeekOptions         = wire.SeekOptions
	Mode                = wire.Mode
	Format              = wire.Format
	Form                = wire.Form
	Compression         = wire.Compression
	LanePolicy          = wire.LanePolicy
	Disposal            = wire.Disposal

	Appended          = wire.Appended
	Reset             = wire.Reset
	SeekResult        = wire.SeekResult
	SeekRecord        = wire.SeekRecord
	TopicStats        = wire.TopicStats
	RetentionHold     = wire.RetentionHold
	FormCounts        = wire.FormCounts
	SubscriptionStats = wire.SubscriptionStats
	SubscriptionInfo  = wire.SubscriptionInfo
	OldestMessage     = wire.OldestMessage
	ConsumerInfo      = wire.ConsumerInfo
	LaneInfo          = wire.LaneInfo
	BlockedKey        = wire.BlockedKey
	Totals            = wire.Totals
	DamageError       = wire.DamageError
	EvictionError     = wire.EvictionError
)

// These types have to do with brokers. Package wire describes them.
type (
	Feature        = wire.Feature
	Layout         = wire.Layout
	TopicMap       = wire.TopicMap
	Placement      = wire.Placement
	Node           = wire.Node
	NotLeaderError = wire.NotLeaderError
)

// Package wire describes these constants.
const (
	Exclusive = wire.Exclusive
	Failover  = wire.Failover
	Shared    = wire.Shared
	KeyShared = wire.KeyShared

	Fallback = wire.Fallback
	Hold     = wire.Hold

	ToBase       = wire.ToBase
	ToDeadLetter = wire.ToDeadLetter
	Discard      = wire.Discard

	Decaton      = wire.Decaton
	FormNative   = wire.FormNative
	FormEnvelope = wire.FormEnvelope
	FormHeader   = wire.FormHeader

	Uncompressed = wire.Uncompressed
	Zstd         = wire.Zstd
	S2           = wire.S2

	Unlimited     = wire.Unlimited
	UnknownOffset = wire.UnknownOffset
)

// Package wire describes these errors. Test for them with [errors.Is].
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
	ErrDenied         = wire.ErrDenied
	ErrNotLeader      = wire.ErrNotLeader
	ErrUnavailable    = wire.ErrUnavailable
)

// Earliest is the oldest message that the log still holds.
func Earliest() Position { return wire.Earliest() }

// Latest is the end of the log, where the next message will go.
func Latest() Position { return wire.Latest() }

// AtOffset is the message at o. The end of the log is in range too.
func AtOffset(o Offset) Position { return wire.AtOffset(o) }

// AtTime is the first message appended at or after t, else the end of the log.
func AtTime(t time.Time) Position { return wire.AtTime(t) }
