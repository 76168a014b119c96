package wire

import (
	"errors"
	"fmt"
	"slices"
	"testing"
)

func TestDeliveryYieldsOnlyTheMessagesOfItsSpans(t *testing.T) {
	var b Builder
	for i := range 5 {
		if err := b.Add(&Record{Headers: []Header{{"a", nil}, {"n", fmt.Append(nil, i)}, {"n", []byte("later")}}}); err != nil {
			t.Fatal(err)
		}
	}
	d := Delivery{Epoch: 7, Batches: b.Batch().Bytes(), Spans: []Span{{Range{1, 3}, 1}, {Range{4, 7}, 2}}}
	var got []string
	for m, err := range d.Messages() {
		n, ok := m.Header("n")
		got = append(got, fmt.Sprintf("%d %d %d %q %t %t", m.Epoch, m.Offset, m.Attempt, n, ok, errors.Is(err, ErrCorrupt)))
	}
	// The last span runs past the batch.
	if want := []string{`7 1 1 "1" true false`, `7 2 1 "2" true false`, `7 4 2 "4" true false`, `0 0 0 "" false true`}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
