//go:build !unix

package memfs

// region is the memory of a mapping. On the Go heap it cannot fault, so a reader
// that outlives Close is shown garbage instead.
type region struct {
	data     []byte
	readable int
}

func newRegion(n int) (*region, error) { return &region{data: make([]byte, n)}, nil }

func (r *region) setReadable(fileSize int64) { r.readable = int(min(fileSize, int64(len(r.data)))) }

func (r *region) setFaulting(int64, bool) {}

func (r *region) revoke() {
	for i := range r.readable {
		r.data[i] = 0xdb
	}
}
