package state

import (
	"cmp"

	"github.com/reel/reel/wire"
)

// Timer says when some messages are due.
type Timer struct {
	// Due is in Unix nanoseconds, and not negative.
	Due     int64
	Offsets wire.Range
}

// Compare orders timers as their rows are ordered.
func (t Timer) Compare(u Timer) int {
	return cmp.Or(cmp.Compare(t.Due, u.Due), cmp.Compare(t.Offsets.First, u.Offsets.First))
}

func (t Timer) key(prefix key) key {
	return prefix.number(uint64(t.Due)).number(uint64(t.Offsets.First))
}

// Timers names a list of timers among a topic's rows.
type Timers struct{ prefix key }

// Delays names the timers of messages with a NotBefore, which all subscriptions share.
func Delays() Timers { return Timers{key{rowDue}} }

// Retries names the retry timers of one subscription in one epoch.
func Retries(id SubscriptionID, e wire.Epoch) Timers {
	return Timers{progressKey(id, e).tag(partRetry)}
}

// AddTimer saves t in list. The key ends in the due time and the first offset, so that
// timers sort by them, and the value is the number of offsets.
func (c *Change) AddTimer(list Timers, t Timer) { c.put(t.key(list.prefix), numbers(t.Offsets.Len())) }

// DeleteTimer removes t from list.
func (c *Change) DeleteTimer(list Timers, t Timer) { c.delete(t.key(list.prefix)) }

// ScanTimers calls f, until it returns false, with the timers of list in order,
// beginning where from is or would be.
func (t Topic) ScanTimers(list Timers, from Timer, f func(Timer) bool) error {
	return t.each(list.prefix, from.key(nil), func(rest, value []byte, err error) (bool, error) {
		if err != nil {
			return false, err
		}
		n, err := parseNumbers(append(rest[:len(rest):len(rest)], value...), 3)
		if err != nil {
			return false, err
		}
		return f(Timer{int64(n[0]), wire.Range{First: wire.Offset(n[1]), End: wire.Offset(n[1] + n[2])}}), nil
	})
}
