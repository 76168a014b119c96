package memfs

import (
	"maps"
	"math/rand/v2"
	"slices"
)

// Kill returns a copy of m as the death of its process would leave it: all that
// was written can be read, what was unsynced still is, and nothing is open or
// locked. The copy has m's capacity and no hook. m itself goes on unchanged.
func (m *FS) Kill() *FS {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := copier{}
	after := &FS{root: c.copy(m.root), capacity: m.capacity}
	for _, op := range m.pending {
		op = slices.Clone(op)
		for i, b := range op {
			op[i].dir, op[i].node = c.copy(b.dir), c.copy(b.node)
		}
		after.pending = append(after.pending, op)
	}
	after.count(after.root)
	return after
}

// Crash returns a copy of m as a power cut would leave it. rng decides what
// becomes of each unsynced change, and if it is nil they are all lost. The same
// history and the same rng give the same result. The copy has m's capacity and no
// hook. m itself goes on unchanged.
func (m *FS) Crash(rng *rand.Rand) *FS {
	after := m.Kill()
	survival := randomSurvival(rng)
	kept, _ := choose(after.pending, func(dirOp) bool { return survival.keeps() })
	for _, b := range slices.Concat(kept...) {
		b.applyTo(b.dir.syncedEntries)
	}
	after.pending, after.used = nil, 0
	after.root.cutPower(rng, map[*node]bool{})
	after.count(after.root)
	return after
}

// count recomputes the reference counts and the used space of a copied FS, from n down.
func (m *FS) count(n *node) {
	n.refs++
	if n.refs > 1 {
		return
	}
	m.used += roundUp(n.size)
	for _, child := range n.entries {
		m.count(child)
	}
}

// copier maps nodes to their copies, so that hard links stay linked.
type copier map[*node]*node

func (c copier) copy(n *node) *node {
	if n == nil || c[n] != nil {
		return c[n]
	}
	dup := &node{
		entries: maps.Clone(n.entries), syncedEntries: maps.Clone(n.syncedEntries),
		size: n.size, syncedSize: n.syncedSize, unreadable: slices.Clone(n.unreadable),
		pages: maps.Clone(n.pages), syncedPages: maps.Clone(n.syncedPages), dirty: maps.Clone(n.dirty),
	}
	c[n] = dup
	for i := range n.dirty {
		if p := n.pages[i]; p != nil {
			dup.pages[i] = p.clone()
		}
	}
	for name, child := range n.entries {
		dup.entries[name] = c.copy(child)
	}
	for name, child := range n.syncedEntries {
		dup.syncedEntries[name] = c.copy(child)
	}
	return dup
}

// survival decides which of a group of unsynced changes outlive a power cut. Tossing a
// coin for each would almost never keep or lose a whole group, which disks often do, so
// some groups are decided as one.
type survival struct {
	coin *rand.Rand // tossed for each change; if nil, all decides for the whole group
	all  bool
}

func randomSurvival(rng *rand.Rand) survival {
	if rng == nil {
		return survival{}
	}
	if rng.IntN(3) == 0 {
		return survival{all: rng.IntN(2) == 0}
	}
	return survival{coin: rng}
}

func (l survival) keeps() bool {
	if l.coin == nil {
		return l.all
	}
	return l.coin.IntN(2) == 0
}

func (l survival) tears() bool { return l.coin != nil && l.coin.IntN(3) == 0 }

// cutPower leaves n, and all below it, with only what is on the disk. It goes in
// sorted order so that a seed replays.
func (n *node) cutPower(rng *rand.Rand, seen map[*node]bool) {
	if seen[n] {
		return
	}
	seen[n], n.refs = true, 0
	if n.isDir() {
		n.entries = maps.Clone(n.syncedEntries)
		for _, name := range slices.Sorted(maps.Keys(n.entries)) {
			n.entries[name].cutPower(rng, seen)
		}
		return
	}
	survival := randomSurvival(rng)
	for _, i := range slices.Sorted(maps.Keys(n.dirty)) {
		switch {
		case survival.tears():
			n.syncedPages[i] = tear(n.syncedPages[i], n.pages[i], survival)
		case survival.keeps():
			n.syncedPages[i] = n.pages[i]
		}
	}
	switch {
	case n.size > n.syncedSize && survival.tears():
		between := n.syncedSize + rng.Int64N(n.size-n.syncedSize)
		n.size = max(n.syncedSize, between/sectorSize*sectorSize)
	case !survival.keeps():
		n.size = n.syncedSize
	}
	clear(n.dirty)
	n.pages = maps.Clone(n.syncedPages)
	n.eraseFrom(n.size)
	n.sync()
}

func tear(old, written *page, l survival) *page {
	torn := old.clone()
	for at := 0; at < pageSize; at += sectorSize {
		if l.keeps() {
			copy(torn[at:at+sectorSize], written.bytes()[at:])
		}
	}
	return torn
}
