package vfs_test

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"testing"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/internal/vfs/memfs"
	"github.com/reel/reel/wire"
)

// disk is an empty directory on one of the implementations.
type disk struct {
	*testing.T
	vfs.FS
	dir string
}

func onBoth(t *testing.T, test func(d disk)) {
	t.Run("os", func(t *testing.T) { test(disk{t, vfs.OS(), t.TempDir()}) })
	t.Run("memfs", func(t *testing.T) { test(disk{t, memfs.New(), "/"}) })
}

func (d disk) path(name string) string { return filepath.Join(d.dir, name) }

func (d disk) is(err, want error) {
	d.Helper()
	if !errors.Is(err, want) {
		d.Fatalf("got error %v, want %v", err, want)
	}
}

func (d disk) ok(err error) {
	d.Helper()
	d.is(err, nil)
}

func (d disk) create(name, contents string) vfs.File {
	d.Helper()
	f, err := d.OpenFile(d.path(name), os.O_RDWR|os.O_CREATE|os.O_EXCL)
	d.ok(err)
	d.Cleanup(func() { _ = f.Close() })
	_, err = f.WriteAt([]byte(contents), 0)
	d.ok(err)
	return f
}

func (d disk) mapFile(f vfs.File, n int, writable bool) vfs.Mapping {
	d.Helper()
	m, err := f.Map(n, writable)
	d.ok(err)
	d.Cleanup(func() { _ = m.Close() })
	return m
}

func (d disk) holds(name, want string) {
	d.Helper()
	got, err := vfs.ReadFile(d.FS, d.path(name))
	d.ok(err)
	if string(got) != want {
		d.Fatalf("%s holds %q, want %q", name, got, want)
	}
}

func (d disk) lists(dir string, want ...string) {
	d.Helper()
	got, err := d.List(d.path(dir))
	d.ok(err)
	if !slices.Equal(got, want) {
		d.Fatalf("%s lists %q, want %q", dir, got, want)
	}
}

func second[T any](_ T, err error) error { return err }

func TestFilesGrowAndShrinkWithZeros(t *testing.T) {
	onBoth(t, func(d disk) {
		f := d.create("f", "abcdef")
		d.ok(f.Truncate(2))
		d.ok(second(f.WriteAt([]byte("x"), 4)))
		d.ok(f.Allocate(0, 3))
		d.holds("f", "ab\x00\x00x")
		d.ok(f.Allocate(4, 3))
		d.ok(f.Sync())
		d.holds("f", "ab\x00\x00x\x00\x00")
		if n, err := f.ReadAt(make([]byte, 9), 4); n != 3 || !errors.Is(err, io.EOF) {
			d.Fatalf("read across the end gave %d, %v", n, err)
		}
		d.is(second(f.ReadAt(make([]byte, 1), 99)), io.EOF)
		d.ok(f.Close())
		d.is(f.Close(), fs.ErrClosed)
		d.is(f.Sync(), fs.ErrClosed)
		d.is(second(f.WriteAt([]byte("x"), 0)), fs.ErrClosed)
	})
}

func TestOpenHonoursItsFlags(t *testing.T) {
	onBoth(t, func(d disk) {
		d.is(second(d.OpenFile(d.path("f"), os.O_RDWR)), fs.ErrNotExist)
		d.is(second(d.OpenFile(d.path("no/f"), os.O_RDWR|os.O_CREATE)), fs.ErrNotExist)
		d.create("f", "abc")
		d.is(second(d.OpenFile(d.path("f"), os.O_RDWR|os.O_CREATE|os.O_EXCL)), fs.ErrExist)

		f, err := d.OpenFile(d.path("f"), os.O_RDONLY)
		d.ok(err)
		if second(f.WriteAt([]byte("x"), 0)) == nil || f.Truncate(0) == nil || f.Allocate(0, 9) == nil {
			d.Fatal("a read-only file was changed")
		}
		d.is(second(f.Map(3, true)), fs.ErrPermission)
		d.ok(f.Close())
		d.holds("f", "abc")

		f, err = d.OpenFile(d.path("f"), os.O_WRONLY|os.O_TRUNC)
		d.ok(err)
		d.ok(f.Close())
		d.holds("f", "")
	})
}

