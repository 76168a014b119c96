package memfs

import (
	"fmt"
	"io/fs"
)

// Kind is the kind of a call.
type Kind uint8

// The kinds from OpCreate on are those that mutate.
const (
	OpOpen Kind = iota // OpenFile with neither O_CREATE nor O_TRUNC
	OpClose
	OpList
	OpStat
	OpSpace
	OpSize
	OpRead
	OpMap
	OpPopulate
	OpUnmap
	OpCreate // any other OpenFile
	OpLock
	OpRemove
	OpRename
	OpLink
	OpMkdir
	OpSyncDir
	OpWrite
	OpMapWrite // Mapping.Write
	OpTruncate
	OpAllocate
	OpSync
)

var kindNames = [...]string{
	"open", "close", "list", "stat", "space", "size", "read", "map", "populate", "unmap",
	"create", "lock", "remove", "rename", "link", "mkdir", "syncdir", "write", "mapwrite", "truncate", "allocate", "sync",
}

func (k Kind) String() string { return kindNames[k] }

// Op describes a call that is about to be made.
type Op struct {
	Kind Kind
	// Path is the name as the caller gave it, to this call or when it opened the
	// file. To is the new name in a rename or a link.
	Path, To string
	// Off and Len give the range, for calls that have one. Off is the new size in a truncate.
	Off, Len int64
}

// Mutates reports whether the call can change what a crash would leave.
func (o Op) Mutates() bool { return o.Kind >= OpCreate }

func (o Op) String() string {
	switch {
	case o.To != "":
		return fmt.Sprintf("%v %q %q", o.Kind, o.Path, o.To)
	case o.Off != 0 || o.Len != 0:
		return fmt.Sprintf("%v %q %d+%d", o.Kind, o.Path, o.Off, o.Len)
	}
	return fmt.Sprintf("%v %q", o.Kind, o.Path)
}

// SetHook has hook called before every call, on the caller's goroutine and with
// no lock held, so it may block or use the FS. A nil hook removes it.
//
// If hook returns an error, the call returns it, wrapped, and does nothing. There
// are two exceptions, both as on Linux. Closing a file or a mapping closes it all
// the same. And a failed Sync marks the file's unsynced pages clean: they can be
// read, but reach the disk only if they are written again.
func (m *FS) SetHook(hook func(op Op) error) {
	if hook == nil {
		m.hook.Store(nil)
		return
	}
	m.hook.Store(&hook)
}

// do runs call under the lock, unless the hook fails it.
func (m *FS) do(op Op, call func() error) error {
	return m.doAnyway(op, func(injected error) error {
		if injected != nil {
			return injected
		}
		return call()
	})
}

// doAnyway runs call under the lock, and gives it the hook's error.
func (m *FS) doAnyway(op Op, call func(injected error) error) error {
	var injected error
	if hook := m.hook.Load(); hook != nil {
		injected = (*hook)(op)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := call(injected); err != nil {
		return &fs.PathError{Op: op.Kind.String(), Path: op.Path, Err: err}
	}
	return nil
}
