package commitlog

import (
	"path/filepath"
	"runtime"
	"slices"
	"time"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

const (
	// maxQueueBytes is how much may wait for the next group before Write blocks.
	maxQueueBytes = 4 << 20

	// A sync that fills newly allocated blocks has to save the file's map of blocks
	// too, which takes nearly as long again. So zeros are written ahead, enough for
	// many groups at a time. Large groups would gain less than the zeros cost.
	maxSmallGroup = 64 << 10
	zeroedGroups  = 64
	minZeroAhead  = 64 << 10
	maxZeroAhead  = 1 << 20

	// writebackBytes is the piece of a large group that goes to the disk by itself.
	writebackBytes = 512 << 10

	// Gathering a group ends after this many yields with no new write, or this long.
	gatherPatience = 64
	maxGather      = 200 * time.Microsecond
)

// zeros are written a page at a time. A larger write gets larger units of the
// page cache, which every small sync after it then has to go through.
var zeros [pageBytes]byte

// committer is the state of writing and syncing the active segment.
type committer struct {
	// syncing says that some goroutine has the disk. Syncs of a file must not
	// overlap, since the kernel reports a failure to only one of them.
	syncing      bool
	queue, spare []byte // stamped batches that end at tail.end, and the last group's buffer
	writes       uint64 // ever queued
	expected     uint64 // what writes will be once the writers last released are back
	unsettled    bool   // see secure
	rooted       bool   // the directory's own name is known to be durable
}

func (l *Log) enqueue(p []byte, stamp wire.Stamp) {
	n := len(l.queue)
	if need := n + len(p); need > cap(l.queue) { // append's small steps would copy a long queue many times
		l.queue = slices.Grow(l.queue, max(min(3*need, maxQueueBytes+len(p))-n, len(p)))
	}
	l.queue = append(l.queue, p...)
	stamp.Put(l.queue[n:], l.tail.place(l.tail.end.pos))
	l.writes++
}

// awaitQueue waits for room in the queue. It makes that room itself if the disk
// is free, since the driver may be in a callback that is waiting for our caller.
func (l *Log) awaitQueue() error {
	for len(l.queue) >= maxQueueBytes && l.Err() == nil {
		if l.syncing {
			l.changed.Wait()
		} else {
			l.commit()
		}
	}
	return l.Err()
}

// Sync makes everything that was written before the call durable. It is cheap
// if that is so already, and it does not hold up Write.
func (l *Log) Sync() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.sync()
}

func (l *Log) sync() error {
	s, end := l.tail.segment, l.tail.end.pos
	for l.Err() == nil && l.tail.segment == s && l.tail.synced.pos < end {
		if l.syncing {
			l.changed.Wait()
		} else {
			l.commit()
		}
	}
	return l.Err()
}

// settle syncs the active segment even if nothing was written.
func (l *Log) settle() error {
	for l.syncing {
		l.changed.Wait()
	}
	if l.Err() == nil {
		l.commit()
	}
	return l.Err()
}

func (l *Log) takeDisk() {
	for l.syncing {
		l.changed.Wait()
	}
	l.syncing = true
}

func (l *Log) leaveDisk() {
	l.syncing = false
	l.changed.Broadcast()
}

// commit writes the queue, if any, and syncs the active segment. The disk must be
// free. It leaves callbacks to the driver, so any goroutine may call it.
func (l *Log) commit() {
	t := l.tail
	group, rooted := l.queue, l.rooted
	l.queue, l.spare = l.spare[:0], nil
	zeroTo := l.planZeros(len(group))
	l.syncing = true
	l.changed.Broadcast()

	l.mu.Unlock()
	err := l.pool.withFile(t.file, func(f vfs.File) error { return flush(f, group, t.end.pos, zeroTo) })
	if err == nil && t.unlisted {
		// Sync the directory too, or a power cut can lose the segment's name.
		if err = l.pool.syncDir(l.dir); err == nil && !rooted {
			err = l.pool.syncDir(filepath.Dir(l.dir))
		}
	}
	if err == nil {
		t.saved = l.saveCheckpoint(t.segment, t.index, t.saved, checkpointInterval)
	}
	l.mu.Lock()

	l.leaveDisk()
	if err != nil {
		_ = l.fail(err) // callers look at Err
		return
	}
	l.tail.synced, l.tail.saved, l.tail.zeroed = t.end, t.saved, max(t.zeroed, zeroTo)
	l.tail.unlisted, l.rooted, l.unsettled = false, rooted || t.unlisted, false
	if l.spare = group; l.replicated {
		l.committed.position.Store(t.position + int64(t.end.pos))
	} else if !l.relaxed {
		l.committed.set(t.segment, t.end)
		l.kick()
	}
	if l.resting || (l.mapped != nil && (l.mapped.borrowed || l.pool.crowded())) {
		l.shed()
	}
}

// planZeros returns how far zeros should follow a group of n bytes, or 0.
func (l *Log) planZeros(n int) int {
	t := &l.tail
	if n == 0 || n > maxSmallGroup || t.end.pos < t.zeroed {
		return 0
	}
	ahead := min(max(n*zeroedGroups, minZeroAhead), maxZeroAhead)
	return min((t.end.pos+ahead)&^(pageBytes-1), t.allocated)
}

// flush writes a group that ends at end and then zeros up to zeroTo, and syncs.
func flush(f vfs.File, group []byte, end, zeroTo int) error {
	if err := writeForSync(f, group, end-len(group)); err != nil {
		return err
	}
	for end < zeroTo {
		n := min(zeroTo-end, pageBytes-end%pageBytes)
		if _, err := f.WriteAt(zeros[:n], int64(end)); err != nil {
			return err
		}
		end += n
	}
	return f.Sync()
}

// writeForSync writes p at pos in pieces, so that the disk works on each while the
// next is being copied. They end on multiples of their size, which spares a page
// from being written to while it is on its way to the disk.
func writeForSync(f vfs.File, p []byte, pos int) error {
	for len(p) > 0 {
		n := writebackBytes - pos%writebackBytes
		if len(p) < n+writebackBytes/2 {
			n = len(p)
		}
		if _, err := f.WriteAt(p[:n], int64(pos)); err != nil {
			return err
		}
		if n < len(p) {
			if err := vfs.StartWriteback(f, int64(pos), int64(n)); err != nil {
				return err
			}
		}
		p, pos = p[n:], pos+n
	}
	return nil
}

// gather gives the writers that the last group released a moment to join the
// next. Without it they settle into two groups that take turns, and each sync
// carries half of what it could.
func (l *Log) gather() {
	if l.writes >= l.expected {
		return
	}
	began := time.Now()
	for idle := 0; idle < gatherPatience && l.writes < l.expected && len(l.queue) < maxQueueBytes; idle++ {
		before := l.writes
		l.unlocked(runtime.Gosched)
		if l.writes > before {
			idle = 0
		}
		if time.Since(began) > maxGather {
			break
		}
	}
	l.expected = 0
}
