package commitlog

import (
	"path/filepath"
	"runtime"
	"slices"
	"time"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

// A sync costs about the same for one batch as for many, so a durable log commits in
// groups: batches that arrive during one sync are queued, and share the next.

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

	// writebackBytes is how much of a large group is sent to the disk at a time.
	writebackBytes = 512 << 10

	// Gathering a group ends after this many yields with no new write, or this long.
	maxIdleYields = 64
	maxGather     = 200 * time.Microsecond
)

// zeros are written a page at a time. A larger write gets larger units of the
// page cache, which every small sync after it then has to go through.
var zeros [pageBytes]byte

// committer makes the active segment durable. It has no goroutine of its own and
// runs none of the owner's callbacks, so whoever needs a sync may make one. In a
// relaxed log its queue is always empty, and it only syncs.
//
// Its fields are guarded by mu, which every method needs held. Those that wait or do
// I/O release it meanwhile.
type committer struct {
	*shared
	active    *activeSegment
	committed *watermark
	onSynced  func() // called with mu held after each successful sync

	// syncing gives one goroutine the right to sync or truncate the file. Syncs of a
	// file must not overlap, since the kernel reports a failure to only one of them.
	syncing      bool
	queue        []byte // stamped batches that end at active.end
	spare        []byte // the last group's buffer, which becomes the next queue
	writes       uint64 // how many batches were ever queued
	expected     uint64 // the value of writes that gather waits for
	parentSynced bool   // the name of the log's directory is known to be durable
}

func (c *committer) queueFull() bool { return len(c.queue) >= maxQueueBytes }

// hasQueue reports whether there are batches that can be committed.
func (c *committer) hasQueue() bool { return len(c.queue) > 0 && c.err() == nil }

func (c *committer) dropBuffers() { c.queue, c.spare = nil, nil }

// enqueue adds a stamped copy of the batch p to the next group.
func (c *committer) enqueue(p []byte, stamp wire.Stamp) {
	n := len(c.queue)
	if need := n + len(p); need > cap(c.queue) { // append's small steps would copy a long queue many times
		c.queue = slices.Grow(c.queue, max(min(3*need, maxQueueBytes+len(p))-n, len(p)))
	}
	c.queue = append(c.queue, p...)
	stamp.Put(c.queue[n:], c.active.place(c.active.end.pos))
	c.writes++
}

// awaitQueueRoom returns once the queue is not full. It does not leave that to the
// commit loop, which may be in a callback that is waiting for our caller.
func (c *committer) awaitQueueRoom() error {
	for c.queueFull() && c.err() == nil {
		c.commitOrWait()
	}
	return c.err()
}

// sync returns once all that is written so far is durable. A change of the active
// segment means that it is, since a segment is synced before it is sealed.
func (c *committer) sync() error {
	s, end := c.active.segment, c.active.end.pos
	for c.err() == nil && c.active.segment == s && c.active.synced.pos < end {
		c.commitOrWait()
	}
	return c.err()
}

// commitOrWait commits a group, or waits for a change if another goroutine is syncing.
func (c *committer) commitOrWait() {
	if c.syncing {
		c.changed.Wait()
	} else {
		c.commit()
	}
}

// forceSync syncs the active segment even if nothing was written.
func (c *committer) forceSync() error {
	for c.syncing {
		c.changed.Wait()
	}
	if c.err() == nil {
		c.commit()
	}
	return c.err()
}

// acquireFile waits for a sync in progress, and keeps others out until releaseFile.
func (c *committer) acquireFile() {
	for c.syncing {
		c.changed.Wait()
	}
	c.syncing = true
}

func (c *committer) releaseFile() {
	c.syncing = false
	c.changed.Broadcast()
}

// commit writes the queue, if any, and syncs the active segment. No other goroutine
// may be syncing. An error fails the log, which is where callers look for it.
func (c *committer) commit() {
	a := *c.active // a copy, since writes go on while mu is released
	group, parentSynced := c.queue, c.parentSynced
	c.queue, c.spare = c.spare[:0], nil
	zeroTo := c.planZeros(len(group))
	c.syncing = true
	c.changed.Broadcast() // the queue has room again

	c.mu.Unlock()
	err := c.pool.withFile(a.file, func(f vfs.File) error { return flush(f, group, a.end.pos, zeroTo) })
	if err == nil && a.needsDirSync {
		// Sync the directory too, or a power cut can lose the segment's name.
		err = c.pool.syncDir(c.dir)
		if err == nil && !parentSynced {
			err = c.pool.syncDir(filepath.Dir(c.dir))
		}
	}
	if err == nil {
		err = c.tail.cover(a.file.path, a.end.pos, a.allocated)
	}
	if err == nil {
		a.saveIndex(c.shared, checkpointInterval)
	}
	c.mu.Lock()

	c.releaseFile()
	if err != nil {
		_ = c.fail(err)
		return
	}
	c.active.synced, c.active.saved, c.active.zeroed = a.end, a.saved, max(a.zeroed, zeroTo)
	c.active.needsDirSync, c.active.needsSync = false, false
	c.parentSynced = parentSynced || a.needsDirSync
	c.spare = group
	switch {
	case c.replicated:
		// Raft may read the bytes, but their offsets stay hidden until Expose.
		c.committed.position.Store(a.position + int64(a.end.pos))
	case !c.relaxed:
		c.committed.set(a.segment, a.end)
	}
	c.onSynced()
}

// planZeros returns the position up to which zeros should follow a group of n bytes,
// or 0 if none should.
func (c *committer) planZeros(n int) int {
	a := c.active
	if n == 0 || n > maxSmallGroup || a.end.pos < a.zeroed {
		return 0
	}
	ahead := min(max(n*zeroedGroups, minZeroAhead), maxZeroAhead)
	return min((a.end.pos+ahead)&^(pageBytes-1), a.allocated)
}

// expectWrites tells gather that n waiters were just released, each of which is likely
// to write again at once.
func (c *committer) expectWrites(n int) { c.expected = c.writes + uint64(n) }

// gather gives the writers that the last group released a moment to join the
// next. Without it they settle into two groups that alternate, and each sync
// carries half of what it could.
func (c *committer) gather() {
	if c.writes >= c.expected {
		return
	}
	began := time.Now()
	for idle := 0; idle < maxIdleYields && c.writes < c.expected && !c.queueFull(); idle++ {
		before := c.writes
		c.unlocked(runtime.Gosched)
		if c.writes > before {
			idle = 0
		}
		if time.Since(began) > maxGather {
			break
		}
	}
	c.expected = 0
}

// flush writes a group that ends at end and then zeros up to zeroTo, and syncs.
func flush(f vfs.File, group []byte, end, zeroTo int) error {
	if err := writeWithWriteback(f, group, end-len(group)); err != nil {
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

// writeWithWriteback writes p at pos in pieces, so that the disk works on each while the
// next is being copied. They end on multiples of their size, which spares a page
// from being written to while it is on its way to the disk.
func writeWithWriteback(f vfs.File, p []byte, pos int) error {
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
