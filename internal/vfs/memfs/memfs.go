// Package memfs is a [vfs.FS] in memory, for tests. It can fail or stall any
// call, fill up, damage a file, and show what a power cut or a killed process would leave.
//
// It promises no more than POSIX does. Until a file is synced, each of its
// written pages may be kept, lost or torn at a sector boundary, and its size may
// be the old one, the new one or one between. Until a directory is synced, each
// operation on it may be kept or lost, though a rename is atomic and operations
// on one name keep their order. Syncing a file does not sync its name.
//
// The root always exists, and relative names start from it. Files take space
// for their whole size, but memory only for what was written. The package starts
// no goroutine and reads no clock.
//
// # How it works
//
// An [FS] is a tree of nodes, each a file or a directory. A node has two states: what
// calls see, and what is synced. Every call is described as an [Op], shown to the hook,
// and then run under the FS's lock. A write changes only the first state, and a sync
// copies it to the second. [FS.Crash] copies the tree, and decides at random what is
// left of each difference between the two. The hook runs with no lock held.
package memfs

import (
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

// FS is a file system in memory. It is safe for concurrent use.
type FS struct {
	hook atomic.Pointer[func(Op) error]

	mu       sync.Mutex // guards the rest, and every node, file and mapping
	root     *node
	pending  []dirOp // operations on directories that are not durable, oldest first
	capacity int64
	used     int64
	stats    Stats
}

var _ vfs.FS = (*FS)(nil)

// Stats holds counters, which start when the FS is made.
type Stats struct {
	// BytesRead counts ReadAt and Populate, and BytesWritten counts WriteAt and
	// writes to mappings.
	BytesRead, BytesWritten int64
	// OpenFiles, which includes locks, and Mappings count those not yet closed.
	OpenFiles, Mappings int
}

// New returns an empty file system of 1 TiB.
func New() *FS { return &FS{root: newDir(), capacity: 1 << 40} }

// SetCapacity sets the size of the volume. Growing a file past it takes what
// room there is and gives ENOSPC. A removed file keeps its space for as long as
// it is open or mapped.
func (m *FS) SetCapacity(bytes int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.capacity = bytes
}

// Stats returns the counters.
func (m *FS) Stats() Stats {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.stats
}

func split(name string) []string {
	name = path.Clean("/" + filepath.ToSlash(name[len(filepath.VolumeName(name)):]))
	if name == "/" {
		return nil
	}
	return strings.Split(name[1:], "/")
}

func (m *FS) walk(parts []string) (*node, error) {
	n := m.root
	for _, part := range parts {
		if !n.isDir() {
			return nil, syscall.ENOTDIR
		}
		n = n.entries[part]
		if n == nil {
			return nil, syscall.ENOENT
		}
	}
	return n, nil
}

func (m *FS) walkToDir(parts []string) (*node, error) {
	n, err := m.walk(parts)
	if err == nil && !n.isDir() {
		return nil, syscall.ENOTDIR
	}
	return n, err
}

// find returns the slot that name stands for, and its node if it has one.
func (m *FS) find(name string) (slot, *node, error) {
	parts := split(name)
	if len(parts) == 0 {
		return slot{}, m.root, nil
	}
	dir, err := m.walkToDir(parts[:len(parts)-1])
	if err != nil {
		return slot{}, nil, err
	}
	s := slot{dir, parts[len(parts)-1]}
	return s, dir.entries[s.name], nil
}

// findExisting is find for a node that is about to lose or gain a name.
func (m *FS) findExisting(name string) (slot, *node, error) {
	s, n, err := m.find(name)
	switch {
	case err != nil:
	case n == nil:
		err = syscall.ENOENT
	case n == m.root:
		err = syscall.EBUSY
	}
	return s, n, err
}

// change applies one atomic operation to the directories.
func (m *FS) change(op ...binding) {
	for _, b := range op {
		if b.node != nil {
			b.node.refs++
		}
		if old := b.dir.entries[b.name]; old != nil {
			m.release(old)
		}
		b.applyTo(b.dir.entries)
	}
	m.pending = append(m.pending, op)
}

func (m *FS) release(n *node) {
	n.refs--
	if n.refs == 0 {
		m.used -= roundUp(n.size)
	}
}

// OpenFile implements [vfs.FS].
func (m *FS) OpenFile(name string, flag int) (vfs.File, error) {
	op := Op{Kind: OpOpen, Path: name}
	if flag&(os.O_CREATE|os.O_TRUNC) != 0 {
		op.Kind = OpCreate
	}
	var f vfs.File
	err := m.do(op, func() error {
		n, err := m.open(name, flag)
		if err == nil {
			f = m.newHandle(name, n, flag)
		}
		return err
	})
	return f, err
}

func (m *FS) open(name string, flag int) (*node, error) {
	s, n, err := m.find(name)
	switch {
	case err != nil:
		return nil, err
	case n == nil && flag&os.O_CREATE == 0:
		return nil, syscall.ENOENT
	case n == nil:
		n = newFile()
		m.change(binding{s, n})
	case flag&os.O_CREATE != 0 && flag&os.O_EXCL != 0:
		return nil, syscall.EEXIST
	case n.isDir():
		return nil, syscall.EISDIR
	case flag&os.O_TRUNC != 0:
		return n, m.resize(n, 0)
	}
	return n, nil
}

// Remove implements [vfs.FS].
func (m *FS) Remove(name string) error {
	return m.do(Op{Kind: OpRemove, Path: name}, func() error {
		s, n, err := m.findExisting(name)
		if err != nil {
			return err
		}
		if len(n.entries) > 0 {
			return syscall.ENOTEMPTY
		}
		m.change(binding{s, nil})
		return nil
	})
}

// Rename implements [vfs.FS]. Like [os.Rename], it never replaces a directory.
func (m *FS) Rename(from, to string) error {
	return m.do(Op{Kind: OpRename, Path: from, To: to}, func() error {
		src, n, err := m.findExisting(from)
		if err != nil {
			return err
		}
		dst, old, err := m.find(to)
		fromParts, toParts := split(from), split(to)
		switch {
		case err != nil:
			return err
		case old != nil && old.isDir():
			return syscall.EEXIST
		case old == n:
			return nil
		case old != nil && n.isDir():
			return syscall.ENOTDIR
		case len(toParts) > len(fromParts) && slices.Equal(toParts[:len(fromParts)], fromParts):
			return syscall.EINVAL
		}
		m.change(binding{dst, n}, binding{src, nil})
		return nil
	})
}

// Link implements [vfs.FS].
func (m *FS) Link(from, to string) error {
	return m.do(Op{Kind: OpLink, Path: from, To: to}, func() error {
		_, n, err := m.findExisting(from)
		if err != nil {
			return err
		}
		if n.isDir() {
			return syscall.EPERM
		}
		return m.add(to, n)
	})
}

// Mkdir implements [vfs.FS].
func (m *FS) Mkdir(name string) error {
	return m.do(Op{Kind: OpMkdir, Path: name}, func() error { return m.add(name, newDir()) })
}

func (m *FS) add(name string, n *node) error {
	s, old, err := m.find(name)
	if err != nil {
		return err
	}
	if old != nil {
		return syscall.EEXIST
	}
	m.change(binding{s, n})
	return nil
}

// List implements [vfs.FS].
func (m *FS) List(dir string) (names []string, err error) {
	err = m.do(Op{Kind: OpList, Path: dir}, func() error {
		n, err := m.walkToDir(split(dir))
		if err == nil {
			names = slices.Sorted(maps.Keys(n.entries))
		}
		return err
	})
	return names, err
}

// Stat implements [vfs.FS]. Every modification time is zero.
func (m *FS) Stat(name string) (info fs.FileInfo, err error) {
	err = m.do(Op{Kind: OpStat, Path: name}, func() error {
		n, err := m.walk(split(name))
		if err == nil {
			info = fileInfo{filepath.Base(name), n.size, n.isDir()}
		}
		return err
	})
	return info, err
}

// SyncDir implements [vfs.FS].
func (m *FS) SyncDir(dir string) error {
	return m.do(Op{Kind: OpSyncDir, Path: dir}, func() error {
		n, err := m.walkToDir(split(dir))
		if err != nil {
			return err
		}
		m.syncOps(func(op dirOp) bool {
			return slices.ContainsFunc(op, func(b binding) bool { return b.dir == n })
		})
		return nil
	})
}

// syncOps makes the wanted operations on directories durable, with those that they need.
func (m *FS) syncOps(want func(dirOp) bool) {
	var durable []dirOp
	durable, m.pending = choose(m.pending, want)
	for _, b := range slices.Concat(durable...) {
		b.applyTo(b.dir.syncedEntries)
	}
}

// Lock implements [vfs.FS].
func (m *FS) Lock(name string) (lock io.Closer, err error) {
	err = m.do(Op{Kind: OpLock, Path: name}, func() error {
		n, err := m.open(name, os.O_CREATE)
		if err != nil {
			return err
		}
		if n.lock != nil {
			return fmt.Errorf("%w: it is locked", wire.ErrLocked)
		}
		n.lock = m.newHandle(name, n, os.O_RDONLY)
		lock = n.lock
		return nil
	})
	return lock, err
}

// Space implements [vfs.FS].
func (m *FS) Space(dir string) (space vfs.Space, err error) {
	err = m.do(Op{Kind: OpSpace, Path: dir}, func() error {
		_, err := m.walk(split(dir))
		if err == nil {
			space = vfs.Space{TotalBytes: m.capacity, FreeBytes: m.free()}
		}
		return err
	})
	return space, err
}

func (m *FS) free() int64 { return max(0, m.capacity-m.used) / pageSize * pageSize }

type fileInfo struct {
	name string
	size int64
	dir  bool
}

func (i fileInfo) Name() string       { return i.name }
func (i fileInfo) Size() int64        { return i.size }
func (i fileInfo) IsDir() bool        { return i.dir }
func (i fileInfo) ModTime() time.Time { return time.Time{} }
func (i fileInfo) Sys() any           { return nil }

func (i fileInfo) Mode() fs.FileMode {
	if i.dir {
		return fs.ModeDir | 0o750
	}
	return 0o640
}
