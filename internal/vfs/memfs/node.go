package memfs

import (
	"slices"
	"syscall"
)

const (
	pageSize   = 4096
	sectorSize = 512
)

// A page may be changed only while it is dirty. After that it is shared, with
// the synced state and with copies of the FS. A nil page is all zeros.
type page [pageSize]byte

func (p *page) clone() *page {
	c := new(page)
	if p != nil {
		*c = *p
	}
	return c
}

func (p *page) bytes() []byte {
	if p == nil {
		return zeroPage[:]
	}
	return p[:]
}

var zeroPage page

func roundUp(size int64) int64 { return (size + pageSize - 1) / pageSize * pageSize }

// node is a directory or a file, both as it is seen and as it is on the disk.
type node struct {
	refs int // names, handles and mappings

	entries, syncedEntries map[string]*node // nil in a file

	size, syncedSize   int64
	pages, syncedPages map[int64]*page // by index; zeros past the size
	dirty              map[int64]bool
	unreadable         []int64 // where each unreadable sector begins
	mappings           []*mapping
	lock               *handle
}

func newDir() *node {
	return &node{entries: map[string]*node{}, syncedEntries: map[string]*node{}}
}

func newFile() *node {
	return &node{pages: map[int64]*page{}, syncedPages: map[int64]*page{}, dirty: map[int64]bool{}}
}

func (n *node) isDir() bool { return n.entries != nil }

// read copies the file's bytes at off into p. Here and in write, the range must lie
// within the file's size.
func (n *node) read(p []byte, off int64) {
	for len(p) > 0 {
		done := copy(p, n.pages[off/pageSize].bytes()[off%pageSize:])
		p, off = p[done:], off+int64(done)
	}
}

// show copies bytes of the file into its mappings.
func (n *node) show(p []byte, off int64) {
	for _, m := range n.mappings {
		m.show(p, off)
	}
}

func (n *node) write(p []byte, off int64) {
	n.changeUnreadable(func() {
		n.show(p, off)
		n.unreadable = slices.DeleteFunc(n.unreadable, func(at int64) bool {
			return off <= at && min(at+sectorSize, n.size) <= off+int64(len(p))
		})
	})
	for len(p) > 0 {
		i := off / pageSize
		if !n.dirty[i] || n.pages[i] == nil {
			n.pages[i], n.dirty[i] = n.pages[i].clone(), true
		}
		done := copy(n.pages[i][off%pageSize:], p)
		p, off = p[done:], off+int64(done)
	}
}

// resize sets the size of n, or grows it as far as the volume allows.
func (m *FS) resize(n *node, size int64) (err error) {
	if limit := roundUp(n.size) + m.free(); size > limit {
		size, err = limit, syscall.ENOSPC
	}
	if size < n.size {
		n.eraseFrom(size)
	}
	m.used += roundUp(size) - roundUp(n.size)
	n.size = size
	n.changeUnreadable(func() {
		n.unreadable = slices.DeleteFunc(n.unreadable, func(at int64) bool { return at >= size })
		for _, mp := range n.mappings {
			mp.region.setReadable(size)
		}
	})
	return err
}

func (n *node) eraseFrom(size int64) {
	for i := range n.pages {
		switch start := i * pageSize; {
		case start >= size:
			n.write(zeroPage[:], start)
			delete(n.pages, i)
		case start+pageSize > size:
			n.write(zeroPage[size-start:], size)
		}
	}
}

func (n *node) sync() {
	for i := range n.dirty {
		if p := n.pages[i]; p != nil {
			n.syncedPages[i] = p
		} else {
			delete(n.syncedPages, i)
		}
	}
	clear(n.dirty)
	n.syncedSize = n.size
}

// failSync marks the dirty pages clean without saving them, as Linux does after a
// failed sync. Pages that a truncate has freed stay listed, since freeing them is not a
// write that could fail.
func (n *node) failSync() {
	for i := range n.dirty {
		if n.pages[i] != nil {
			delete(n.dirty, i)
		}
	}
}

// slot is a name in a directory.
type slot struct {
	dir  *node
	name string
}

// binding gives a slot its node, or empties it.
type binding struct {
	slot
	node *node
}

func (b binding) applyTo(entries map[string]*node) {
	if b.node == nil {
		delete(entries, b.name)
	} else {
		entries[b.name] = b.node
	}
}

// dirOp reaches the disk whole or not at all.
type dirOp []binding

// choose splits ops, in order, into the wanted ones and the rest. An operation
// brings along the earlier ones on its slots: if a file was renamed and its old
// name used again, no disk would keep only the second step and lose the file.
func choose(ops []dirOp, want func(dirOp) bool) (chosen, rest []dirOp) {
	needed := map[slot]bool{}
	for _, op := range slices.Backward(ops) {
		if !want(op) && !slices.ContainsFunc(op, func(b binding) bool { return needed[b.slot] }) {
			rest = append(rest, op)
			continue
		}
		chosen = append(chosen, op)
		for _, b := range op {
			needed[b.slot] = true
		}
	}
	slices.Reverse(chosen)
	slices.Reverse(rest)
	return chosen, rest
}
