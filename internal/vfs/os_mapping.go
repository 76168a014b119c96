package vfs

import (
	"errors"
	"io/fs"
	"os"
	"runtime"
	"slices"
	"sync"
	"syscall"
)

// [File.Sync] promises to cover what was written through mappings. Linux does that by
// itself, but macOS and Windows must be told to write each mapping back first. So this
// file keeps a table of the writable mappings, beside the code that maps and populates.

var pageSize = os.Getpagesize()

type osMapping struct {
	file     *osFile
	writable bool

	mu   sync.Mutex // keeps data mapped while it is written back
	data []byte     // nil once closed
}

// writableMappings holds the open writable mappings. They are kept by the file's name,
// since a mapping outlives its descriptor and a Sync through any other must cover it.
var writableMappings = struct {
	sync.Mutex
	byName map[string][]*osMapping
}{byName: map[string][]*osMapping{}}

// flushMappings writes back every writable mapping of the named file.
func flushMappings(name string) error {
	writableMappings.Lock()
	mappings := writableMappings.byName[name]
	writableMappings.Unlock()
	for _, m := range mappings {
		if err := m.flush(); err != nil {
			return err
		}
	}
	return nil
}

func (m *osMapping) flush() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.data == nil {
		return nil
	}
	return flushMapping(m.data)
}

func (m *osMapping) register() {
	writableMappings.Lock()
	defer writableMappings.Unlock()
	writableMappings.byName[m.file.Name()] = append(writableMappings.byName[m.file.Name()], m)
}

func (m *osMapping) unregister() {
	writableMappings.Lock()
	defer writableMappings.Unlock()
	name := m.file.Name()
	// A copy, because flushMappings may be reading the slice.
	rest := slices.DeleteFunc(slices.Clone(writableMappings.byName[name]), func(other *osMapping) bool { return other == m })
	writableMappings.byName[name] = rest
	if len(rest) == 0 {
		delete(writableMappings.byName, name)
	}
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
		m.register()
	}
	return m, nil
}

func (m *osMapping) Bytes() []byte { return m.data }

// check returns an error unless the mapping is open and holds the range.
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
		err = populate(pages, m.writable)
		if errors.Is(err, errors.ErrUnsupported) {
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
	m.mu.Lock()
	defer m.mu.Unlock()
	data := m.data
	m.data = nil
	if data == nil {
		return pathError("unmap", m.file.Name(), fs.ErrClosed)
	}
	var err error
	if m.writable {
		err = flushMapping(data)
		m.unregister()
	}
	return pathError("unmap", m.file.Name(), errors.Join(err, munmap(data)))
}
