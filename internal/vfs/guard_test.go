package vfs_test

import (
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"testing"

	"github.com/reel/reel/internal/vfs"
)

func TestGuardLetsOtherPanicsThrough(t *testing.T) {
	var nowhere *[1 << 20]byte
	for name, f := range map[string]func() error{
		"panic":           func() error { panic("a bug") },
		"nil dereference": func() error { nowhere[0]++; return nil },
		"far from nil":    func() error { nowhere[len(nowhere)-1]++; return nil },
	} {
		t.Run(name, func(t *testing.T) {
			defer func() {
				if recover() == nil || debug.SetPanicOnFault(false) {
					t.Error("the panic was swallowed, or the goroutine stayed guarded")
				}
			}()
			_ = vfs.Guard(f)
		})
	}
}

func TestGuardLetsAGoroutineExit(t *testing.T) {
	returned := make(chan bool, 2)
	go func() {
		defer func() { returned <- false }()
		_ = vfs.Guard(func() error { runtime.Goexit(); return nil })
		returned <- true
	}()
	if <-returned {
		t.Fatal("Guard returned after Goexit")
	}
}

func realMapping(tb testing.TB) vfs.Mapping {
	f, err := vfs.OS().OpenFile(filepath.Join(tb.TempDir(), "f"), os.O_RDWR|os.O_CREATE)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = f.Close() })
	if err := f.Allocate(0, 4096); err != nil {
		tb.Fatal(err)
	}
	m, err := f.Map(4096, true)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = m.Close() })
	return m
}

func TestGuardedAccessDoesNotAllocate(t *testing.T) {
	m, record := realMapping(t), []byte{1}
	allocs := testing.AllocsPerRun(100, func() {
		var got byte
		if m.Write(0, record) != nil || vfs.Guard(func() error { got = m.Bytes()[0]; return nil }) != nil || got != 1 {
			t.Fatal("the byte did not come back")
		}
	})
	if allocs != 0 {
		t.Fatalf("%v allocations", allocs)
	}
}

func BenchmarkMappingWrite(b *testing.B) {
	m, record := realMapping(b), make([]byte, 100)
	for b.Loop() {
		if err := m.Write(0, record); err != nil {
			b.Fatal(err)
		}
	}
}
