package memfs

import (
	"io/fs"
	"slices"
	"syscall"
)

// A disk can also spoil what it has stored. The calls in this file do that to a file,
// whether it is open or not. The damage shows at once, in mappings too, and outlives a
// crash. They make nothing else durable, and the hook does not see them.

// CutShort cuts a file to size, if it is longer.
func (m *FS) CutShort(name string, size int64) error {
	return m.damage(name, size, func(_ slot, n *node) error {
		if size >= n.size {
			return nil
		}
		n.syncedSize = min(n.syncedSize, size)
		n.changeStored(size, n.size, func(p []byte) { clear(p) })
		return m.resize(n, size)
	})
}

// Zero clears as much of a range as the file has.
func (m *FS) Zero(name string, off, length int64) error {
	return m.damage(name, off, func(_ slot, n *node) error {
		n.changeStored(off, min(off+length, n.size), func(p []byte) { clear(p) })
		return nil
	})
}

// Flip inverts the byte at off, which the file must have.
func (m *FS) Flip(name string, off int64) error {
	return m.damage(name, off, func(_ slot, n *node) error {
		if off >= n.size {
			return syscall.EINVAL
		}
		n.changeStored(off, off+1, func(p []byte) { p[0] ^= 0xff })
		return nil
	})
}

// Delete removes a file. Whoever has it open or mapped keeps it, as after Remove.
func (m *FS) Delete(name string) error {
	return m.damage(name, 0, func(s slot, _ *node) error {
		m.change(binding{s, nil})
		m.syncOps(func(op dirOp) bool { return slices.Contains(op, binding{s, nil}) })
		return nil
	})
}

// MakeUnreadable spoils the 512-byte sectors that hold a range of a file. Reading one gives
// EIO, and a page of a mapping that has one faults. A sector is readable again once a
// single write has covered all that the file has of it, or the file is cut before it.
func (m *FS) MakeUnreadable(name string, off, length int64) error {
	return m.damage(name, off, func(_ slot, n *node) error {
		n.changeUnreadable(func() {
			for at := off; at < min(off+length, n.size); at = (at/sectorSize + 1) * sectorSize {
				n.unreadable = append(n.unreadable, at/sectorSize*sectorSize)
			}
		})
		return nil
	})
}

// damage runs spoil on a file under the lock.
func (m *FS) damage(name string, off int64, spoil func(slot, *node) error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	s, n, err := m.findExisting(name)
	switch {
	case err != nil:
	case n.isDir():
		err = syscall.EISDIR
	case off < 0:
		err = syscall.EINVAL
	default:
		err = spoil(s, n)
	}
	if err != nil {
		return &fs.PathError{Op: "damage", Path: name, Err: err}
	}
	return nil
}

// changeStored applies change to a range, a page at a time, both as it is seen and as it
// is on the disk.
func (n *node) changeStored(from, to int64, change func([]byte)) {
	for from < to {
		i := from / pageSize
		lo, hi := from%pageSize, min(to-i*pageSize, pageSize)
		for _, pages := range []map[int64]*page{n.pages, n.syncedPages} {
			pages[i] = pages[i].clone()
			change(pages[i][lo:hi])
		}
		n.changeUnreadable(func() { n.show(n.pages[i][lo:hi], from) })
		from += hi - lo
	}
}

// canRead reports whether a range has no unreadable sector.
func (n *node) canRead(from, to int64) bool {
	return from >= to || !slices.ContainsFunc(n.unreadable, func(at int64) bool { return at < to && from < at+sectorSize })
}

// changeUnreadable runs change, which may touch any page of n's mappings and alter which
// sectors are unreadable. Afterwards the pages that have such a sector fault.
func (n *node) changeUnreadable(change func()) {
	n.setFaulting(false)
	change()
	n.setFaulting(true)
}

func (n *node) setFaulting(faults bool) {
	for _, at := range n.unreadable {
		for _, m := range n.mappings {
			m.region.setFaulting(at, faults)
		}
	}
}
