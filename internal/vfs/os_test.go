//go:build linux || darwin

package vfs

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// A modern Linux never takes the fallbacks, so they are called by name.
func TestFallbacksForOldSystems(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	const size = 300_000
	name := filepath.Join(t.TempDir(), "f")
	check(WriteFile(OS(), name, []byte("abc")))
	f, err := OS().OpenFile(name, os.O_RDWR)
	check(err)
	defer func() { check(f.Close()) }()

	check(f.(*osFile).growWithZeros(size))
	check(f.(*osFile).growWithZeros(1))
	if got, err := ReadFile(OS(), name); err != nil || string(got) != "abc"+strings.Repeat("\x00", size-3) {
		t.Fatalf("the file grew to %d bytes, %v", len(got), err)
	}

	m, err := f.Map(2*size, false)
	check(err)
	defer func() { check(m.Close()) }()
	check(populateByLocking(m.Bytes()[:size]))
	if err := populateByLocking(m.Bytes()); !errors.Is(err, ErrFault) {
		t.Fatalf("populating past the end gave %v", err)
	}
}
