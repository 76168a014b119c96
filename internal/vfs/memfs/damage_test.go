package memfs

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"syscall"
	"testing"

	"github.com/reel/reel/internal/vfs"
)

func noError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// mappedFile returns a disk with a durable file "/f" that is open and mapped.
func mappedFile(t *testing.T, data []byte) (*FS, vfs.File, vfs.Mapping) {
	t.Helper()
	m := New()
	noError(t, vfs.WriteFile(m, "/f", data))
	f, err := m.OpenFile("/f", os.O_RDWR)
	noError(t, err)
	mapped, err := f.Map(len(data), false)
	noError(t, err)
	return m, f, mapped
}

func TestDamageIsDurableAndSyncsNothingElse(t *testing.T) {
	want := bytes.Repeat([]byte{7}, 3*pageSize)
	m, f, mapped := mappedFile(t, want)
	before := m.Kill()
	_, err := f.WriteAt([]byte{9}, 0)
	noError(t, errors.Join(err, m.Flip("/f", 1), m.Zero("/f", 4000, 200), m.CutShort("/f", 9000)))

	if got, _ := vfs.ReadFile(before, "/f"); !bytes.Equal(got, want) {
		t.Error("an earlier copy of the disk was damaged too")
	}
	want = want[:9000]
	want[1] ^= 0xff
	clear(want[4000:4200])
	if got, _ := vfs.ReadFile(m.Crash(nil), "/f"); !bytes.Equal(got, want) {
		t.Error("a crash does not leave exactly the damage")
	}
	want[0] = 9
	if !bytes.Equal(mapped.Bytes()[:9000], want) {
		t.Error("the mapping does not show the damage")
	}
	noError(t, m.Delete("/f"))
	if _, err := m.Crash(nil).Stat("/f"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("after a crash, the deleted file gives %v", err)
	}
}

func TestSectorIsUnreadableUntilItIsRewrittenWhole(t *testing.T) {
	const far = 64 << 10 // in another page on any host
	m, f, mapped := mappedFile(t, make([]byte, 2*far))
	noError(t, m.MakeUnreadable("/f", far+600, 1))
	for _, rewritten := range []int{0, sectorSize - 1, sectorSize} {
		_, err := f.WriteAt(make([]byte, rewritten), far+sectorSize)
		noError(t, err)
		bad := rewritten < sectorSize
		_, err = vfs.ReadFile(m.Crash(nil), "/f")
		if errors.Is(err, syscall.EIO) != bad || errors.Is(mapped.Populate(far, 1), vfs.ErrFault) != bad {
			t.Errorf("with %d bytes rewritten, reading gives %v and populating %v", rewritten, err, mapped.Populate(far, 1))
		}
		_, err = f.ReadAt(make([]byte, sectorSize), far)
		noError(t, errors.Join(err, mapped.Populate(0, far)))
	}
}