func TestNamesComeAndGoWhileFilesStay(t *testing.T) {
	onBoth(t, func(d disk) {
		d.ok(d.Mkdir(d.path("sub")))
		d.is(d.Mkdir(d.path("sub")), fs.ErrExist)
		d.is(d.Mkdir(d.path("no/sub")), fs.ErrNotExist)
		f := d.create("b", "one")
		d.ok(d.create("a", "two").Close())
		d.lists(".", "a", "b", "sub")

		d.ok(d.Link(d.path("b"), d.path("sub/c")))
		d.is(d.Link(d.path("b"), d.path("a")), fs.ErrExist)
		d.ok(d.Rename(d.path("b"), d.path("a")))
		d.is(d.Rename(d.path("b"), d.path("a")), fs.ErrNotExist)
		d.ok(second(f.WriteAt([]byte("!"), 3)))
		d.holds("a", "one!")
		d.holds("sub/c", "one!")
		if info, err := d.Stat(d.path("a")); err != nil || info.Size() != 4 || info.IsDir() || info.Name() != "a" {
			d.Fatalf("Stat gave %v, %v", info, err)
		}

		d.is(d.Remove(d.path("sub")), fs.ErrExist)
		d.ok(vfs.RemoveAll(d.FS, d.path("sub")))
		d.ok(vfs.RemoveAll(d.FS, d.path("sub")))
		d.ok(d.Remove(d.path("a")))
		d.is(d.Remove(d.path("a")), fs.ErrNotExist)
		d.ok(second(f.ReadAt(make([]byte, 4), 0)))
		d.ok(d.SyncDir(d.dir))
		d.is(d.SyncDir(d.path("sub")), fs.ErrNotExist)
		d.lists(".")
	})
}

func TestALockKeepsOutItsOwnProcess(t *testing.T) {
	onBoth(t, func(d disk) {
		for range 2 {
			lock, err := d.Lock(d.path("LOCK"))
			d.ok(err)
			d.is(second(d.Lock(d.path("LOCK"))), wire.ErrLocked)
			d.is(second(d.Lock(d.path("LOCK"))), wire.ErrLocked) // a refusal must not release it
			d.ok(lock.Close())
		}
	})
}

func TestSpaceIsReported(t *testing.T) {
	onBoth(t, func(d disk) {
		if s, err := d.Space(d.dir); err != nil || s.FreeBytes <= 0 || s.FreeBytes > s.TotalBytes {
			d.Fatalf("Space gave %+v, %v", s, err)
		}
		d.is(second(d.Space(d.path("no"))), fs.ErrNotExist)
	})
}

func TestMappingsAgreeWithTheFileAsItGrows(t *testing.T) {
	onBoth(t, func(d disk) {
		const far = 100_000
		f := d.create("f", "abc")
		reader, writer := d.mapFile(f, 1<<20, false), d.mapFile(f, 1<<20, true)
		view := reader.Bytes()
		d.ok(f.Allocate(0, 2*far))
		d.ok(second(f.WriteAt([]byte("def"), far)))
		d.ok(writer.Populate(far, 5000))
		d.ok(writer.Write(far+3, []byte("ghi")))
		d.ok(f.Sync())
		d.ok(f.Close())
		d.ok(reader.Populate(1, far))

		want := make([]byte, 2*far)
		copy(want, "abc")
		copy(want[far:], "defghi")
		file, err := vfs.ReadFile(d.FS, d.path("f"))
		d.ok(err)
		if !bytes.Equal(view[:2*far], want) || !bytes.Equal(file[:2*far], want) {
			d.Fatal("the mapping or the file differs from what was written")
		}

		d.is(reader.Write(0, []byte("x")), fs.ErrPermission)
		if writer.Write(1<<20-1, []byte("xy")) == nil || writer.Populate(-1, 1) == nil {
			d.Fatal("a range outside the mapping was accepted")
		}
		d.ok(writer.Close())
		d.is(writer.Write(0, []byte("x")), fs.ErrClosed)
		d.is(writer.Close(), fs.ErrClosed)
	})
}

func TestTruncationUnderAMappingIsAnError(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("a mapped file cannot be truncated")
	}
	onBoth(t, func(d disk) {
		const size = 1 << 17
		f := d.create("f", "abc")
		d.ok(f.Allocate(0, size))
		m := d.mapFile(f, size, true)
		read := func() error {
			if m.Bytes()[size-1] != 0 {
				return wire.ErrCorrupt
			}
			return nil
		}
		d.ok(m.Write(size-1, []byte{1}))
		d.is(vfs.Guard(read), wire.ErrCorrupt)

		d.ok(f.Truncate(3))
		d.is(vfs.Guard(read), vfs.ErrFault)
		d.is(m.Write(size/2, make([]byte, 9000)), vfs.ErrFault)
		d.is(m.Populate(0, size), vfs.ErrFault)

		d.ok(f.Truncate(size))
		d.ok(vfs.Guard(read))
	})
}

func TestMkdirAllAndWriteFile(t *testing.T) {
	onBoth(t, func(d disk) {
		for _, contents := range []string{"the first", "second"} {
			d.ok(vfs.MkdirAll(d.FS, d.path("a/b")))
			d.ok(vfs.WriteFile(d.FS, d.path("a/b/f"), []byte(contents)))
			d.holds("a/b/f", contents)
			d.lists("a/b", "f")
		}
		if vfs.MkdirAll(d.FS, d.path("a/b/f")) == nil {
			d.Fatal("a file passed for a directory")
		}
	})
}
