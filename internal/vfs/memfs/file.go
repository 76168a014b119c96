package memfs

import (
	"io"
	"io/fs"
	"os"
	"syscall"
)

// handle is an open file.
type handle struct {
	fs                 *FS
	name               string
	node               *node
	readable, writable bool
	closed             bool
}

func (m *FS) newHandle(name string, n *node, flag int) *handle {
	n.refs++
	m.stats.OpenFiles++
	return &handle{fs: m, name: name, node: n, readable: flag&os.O_WRONLY == 0, writable: flag&(os.O_WRONLY|os.O_RDWR) != 0}
}

// do makes a call on a range of the file, if the handle's mode permits it.
func (h *handle) do(kind Kind, off, n int64, permitted bool, call func() error) error {
	return h.fs.do(Op{Kind: kind, Path: h.name, Off: off, Len: n}, func() error {
		switch {
		case h.closed:
			return fs.ErrClosed
		case !permitted:
			return syscall.EBADF
		case off < 0 || n < 0:
			return syscall.EINVAL
		}
		return call()
	})
}

func (h *handle) ReadAt(p []byte, off int64) (n int, err error) {
	err = h.do(OpRead, off, int64(len(p)), h.readable, func() error {
		if !h.node.canRead(off, min(off+int64(len(p)), h.node.size)) {
			return syscall.EIO
		}
		n = h.node.within(off, len(p))
		h.node.read(p[:n], off)
		h.fs.stats.BytesRead += int64(n)
		return nil
	})
	if err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}

// within returns how many of the length bytes at off the file has.
func (n *node) within(off int64, length int) int { return int(max(0, min(int64(length), n.size-off))) }

func (h *handle) WriteAt(p []byte, off int64) (n int, err error) {
	err = h.do(OpWrite, off, int64(len(p)), h.writable, func() error {
		err := h.grow(off, int64(len(p)))
		n = h.node.within(off, len(p))
		h.node.write(p[:n], off)
		h.fs.stats.BytesWritten += int64(n)
		return err
	})
	return n, err
}

func (h *handle) grow(off, n int64) error {
	if n == 0 || off+n <= h.node.size {
		return nil
	}
	return h.fs.resize(h.node, off+n)
}

func (h *handle) Size() (size int64, err error) {
	err = h.do(OpSize, 0, 0, true, func() error {
		size = h.node.size
		return nil
	})
	return size, err
}

func (h *handle) Truncate(size int64) error {
	return h.do(OpTruncate, size, 0, h.writable, func() error { return h.fs.resize(h.node, size) })
}

func (h *handle) Allocate(off, n int64) error {
	return h.do(OpAllocate, off, n, h.writable, func() error { return h.grow(off, n) })
}

func (h *handle) Sync() error {
	return h.fs.doAnyway(Op{Kind: OpSync, Path: h.name}, func(injected error) error {
		switch {
		case h.closed:
			return fs.ErrClosed
		case injected != nil:
			h.node.failSync()
		default:
			h.node.sync()
		}
		return injected
	})
}

func (h *handle) Close() error {
	return h.fs.doAnyway(Op{Kind: OpClose, Path: h.name}, func(injected error) error {
		if h.closed {
			return fs.ErrClosed
		}
		h.closed = true
		if h.node.lock == h {
			h.node.lock = nil
		}
		h.fs.stats.OpenFiles--
		h.fs.release(h.node)
		return injected
	})
}
