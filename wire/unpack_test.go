package wire

import (
	"math/rand/v2"
	"strconv"
	"testing"
)

func numberedBatch(t *testing.T, c Compression, first Offset, n int) []byte {
	rs := make([]Record, n)
	for i := range rs {
		rs[i] = Record{Key: []byte("a key to compress"), Value: strconv.AppendInt(nil, int64(first)+int64(i), 10)}
	}
	return buildBatch(t, BatchOptions{Compression: c}, first, rs...)
}

func wantNumbered(t *testing.T, u *Unpacker, o Offset) {
	t.Helper()
	if m, err := u.Message(Ticket{}, o, 1); err != nil || string(m.Value) != strconv.Itoa(int(o)) {
		t.Fatalf("offset %d: got %q, %v", o, m.Value, err)
	}
}

func TestMessagesCanBeUnpackedInAnyOrder(t *testing.T) {
	var run []byte
	for c := range S2 + 1 {
		run = append(run, numberedBatch(t, c, Offset(c)*500, 500)...)
	}
	var u Unpacker
	u.Load(run)
	var spans []Span
	for o := Offset(1); o < 1500; o += 3 {
		spans = append(spans, Span{Range: Range{o, o + 1}})
	}
	sparse, err := u.Repack(nil, spans, 0)
	if err != nil {
		t.Fatal(err)
	}
	for _, batches := range [][]byte{run, sparse} {
		u.Load(batches)
		rng := rand.New(rand.NewPCG(1, 2))
		for range 2000 {
			o := spans[rng.IntN(len(spans))].First
			if _, err := u.Message(Ticket{}, o+1, 1); (err == nil) != (len(batches) == len(run)) {
				t.Fatalf("offset %d: %v", o+1, err)
			}
			wantNumbered(t, &u, o)
		}
	}
}

// Consumers that share a batch are at different places in it. To show that going
// back and forth decodes little, the bytes that it should not need are wiped.
func TestGoingBackDoesNotDecodeABatchAgain(t *testing.T) {
	for c := range S2 + 1 {
		run := numberedBatch(t, c, 0, 1000)
		var u Unpacker
		u.Load(run)
		wantNumbered(t, &u, 999)
		wantNumbered(t, &u, 998)
		clear(run[len(run)/3 : 2*len(run)/3])
		for _, o := range []Offset{990, 0, 900, 100, 999} {
			wantNumbered(t, &u, o)
		}
	}
}
