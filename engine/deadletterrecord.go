package engine

import (
	"slices"
	"strconv"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/reel/reel/dispatch"
	"github.com/reel/reel/wire"
)

// originHeaders are the keys of the headers that a dead letter has before its own.
var originHeaders = [...]string{
	"reel-origin-topic", "reel-origin-subscription", "reel-origin-offset", "reel-attempts", "reel-reason",
}

// movedHeaders is the first header of a dead letter whose own headers left no room for the
// origin's. It counts them. They are at the start of the value, each as its key and then its
// value, with a uvarint length before each of those.
const movedHeaders = "reel-headers-in-value"

// wrap returns the dead letter for m: its record with the origin headers, and no
// delay.
func (dl *deadLetterMover) wrap(m Message, d dispatch.Dead) Record {
	values := [len(originHeaders)]string{
		dl.sub.topic.name, dl.sub.name, strconv.FormatUint(uint64(m.Offset), 10), strconv.Itoa(d.Attempts), d.Reason,
	}
	origin := make([]Header, len(originHeaders))
	for i, key := range originHeaders {
		origin[i] = Header{Key: key, Value: []byte(values[i])}
	}
	r := m.Record
	r.Headers, r.Meta.NotBefore = slices.Concat(origin, m.Headers), time.Time{}
	if headersFit(&r) {
		return r
	}
	r.Headers = slices.Insert(origin, 0, Header{Key: movedHeaders, Value: []byte(strconv.Itoa(len(m.Headers)))})
	r.Value = nil
	for _, h := range m.Headers {
		r.Value = protowire.AppendBytes(protowire.AppendString(r.Value, h.Key), h.Value)
	}
	r.Value = append(r.Value, m.Value...)
	return r
}

// headersFit reports whether r's headers can be divided between it and a batch of its own.
func headersFit(r *Record) bool {
	shared, _ := wire.FitHeaders(r.Headers, &r.Meta)
	rest, _ := wire.FitHeaders(shared, new(Metadata))
	return len(rest) == 0
}

// unwrap undoes wrap, and reports whether r came from this subscription. Several
// subscriptions may share a dead-letter topic.
func (dl *deadLetterMover) unwrap(r Record) (Record, bool) {
	moved := 0
	if len(r.Headers) > 0 && r.Headers[0].Key == movedHeaders {
		var err error
		moved, err = strconv.Atoi(string(r.Headers[0].Value))
		if err != nil {
			return r, false
		}
		r.Headers = r.Headers[1:]
	}
	n := len(originHeaders)
	if len(r.Headers) < n || string(r.Headers[0].Value) != dl.sub.topic.name || string(r.Headers[1].Value) != dl.sub.name ||
		!slices.EqualFunc(r.Headers[:n], originHeaders[:], func(h Header, key string) bool { return h.Key == key }) {
		return r, false
	}
	r.Headers = r.Headers[n:]
	for range moved {
		key, keyLen := protowire.ConsumeString(r.Value)
		value, valueLen := protowire.ConsumeBytes(r.Value[max(keyLen, 0):])
		if keyLen < 0 || valueLen < 0 {
			return r, false
		}
		r.Headers, r.Value = append(r.Headers, Header{Key: key, Value: value}), r.Value[keyLen+valueLen:]
	}
	return r, true
}
