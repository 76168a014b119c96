package fuzz_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/klauspost/compress/s2"
	"github.com/klauspost/compress/zstd"

	"github.com/reel/reel/wire"
)

// forgeBatch puts a header with true checksums before any body, as a fuzzer
// would never manage to.
func forgeBatch(flags wire.Flags, count uint32, body []byte) []byte {
	p := slices.Clone(wire.NewBatch(wire.KindData, int(count), body).Bytes())
	binary.LittleEndian.PutUint16(p[2:], uint16(flags))
	wire.Stamp{First: 100}.Put(p, 0)
	return p
}

func sampleBatches(f *testing.F) (batches []wire.Batch) {
	records := []wire.Record{
		{Value: bytes.Repeat([]byte("plain "), 30)},
		{},
		{Key: []byte("key"), Headers: []wire.Header{{Key: "name", Value: []byte("value")}}},
		{Meta: wire.Metadata{EventTime: time.Unix(1, 2), NotBefore: time.Unix(-3, 4), App: "a", Instance: "i", Lane: "l", Retries: -1}},
	}
	for _, o := range []wire.BatchOptions{
		{}, {Compression: wire.S2}, {Compression: wire.Zstd, Producer: "p", Sequence: 7},
		{Headers: []wire.Header{{Key: "shared", Value: []byte("by all")}}}, {Address: 3},
	} {
		var b wire.Builder
		err := b.Reset(o)
		for i := range records {
			err = errors.Join(err, b.Add(&records[i]))
		}
		if err != nil {
			f.Fatal(err)
		}
		batches = append(batches, b.Batch())
	}
	return batches
}

// refused reports whether err is not nil, and checks that it says what kind of input it met.
func refused(t *testing.T, err error) bool {
	t.Helper()
	kinds := []error{wire.ErrCorrupt, wire.ErrInvalid, wire.ErrTooLarge, wire.ErrUnsupported}
	if err != nil && !slices.ContainsFunc(kinds, func(kind error) bool { return errors.Is(err, kind) }) {
		t.Fatalf("error of no known kind: %v", err)
	}
	return err != nil
}

func FuzzBatchHeader(f *testing.F) {
	for _, b := range sampleBatches(f) {
		f.Add(b.Bytes(), false)
	}
	f.Fuzz(func(t *testing.T, p []byte, mend bool) {
		p = slices.Clone(p)
		if mend && len(p) >= wire.HeaderBytes {
			if n := int(binary.LittleEndian.Uint32(p[4:])); n >= wire.HeaderBytes && n <= len(p) {
				binary.LittleEndian.PutUint64(p[48:], xxhash.Sum64(p[wire.HeaderBytes:n]))
			}
			binary.LittleEndian.PutUint32(p[56:], uint32(xxhash.Sum64(p[:56])))
		}
		b, err := wire.ParseBatch(p)
		if refused(t, err) {
			return
		}
		if !bytes.HasPrefix(p, b.Bytes()) || b.Offsets().Len() != uint64(b.Count()) {
			t.Fatalf("batch of %d bytes has %d records at offsets %v", len(b.Bytes()), b.Count(), b.Offsets())
		}
		_, err = b.Extensions()
		refused(t, err)
		refused(t, new(wire.Decoder).Validate(b))
	})
}

// FuzzBatch checks that a batch which passes Validate reads the same in every way.
func FuzzBatch(f *testing.F) {
	for _, b := range sampleBatches(f) {
		f.Add(uint16(b.Flags()), uint32(b.Count()), b.Bytes()[wire.HeaderBytes:], uint64(0b1101))
	}
	f.Fuzz(func(t *testing.T, flags uint16, count uint32, body []byte, wanted uint64) {
		b, err := wire.ParseBatch(forgeBatch(wire.Flags(flags), count, body))
		if refused(t, err) {
			return
		}
		invalid := new(wire.Decoder).Validate(b)
		records, err := decodeBatches(b.Bytes())
		spans := spansOf(wanted, b.Offsets())
		var u wire.Unpacker
		u.Load(b.Bytes())
		repacked, repackErr := u.Repack(nil, spans, wire.FlagZstd|wire.FlagS2)
		refused(t, err)
		if refused(t, repackErr) && invalid == nil || err != nil && invalid == nil {
			t.Fatalf("a valid batch decodes with %v, and repacks with %v", err, repackErr)
		}
		if refused(t, invalid) {
			return
		}
		if len(records) != b.Count() {
			t.Fatalf("a valid batch of %d records has %d", b.Count(), len(records))
		}
		for _, run := range [][]byte{b.Bytes(), repacked} {
			checkUnpack(t, run, spans, records)
		}
	})
}

