package wire

import (
	"fmt"
	"time"
)

// Offset is a message's place in its log. Offsets are dense and count from 0.
type Offset uint64

// Epoch counts the seeks of a subscription, from 1. Whatever carries an older
// epoch than its subscription's is from before a seek, and changes nothing.
type Epoch uint64

// Range is the offsets from First up to, but not including, End.
type Range struct {
	First Offset `json:"first"`
	End   Offset `json:"end"`
}

// Len returns the number of offsets in r.
func (r Range) Len() uint64 {
	if r.End <= r.First {
		return 0
	}
	return uint64(r.End - r.First)
}

// Contains reports whether o is in r.
func (r Range) Contains(o Offset) bool { return r.First <= o && o < r.End }

// String names the first and the last offset, as in "100-499".
func (r Range) String() string {
	switch r.Len() {
	case 0:
		return "none"
	case 1:
		return fmt.Sprint(uint64(r.First))
	}
	return fmt.Sprintf("%d-%d", r.First, r.End-1)
}

// Record is what a producer appends. An empty key is the same as none.
type Record struct {
	Key, Value []byte
	Headers    []Header
	Meta       Metadata
}

// Header returns the value of r's first header with this key, if it has one.
func (r Record) Header(key string) (value []byte, ok bool) {
	for _, h := range r.Headers {
		if h.Key == key {
			return h.Value, true
		}
	}
	return nil, false
}

// Header is a named value beside a record's payload. Names may repeat, and
// their order is kept.
type Header struct {
	Key   string
	Value []byte
}

// Metadata is stored in a record's header, so that routing never reads the
// payload. Every field is optional. Times keep their instant but not their zone.
type Metadata struct {
	// EventTime is the producer's own timestamp, and NotBefore the time before
	// which no subscription delivers the record.
	EventTime, NotBefore time.Time
	// App and Instance name the producer, and Lane the consumers that the record
	// is for. No lane means the base lane.
	App, Instance, Lane string
	// Retries is the producer's own count, which the engine only carries.
	Retries int
}

// Message is a stored record. One that was read with no subscription has no
// Epoch, Attempt or Receipt.
type Message struct {
	Record
	Partition int
	Offset    Offset
	// Time is when the record was appended. It never goes back within a log.
	Time  time.Time
	Epoch Epoch
	// Attempt counts from 1. A nack, a timeout or a lost consumer raises it.
	Attempt int
	Receipt Receipt
}
