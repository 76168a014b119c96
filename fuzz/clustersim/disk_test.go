package clustersim

import (
	"sync"
	"syscall"
	"time"

	"github.com/reel/reel/internal/vfs/memfs"
)

// capacity is that of a disk that is not full.
const capacity = 1 << 40

// disk is the hook of a node's file system, for one run of its process. It makes calls
// fail or hang, and knows what has been synced lately.
type disk struct {
	fs *memfs.FS

	mu       sync.Mutex
	full     bool
	fails    func(memfs.Op) bool // nil unless it is failing
	hung     bool
	released chan struct{} // closed to let the calls that hang go on

	// Once countdown more calls have changed the disk, the next is sent to held, and the
	// disk hangs.
	countdown int
	held      chan memfs.Op

	unsynced map[string]int64 // by file, the lowest offset written since its last sync
	synced   []syncedRange    // oldest first
}

// syncedRange says that a file was synced from an offset on.
type syncedRange struct {
	file string
	from int64
	at   time.Time
}

func watchDisk(fs *memfs.FS) *disk {
	d := &disk{fs: fs, released: make(chan struct{}), unsynced: map[string]int64{}}
	fs.SetHook(d.intercept)
	return d
}

// carryOver returns the disk as the next process finds it, still full or failing.
func (d *disk) carryOver(fs *memfs.FS) *disk {
	next := watchDisk(fs)
	next.full, next.fails = d.full, d.fails
	return next
}

func (d *disk) intercept(op memfs.Op) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.held != nil && op.Mutates() {
		d.countdown--
		if d.countdown < 0 {
			d.held <- op
			d.held, d.hung = nil, true
		}
	}
	if released := d.released; d.hung && touchesDevice(op) {
		d.mu.Unlock()
		<-released
		d.mu.Lock()
	}
	if d.fails != nil && d.fails(op) {
		return syscall.EIO
	}
	from, written := d.unsynced[op.Path]
	switch {
	case op.Kind == memfs.OpWrite && (!written || op.Off < from):
		d.unsynced[op.Path] = op.Off
	case op.Kind == memfs.OpSync && written:
		d.synced = append(d.synced, syncedRange{op.Path, from, time.Now()})
		delete(d.unsynced, op.Path)
	}
	return nil
}

// touchesDevice reports whether a kernel would need the device for a call.
func touchesDevice(op memfs.Op) bool {
	return op.Mutates() || op.Kind == memfs.OpRead || op.Kind == memfs.OpPopulate
}

func (d *disk) change(f func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	f()
}

func (d *disk) hangs() (hung bool) {
	d.change(func() { hung = d.hung })
	return hung
}

func (d *disk) broken() bool { return d.full || d.fails != nil || d.hangs() }

// holdAfter has the disk hang once so many more calls have changed it. The channel gets
// the first call that hangs.
func (d *disk) holdAfter(calls int) <-chan memfs.Op {
	held := make(chan memfs.Op, 1)
	d.change(func() { d.countdown, d.held = calls, held })
	return held
}

// release ends a hang.
func (d *disk) release() {
	d.change(func() {
		close(d.released)
		d.hung, d.held, d.released = false, nil, make(chan struct{})
	})
}

func (d *disk) mend() {
	d.change(func() { d.full, d.fails = false, nil })
	d.fs.SetCapacity(capacity)
	d.release()
}

// freshlySynced returns, for each file that was synced within confirmedLag, the offset
// from which it was.
func (d *disk) freshlySynced() map[string]int64 {
	fresh := map[string]int64{}
	d.change(func() {
		for _, r := range d.synced {
			if from, ok := fresh[r.file]; time.Since(r.at) <= confirmedLag && (!ok || r.from < from) {
				fresh[r.file] = r.from
			}
		}
	})
	return fresh
}

// breakDisk has a running node's disk fill, fail or hang.
func (s *sim) breakDisk() {
	n := s.victim(func(n *node) bool { return n.up() && !n.disk.broken() && s.mayBeFaulty(n) })
	if n == nil {
		return
	}
	n.faulty = true
	d := n.disk
	switch s.rng.IntN(3) {
	case 0:
		space, _ := d.fs.Space("/") // the root exists
		free := pick[int64](s, 0, 0, 8<<10, 64<<10)
		s.note("the disk of %s fills, to %d bytes free", n.name, free)
		d.change(func() { d.full = true })
		d.fs.SetCapacity(space.TotalBytes - space.FreeBytes + free)
	case 1:
		// A disk that fails only some calls leads a node further into its error paths.
		calls, period := 0, pick(s, 1, 1, 3, 10)
		kinds := pick(s, "syncs", "changes", "reads and changes")
		s.note("the disk of %s fails one in %d %s", n.name, period, kinds)
		d.change(func() {
			d.fails = func(op memfs.Op) bool {
				if !touchesDevice(op) || kinds == "changes" && !op.Mutates() || kinds == "syncs" && op.Kind != memfs.OpSync {
					return false
				}
				calls++
				return calls%period == 0
			}
		})
	default:
		s.note("the disk of %s hangs", n.name)
		d.change(func() { d.hung = true })
	}
	s.appendTo(pick(s, s.topics...), 1+s.rng.IntN(4))
	if s.oneIn(8) {
		time.Sleep(11 * time.Second) // until the node gives up on its disk
	}
}

func (s *sim) mendDisks() {
	for _, n := range s.nodes {
		if n.disk.broken() {
			s.note("the disk of %s works again", n.name)
			n.disk.mend()
		}
	}
}