// spansOf returns the offsets, among the first 64 of r, that have their bit set.
func spansOf(bits uint64, r wire.Range) (spans []wire.Span) {
	for o := r.First; o < r.End && bits != 0; o, bits = o+1, bits>>1 {
		if n := len(spans); bits&1 != 0 && n > 0 && spans[n-1].End == o {
			spans[n-1].End++
		} else if bits&1 != 0 {
			spans = append(spans, wire.Span{Range: wire.Range{First: o, End: o + 1}, Attempt: 1})
		}
	}
	return spans
}

func describeRecord(r wire.Record) string {
	return fmt.Sprintf("%q %q %q %+v", r.Key, r.Value, r.Headers, r.Meta)
}

// decodeBatches checks and decodes a run, as a client does.
func decodeBatches(run []byte) (map[wire.Offset]string, error) {
	records := make(map[wire.Offset]string)
	var d wire.Decoder
	for len(run) > 0 {
		b, err := wire.ParseBatch(run)
		if err == nil {
			err = d.Reset(b)
		}
		for err == nil && d.More() {
			var r wire.Record
			o := d.Offset()
			err = d.Next(&r)
			records[o] = describeRecord(r)
		}
		if err != nil {
			return nil, err
		}
		run = run[len(b.Bytes()):]
	}
	return records, nil
}

func checkUnpack(t *testing.T, run []byte, spans []wire.Span, want map[wire.Offset]string) {
	decoded, err := decodeBatches(run)
	var u wire.Unpacker
	var buf wire.Buffer
	u.Load(run)
	for _, s := range spans {
		err = errors.Join(err, u.Unpack(&buf, wire.Ticket{}, s, true))
	}
	if err != nil {
		t.Fatal(err)
	}
	for _, m := range slices.Backward(buf.Messages()) {
		alone, err := u.Message(wire.Ticket{}, m.Offset, 1)
		for _, got := range []string{describeRecord(m.Record), describeRecord(alone.Record), decoded[m.Offset]} {
			if err != nil || got != want[m.Offset] {
				t.Fatalf("offset %d reads as %s (%v), want %s", m.Offset, got, err, want[m.Offset])
			}
		}
	}
}

func TestDecompressionBombIsRefusedBeforeMemoryIsSpent(t *testing.T) {
	zeros := make([]byte, 2*wire.MaxBatchBytes)
	var streamed bytes.Buffer // a frame that does not state its size
	w, err := zstd.NewWriter(&streamed, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithWindowSize(1<<17))
	if err != nil {
		t.Fatal(err)
	}
	_, err = w.Write(zeros)
	if err = errors.Join(err, w.Close()); err != nil {
		t.Fatal(err)
	}
	for name, bomb := range map[string]struct {
		flag   wire.Flags
		packed []byte
	}{
		"s2": {wire.FlagS2, s2.Encode(nil, zeros)}, "zstd": {wire.FlagZstd, w.EncodeAll(zeros, nil)},
		"zstd stream": {wire.FlagZstd, streamed.Bytes()},
	} {
		for stated, want := range map[uint64]error{10: wire.ErrCorrupt, uint64(len(zeros)): wire.ErrTooLarge, 1 << 63: wire.ErrTooLarge} {
			b, err := wire.ParseBatch(forgeBatch(bomb.flag, 1, append(binary.AppendUvarint(nil, stated), bomb.packed...)))
			if err != nil {
				t.Fatal(err)
			}
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			err = new(wire.Decoder).Validate(b)
			runtime.ReadMemStats(&after)
			if spent := after.TotalAlloc - before.TotalAlloc; !errors.Is(err, want) || spent > 4<<20 {
				t.Errorf("%s said to be of %d bytes: spent %d, and got %v", name, stated, spent, err)
			}
		}
	}
}
