//go:build linux || darwin

package vfs

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

var fullErrors = []error{unix.ENOSPC, unix.EDQUOT}

const errLockHeld = unix.EWOULDBLOCK

func openFile(name string, flag int) (*os.File, error) {
	return os.OpenFile(name, flag, fileMode)
}

func (osFS) Rename(from, to string) error { return os.Rename(from, to) }

func (osFS) SyncDir(dir string) error {
	d, err := openFile(dir, os.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	return errors.Join(d.Sync(), d.Close())
}

func (osFS) Space(dir string) (Space, error) {
	var st unix.Statfs_t
	if err := ignoringEINTR(func() error { return unix.Statfs(dir, &st) }); err != nil {
		return Space{}, pathError("statfs", dir, err)
	}
	if st.Blocks == 0 { // ramfs, a tmpfs with no limit and many FUSE volumes keep no count
		const plenty = 1 << 50 // huge, but small enough for Pebble to multiply by 100
		return Space{TotalBytes: plenty, FreeBytes: plenty}, nil
	}
	block := blockSize(&st)
	return Space{TotalBytes: int64(st.Blocks) * block, FreeBytes: int64(st.Bavail) * block}, nil
}

// Unlike a POSIX record lock, a flock belongs to the open file and not to the
// process, so it keeps out a second Lock in this process too.
func lock(fd uintptr) error   { return unix.Flock(int(fd), unix.LOCK_EX|unix.LOCK_NB) }
func unlock(fd uintptr) error { return unix.Flock(int(fd), unix.LOCK_UN) }

func (f *osFile) mmap(n int, writable bool) (data []byte, err error) {
	prot := unix.PROT_READ
	if writable {
		prot |= unix.PROT_WRITE
	}
	err = control(f.File, "map", func(fd uintptr) (err error) {
		data, err = unix.Mmap(int(fd), 0, n, prot, unix.MAP_SHARED)
		return err
	})
	return data, err
}

func munmap(data []byte) error { return unix.Munmap(data) }

func lockAndUnlock(pages []byte) {
	if unix.Mlock(pages) == nil {
		_ = unix.Munlock(pages) // unmapping unlocks them at the latest
	} else {
		_ = unix.Madvise(pages, unix.MADV_WILLNEED) // a hint
	}
}
