package wire

import (
	"fmt"
	"strconv"
	"time"
)

// Position is a place in a log. The zero Position is [Earliest].
type Position struct {
	kind   positionKind
	offset Offset
	time   time.Time // in UTC, so that equal positions compare equal
}

type positionKind uint8

const (
	earliest positionKind = iota
	latest
	byOffset
	byTime
)

// Earliest is the oldest message that the log still holds.
func Earliest() Position { return Position{} }

// Latest is the end of the log, where the next message will go.
func Latest() Position { return Position{kind: latest} }

// AtOffset is the message at o. The end of the log is in range too.
func AtOffset(o Offset) Position { return Position{kind: byOffset, offset: o} }

// AtTime is the first message appended at or after t, else the end of the log.
func AtTime(t time.Time) Position { return Position{kind: byTime, time: t.UTC()} }

// Offset returns the argument of [AtOffset], if that made p.
func (p Position) Offset() (Offset, bool) { return p.offset, p.kind == byOffset }

// Time returns the argument of [AtTime], if that made p.
func (p Position) Time() (time.Time, bool) { return p.time, p.kind == byTime }

// String returns "earliest", "latest", an offset, or a time in RFC 3339 form.
func (p Position) String() string {
	switch p.kind {
	case latest:
		return "latest"
	case byOffset:
		return strconv.FormatUint(uint64(p.offset), 10)
	case byTime:
		// The form has four digits for the year. No append time is outside them.
		first := time.Date(0, 1, 1, 0, 0, 0, 0, time.UTC)
		last := first.AddDate(10000, 0, 0).Add(-1)
		if p.time.Before(first) {
			p.time = first
		} else if p.time.After(last) {
			p.time = last
		}
		return p.time.Format(time.RFC3339Nano)
	default:
		return "earliest"
	}
}

// MarshalText returns what String does.
func (p Position) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText reads what MarshalText writes.
func (p *Position) UnmarshalText(text []byte) error {
	s := string(text)
	if s == "earliest" {
		*p = Earliest()
	} else if s == "latest" {
		*p = Latest()
	} else if o, err := strconv.ParseUint(s, 10, 64); err == nil {
		*p = AtOffset(Offset(o))
	} else if t, err := time.Parse(time.RFC3339, s); err == nil {
		*p = AtTime(t)
	} else {
		return fmt.Errorf("%w position %q: want earliest, latest, an offset or an RFC 3339 time", ErrInvalid, s)
	}
	return nil
}
