package brokertest

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/reel/reel/wire"
)

// OK ends the test on an error.
func OK(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Must passes on a call's result, and ends the test on its error: Must(f())(t).
func Must[T any](v T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		OK(t, err)
		return v
	}
}

// ErrorOf drops a call's result.
func ErrorOf[T any](_ T, err error) error { return err }

// Is ends the test unless err matches target, and its text has all the given words.
func Is(t testing.TB, err, target error, words ...string) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Fatalf("got error %v, want %v", err, target)
	}
	for _, w := range words {
		if !strings.Contains(err.Error(), w) {
			t.Fatalf("error %q does not say %q", err, w)
		}
	}
}

// Equal ends the test unless got and want are deeply equal.
func Equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("%s: got %.400s, want %.400s", what, fmt.Sprintf("%+v", got), fmt.Sprintf("%+v", want))
	}
}

// Numbered returns records whose values count from first up to end.
func Numbered(first, end int) []wire.Record {
	rs := make([]wire.Record, 0, end-first)
	for i := first; i < end; i++ {
		rs = append(rs, wire.Record{Value: []byte(strconv.Itoa(i))})
	}
	return rs
}

// Count returns the offsets from first up to end.
func Count(first, end wire.Offset) (offsets []wire.Offset) {
	for o := first; o < end; o++ {
		offsets = append(offsets, o)
	}
	return offsets
}

// Offsets returns the offset of each message.
func Offsets(ms []wire.Message) (offsets []wire.Offset) {
	for _, m := range ms {
		offsets = append(offsets, m.Offset)
	}
	return offsets
}

// Receipts returns the receipt of each message.
func Receipts(ms []wire.Message) (rs []wire.Receipt) {
	for _, m := range ms {
		rs = append(rs, m.Receipt)
	}
	return rs
}

// Receiver is a consumer, embedded or remote.
type Receiver interface {
	Receive(context.Context) (wire.Message, error)
}

// Take receives n messages.
func Take(t testing.TB, c Receiver, n int) (ms []wire.Message) {
	t.Helper()
	for len(ms) < n {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		m, err := c.Receive(ctx)
		cancel()
		if err != nil {
			t.Fatalf("after %d of %d messages: %v", len(ms), n, err)
		}
		ms = append(ms, m)
	}
	return ms
}

// TakeAll receives until nothing has come for a while, so it needs synctest's clock.
func TakeAll(t testing.TB, c Receiver) (ms []wire.Message) {
	t.Helper()
	for {
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		m, err := c.Receive(ctx)
		cancel()
		if errors.Is(err, context.DeadlineExceeded) {
			return ms
		}
		OK(t, err)
		ms = append(ms, m)
	}
}
