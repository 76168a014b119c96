// Package vfs is the only way in which Reel reaches a disk. It has two implementations:
// [OS], and package memfs, a file system in memory that can fail any call and show what
// a power cut would leave.
//
// # Main types
//
// An [FS] opens a [File], which can be mapped as a [Mapping]. The comments on those
// interfaces are the whole contract: they promise no more than every supported system
// does, and conformance_test.go holds both implementations to them. os.go and
// os_mapping.go have what all systems share, and the other os_*.go files have their
// system calls.
//
// # One durable write
//
// [WriteFile] shows the steps. It writes a temporary file, syncs it to make the
// contents durable, renames it into place, and syncs the directory to make the name
// durable.
//
// # Invariants
//
//   - Contents are durable only after [File.Sync], and names only after [FS.SyncDir].
//   - A failed sync may lose data for good, even if a later one succeeds.
//   - Mapped bytes are touched only under [Guard], so a fault is an error and not a
//     crash.
//
// # Lock order
//
// A mapping's lock may be held while taking that of the table of writable mappings,
// never the other way round. No lock is held while a caller's function runs.
package vfs

import (
	"io"
	"io/fs"
)

// FS is a file system. Names are in the host's syntax, and errors match the
// sentinels of io/fs and the syscall package as the host's would.
//
// Creating, renaming, linking and removing are durable only after SyncDir of
// the directory concerned.
type FS interface {
	// OpenFile opens a file with flags such as os.O_RDWR and os.O_CREATE.
	OpenFile(name string, flag int) (File, error)
	Remove(name string) error
	Rename(from, to string) error
	Link(from, to string) error
	// Mkdir creates one directory, whose parent must exist.
	Mkdir(name string) error
	// List returns the names in a directory, sorted.
	List(dir string) ([]string, error)
	Stat(name string) (fs.FileInfo, error)
	SyncDir(dir string) error
	// Lock takes an exclusive lock on a file, which it creates if need be. It
	// never waits: a lock held by this or another process gives wire.ErrLocked.
	Lock(name string) (io.Closer, error)
	// Space reports on the volume that holds dir.
	Space(dir string) (Space, error)
}

// Space is the size of a volume and how much of it this process may still use.
// Both are very large if the volume does not say.
type Space struct{ TotalBytes, FreeBytes int64 }

// File is an open file. It is safe for concurrent use.
type File interface {
	io.ReaderAt
	io.WriterAt
	io.Closer
	Size() (int64, error)
	Truncate(size int64) error
	// Allocate backs the range with disk space, and grows the file to hold it.
	// New bytes read as zeros. After a failure the file may have grown part of
	// the way. Do not write past the file's end meanwhile.
	Allocate(off, n int64) error
	// Sync makes the file's size and contents durable, including what was
	// written through its Mappings. After a failure the unsynced bytes may still
	// be readable, and yet never reach the disk, even if a later Sync succeeds.
	Sync() error
	// Map maps the first n bytes, shared. The mapping outlives Close. It may be
	// longer than the file, but bytes past the file's end must not be touched.
	// Windows cannot do that: it grows the file, or shortens the mapping if the
	// file is open for reading only.
	Map(n int, writable bool) (Mapping, error)
}

// Mapping is a file's contents in memory. Touching it can fault, so do that
// only under Guard. Close must not run beside any other use.
type Mapping interface {
	Bytes() []byte
	// Populate faults a range in by system call, so that touching it does not
	// stall the Go scheduler. A writable mapping is made ready for writing.
	Populate(off, n int) error
	// Write copies p to off in a writable mapping, and reports a fault as an
	// error. It is the only way to change a mapping, so that memfs sees it.
	Write(off int, p []byte) error
	Close() error
}
