package vfs

import (
	"errors"
	"io/fs"
	"os"
	"runtime"
	"syscall"
)

var pageSize = os.Getpagesize()

type osMapping struct {
	file     *osFile
	data     []byte // nil once closed
	writable bool
}

func (f *osFile) Map(n int, writable bool) (Mapping, error) {
	if n <= 0 {
		return nil, pathError("map", f.Name(), syscall.EINVAL)
	}
	if writable && !f.writable {
		return nil, pathError("map", f.Name(), fs.ErrPermission)
	}
	data, err := f.mmap(n, writable)
	if err != nil {
		return nil, err
	}
	m := &osMapping{file: f, data: data, writable: writable}
	if writable {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.views == nil {
			f.views = make(map[*osMapping]struct{})
		}
		f.views[m] = struct{}{}
	}
	return m, nil
}

func (m *osMapping) Bytes() []byte { return m.data }

func (m *osMapping) check(off, n int) error {
	switch {
	case m.data == nil:
		return fs.ErrClosed
	case off < 0 || n < 0 || n > len(m.data)-off:
		return syscall.EINVAL
	}
	return nil
}

func (m *osMapping) Populate(off, n int) error {
	err := m.check(off, n)
	if err == nil && n > 0 {
		pages := m.data[off&^(pageSize-1) : off+n]
		if err = populate(pages, m.writable); errors.Is(err, errors.ErrUnsupported) {
			err = populateByLocking(pages)
		}
	}
	return pathError("populate", m.file.Name(), err)
}

// populateByLocking is for systems with no call that only faults pages in.
// Locking them in memory does that too. It may be refused for many reasons, so
// whether the pages are readable is found by touching them.
func populateByLocking(pages []byte) error {
	const step = 64 << 10 // the lowest usual limit on locked memory
	for at := 0; at < len(pages); at += step {
		lockAndUnlock(pages[at:min(at+step, len(pages))])
	}
	return Guard(func() error {
		var sum byte
		for at := 0; at < len(pages); at += pageSize {
			sum += pages[at]
		}
		runtime.KeepAlive(sum)
		return nil
	})
}

func (m *osMapping) Write(off int, p []byte) error {
	err := m.check(off, len(p))
	if err == nil && !m.writable {
		err = fs.ErrPermission
	}
	if err == nil {
		err = Guard(func() error {
			copy(m.data[off:], p)
			return nil
		})
	}
	if err != nil {
		return pathError("write", m.file.Name(), err)
	}
	return nil
}

func (m *osMapping) Close() error {
	m.file.mu.Lock()
	data := m.data
	m.data = nil
	delete(m.file.views, m)
	m.file.mu.Unlock()
	if data == nil {
		return pathError("unmap", m.file.Name(), fs.ErrClosed)
	}
	var err error
	if m.writable {
		err = flushView(data)
	}
	return pathError("unmap", m.file.Name(), errors.Join(err, munmap(data)))
}
