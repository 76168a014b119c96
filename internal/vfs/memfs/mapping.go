package memfs

import (
	"io/fs"
	"os"
	"slices"
	"syscall"

	"github.com/reel/reel/internal/vfs"
)

// mapping is a copy of a file's contents, which every write keeps up to date.
type mapping struct {
	fs       *FS
	name     string
	node     *node
	region   *region
	writable bool
	closed   bool
}

func (h *handle) Map(n int, writable bool) (mapped vfs.Mapping, err error) {
	err = h.do(OpMap, 0, int64(n), true, func() error {
		if n == 0 {
			return syscall.EINVAL
		}
		if !h.readable || writable && !h.writable {
			return syscall.EACCES
		}
		r, err := newRegion(n)
		if err != nil {
			return err
		}
		r.setReadable(h.node.size)
		m := &mapping{fs: h.fs, name: h.name, node: h.node, region: r, writable: writable}
		for i, p := range h.node.pages {
			m.show(p.bytes(), i*pageSize)
		}
		h.node.mappings = append(h.node.mappings, m)
		h.node.setFaulting(true)
		h.node.refs++
		h.fs.stats.Mappings++
		mapped = m
		return nil
	})
	return mapped, err
}

// show copies a write to the file into the mapping, as a shared mapping would see it.
func (m *mapping) show(p []byte, off int64) {
	if end := min(int64(len(m.region.data)), m.node.size); off < end {
		copy(m.region.data[off:end], p)
	}
}

func (m *mapping) Bytes() []byte { return m.region.data }

func (m *mapping) do(kind Kind, off, n int, call func() error) error {
	return m.fs.do(Op{Kind: kind, Path: m.name, Off: int64(off), Len: int64(n)}, func() error {
		switch {
		case m.closed:
			return fs.ErrClosed
		case off < 0 || n < 0 || n > len(m.region.data)-off:
			return syscall.EINVAL
		case n > 0 && int64(off+n) > roundUp(m.node.size),
			n > 0 && !m.node.canRead(hostPages(off, n)):
			return vfs.ErrFault
		}
		return call()
	})
}

// hostPages widens a range to the host's pages, which are what a mapping faults by.
func hostPages(off, n int) (from, to int64) {
	size := os.Getpagesize()
	return int64(off / size * size), int64((off + n + size - 1) / size * size)
}

func (m *mapping) Populate(off, n int) error {
	return m.do(OpPopulate, off, n, func() error {
		m.fs.stats.BytesRead += int64(n)
		return nil
	})
}

func (m *mapping) Write(off int, p []byte) error {
	return m.do(OpMapWrite, off, len(p), func() error {
		if !m.writable {
			return syscall.EACCES
		}
		// A kernel takes bytes between the file's end and the end of its last
		// page, and then loses them. Here that mistake shows at once.
		if m.node.within(int64(off), len(p)) < len(p) {
			return vfs.ErrFault
		}
		m.node.write(p, int64(off))
		m.fs.stats.BytesWritten += int64(len(p))
		return nil
	})
}

func (m *mapping) Close() error {
	return m.fs.doAnyway(Op{Kind: OpUnmap, Path: m.name}, func(injected error) error {
		if m.closed {
			return fs.ErrClosed
		}
		m.closed = true
		m.region.revoke()
		m.node.mappings = slices.DeleteFunc(m.node.mappings, func(other *mapping) bool { return other == m })
		m.fs.stats.Mappings--
		m.fs.release(m.node)
		return injected
	})
}
