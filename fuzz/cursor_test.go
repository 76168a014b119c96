package fuzz_test

import (
	"bytes"
	"errors"
	"testing"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/dispatch"
	"github.com/reel/reel/wire"
)

func addSampleChunks(add func(base uint64, encoded []byte)) {
	var s cursor.Set
	s.Track()
	s.Add(wire.Range{First: 3, End: 200})
	s.Add(wire.Range{First: 4096, End: 8193})
	for base, encoded := range s.Changes() {
		add(uint64(base), bytes.Clone(encoded))
		add(1<<64-4096, bytes.Clone(encoded))
	}
}

// FuzzCursorChunk checks that a set has one encoding, and that nothing else loads.
func FuzzCursorChunk(f *testing.F) {
	addSampleChunks(func(base uint64, encoded []byte) { f.Add(base, encoded) })
	f.Fuzz(func(t *testing.T, base uint64, encoded []byte) {
		var loaded, copied cursor.Set
		if err := loaded.Load(wire.Offset(base), encoded); err != nil {
			if !errors.Is(err, wire.ErrCorrupt) || loaded.Len() != 0 {
				t.Fatalf("got %v, and %d offsets", err, loaded.Len())
			}
			return
		}
		copied.Track()
		want := loaded.Len()
		loaded.MoveTo(&copied)
		if copied.Len() != want || want == 0 {
			t.Fatalf("a set of %d offsets yields %d", want, copied.Len())
		}
		for gotBase, got := range copied.Changes() {
			if gotBase != wire.Offset(base) || !bytes.Equal(got, encoded) {
				t.Fatalf("it encodes as %x from %d", got, gotBase)
			}
		}
	})
}

// FuzzProgress checks that a dispatcher can start from whatever loads.
func FuzzProgress(f *testing.F) {
	addSampleChunks(func(base uint64, encoded []byte) { f.Add(uint16(5), uint16(100), uint8(len(encoded)%5), base, encoded) })
	f.Fuzz(func(t *testing.T, floor, reach uint16, set uint8, base uint64, encoded []byte) {
		head := dispatch.Head{Floor: wire.Offset(floor), Reach: wire.Offset(reach)}
		p, err := dispatch.LoadProgress(head, func(load func(dispatch.Chunk) error) error {
			return load(dispatch.Chunk{Set: set, Base: wire.Offset(base), Data: encoded})
		})
		if err != nil {
			if !errors.Is(err, wire.ErrCorrupt) {
				t.Fatal(err)
			}
			return
		}
		const end = 1 << 17
		d := dispatch.New(dispatch.Config{Options: wire.SubscriptionOptions{Mode: wire.Shared, MaxAttempts: 1}}, 1, p, end, new(cursor.Set), 0)
		d.Skip(wire.Range{End: end})
		if p.Floor() < end || d.Stats().Backlog != 0 {
			t.Fatalf("with all skipped, the floor is %d and the stats are %+v", p.Floor(), d.Stats())
		}
	})
}
