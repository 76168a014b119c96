package vfs

import "testing"

// Like ramfs, a tmpfs with no limit and many FUSE volumes, /proc counts no blocks.
func TestAVolumeOfUnknownSizeIsNotFull(t *testing.T) {
	space, err := OS().Space("/proc")
	if err != nil || space.FreeBytes < 1<<40 || space.TotalBytes < space.FreeBytes {
		t.Fatalf("got %+v, %v", space, err)
	}
}
