//go:build unix

package memfs

import (
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// region is the memory of a mapping. It lies outside the Go heap, where
// untouched pages cost nothing and where it can fault as a real mapping does:
// past the end of the file, and after Close.
type region struct {
	data     []byte
	readable int // a whole number of the host's pages, or all of data
}

func newRegion(n int) (*region, error) {
	data, err := unix.Mmap(-1, 0, n, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
	if err != nil {
		return nil, err
	}
	r := &region{data: data}
	// Tests abandon crashed file systems with their mappings open. Waiting for
	// the collector also keeps a closed mapping's addresses from quick reuse.
	runtime.AddCleanup(r, func(data []byte) { must(unix.Munmap(data)) }, data)
	return r, nil
}

func (r *region) setReadable(fileSize int64) {
	hostPage := int64(os.Getpagesize())
	n := int(min((fileSize+hostPage-1)/hostPage*hostPage, int64(len(r.data))))
	switch {
	case n > r.readable:
		must(unix.Mprotect(r.data[r.readable:n], unix.PROT_READ|unix.PROT_WRITE))
	case n < r.readable:
		must(unix.Mprotect(r.data[n:r.readable], unix.PROT_NONE))
		must(unix.Madvise(r.data[n:r.readable], unix.MADV_DONTNEED))
	}
	r.readable = n
}

// setFaulting says whether touching the host's page that holds off faults.
func (r *region) setFaulting(off int64, faults bool) {
	if off >= int64(r.readable) {
		return
	}
	access := unix.PROT_READ | unix.PROT_WRITE
	if faults {
		access = unix.PROT_NONE
	}
	from := int(off) &^ (os.Getpagesize() - 1)
	must(unix.Mprotect(r.data[from:from+1], access))
}

func (r *region) revoke() { r.setReadable(0) }

// must stops a test whose host has run out of mappings, which is no fault of
// the code under test and must not look like one.
func must(err error) {
	if err != nil {
		panic(fmt.Errorf("memfs: the host refused to change a mapping: %w", err))
	}
}
