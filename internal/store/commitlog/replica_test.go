package commitlog

import (
	"bytes"
	"testing"

	"pgregory.net/rapid"

	"github.com/reel/reel/internal/vfs/memfs"
	"github.com/reel/reel/wire"
)

// raftModel drives a replicated log beside a plain list of its entries.
type raftModel struct {
	t       *testing.T
	pool    *Pool
	log     *Log
	mark    Mark
	entries []wire.Batch // entries[i] has index i+1
	dropped int
	exposed int
	term    uint64
}

func (m *raftModel) open() {
	var err error
	m.log, err = Open(m.pool, "/log", Options{Replicated: true, SegmentBytes: 100 << 10, Mark: m.mark})
	must(m.t, err)
}

func (m *raftModel) end(entries int) wire.Offset {
	if entries == 0 {
		return 0
	}
	return m.entries[entries-1].Offsets().End
}

func (m *raftModel) put(t *rapid.T) {
	for range rapid.IntRange(1, 8).Draw(t, "entries") {
		first := m.end(len(m.entries))
		b := wire.NewBatch(wire.KindGap, 0, make([]byte, rapid.SampledFrom([]int{0, 40 << 10}).Draw(t, "body")))
		if count := rapid.IntRange(0, 2).Draw(t, "count"); count > 0 {
			b = numbered(first, count, 9<<10)
		}
		index := uint64(len(m.entries) + 1)
		wire.Stamp{Term: m.term, Index: index, First: first, Time: timeAt(first)}.Put(b.Bytes(), 0)
		must(m.t, m.log.Put(b, m.term, index))
		m.entries = append(m.entries, b)
	}
	must(m.t, m.log.Sync())
}

func (m *raftModel) cut(t *rapid.T) {
	keep := rapid.IntRange(m.exposed, len(m.entries)).Draw(t, "keep")
	must(m.t, m.log.Cut(uint64(keep+1)))
	m.entries, m.term = m.entries[:keep], m.term+1
	m.open()
}

func (m *raftModel) expose(t *rapid.T) {
	m.exposed = rapid.IntRange(m.exposed, len(m.entries)).Draw(t, "exposed")
	m.mark.Synced = m.end(m.exposed)
	m.log.Expose(m.mark.Synced)
}

func (m *raftModel) drop(t *rapid.T) {
	start := m.end(rapid.IntRange(m.dropped, m.exposed).Draw(t, "start"))
	m.log.Hide(start)
	n, end, last, err := m.log.Spent(start, uint64(m.exposed))
	must(m.t, err)
	if n > 0 {
		m.mark.Start, m.dropped = end, max(m.dropped, int(last.Index))
		must(m.t, m.log.Drop(n))
	}
}

func (m *raftModel) check(t *rapid.T) {
	next := rapid.IntRange(m.dropped, len(m.entries)).Draw(t, "from")
	must(m.t, m.log.Entries(uint64(next+1), func(b wire.Batch) bool {
		got, want := b.Stamp(), m.entries[next].Stamp()
		got.Synced = 0
		if got != want || !bytes.Equal(b.Bytes()[wire.HeaderBytes:], m.entries[next].Bytes()[wire.HeaderBytes:]) {
			t.Fatalf("got entry %+v, want %+v", got, want)
		}
		next++
		return true
	}))
	last, err := m.log.Last()
	if err != nil || next != len(m.entries) || len(m.entries) > m.dropped && last.Index != uint64(next) {
		t.Fatalf("read up to %d of %d; the last is %d, %v", next, len(m.entries), last.Index, err)
	}
	if m.log.Committed() != m.end(m.exposed) {
		t.Fatalf("committed is %d, want %d", m.log.Committed(), m.end(m.exposed))
	}
	for o := m.log.Start(); o < m.log.Committed(); {
		run, err := m.log.NewReader().Read(o, 1000, 1<<20)
		must(m.t, err)
		o = run.Offsets.End
		if o > m.log.Committed() {
			t.Fatalf("read %v, past %d", run.Offsets, m.log.Committed())
		}
		run.Release()
	}
}

func TestReplicatedLogAgreesWithAList(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		m := &raftModel{t: t, pool: inlinePool(memfs.New()), term: 1}
		m.open()
		rt.Repeat(map[string]func(*rapid.T){"put": m.put, "cut": m.cut, "expose": m.expose, "drop": m.drop, "": m.check})
		must(t, m.log.Close())
	})
}

func TestPutRefusesAnEntryThatDoesNotFollow(t *testing.T) {
	l := open(t, memfs.New(), Options{Replicated: true})
	b := numbered(5, 1, 10)
	wire.Stamp{First: 5}.Put(b.Bytes(), 0)
	wantError(t, l.Put(b, 1, 1), wire.ErrCorrupt)
}
