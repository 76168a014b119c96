package state

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/reel/reel/internal/vfs/memfs"
)

func TestDamageToPebblesOptionsFileDoesNotMatter(t *testing.T) {
	disk := memfs.New()
	db, err := Open(disk, "/state", Options{})
	if err != nil {
		t.Fatal(err)
	}
	names, err := disk.List("/state")
	if err := errors.Join(err, db.SetProperty("k", []byte("v")), db.Close()); err != nil {
		t.Fatal(err)
	}
	options := names[slices.IndexFunc(names, func(name string) bool { return strings.HasPrefix(name, "OPTIONS-") })]
	if err := disk.Flip("/state/"+options, 0); err != nil {
		t.Fatal(err)
	}
	db, err = Open(disk, "/state", Options{})
	if err != nil {
		t.Fatal(err)
	}
	value, err := db.Property("k")
	if err := errors.Join(err, db.Close()); err != nil || string(value) != "v" {
		t.Fatalf("got %q, %v", value, err)
	}
}
