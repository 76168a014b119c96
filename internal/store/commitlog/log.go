// Package commitlog stores batches in order, in a directory of segment files.
//
// A durable log queues writes and commits them in groups, with one write and
// one sync. A relaxed log copies each write into a mapping, and is synced when
// its owner says so. Either is read through read-only mappings. The formats and
// the rules of recovery are in docs/disk-format.md.
//
// Log.mu may be held while taking Pool.mu, never the other way round. Neither
// is held across a system call or a callback: whoever needs another goroutine's
// I/O to end waits on a condition variable.
package commitlog

import (
	"cmp"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/reel/reel/wire"
)

const (
	// DefaultSegmentBytes is the size of a segment unless Options say otherwise.
	DefaultSegmentBytes = MaxSegmentBytes
	// MaxSegmentBytes is the largest size that Options may ask for.
	MaxSegmentBytes = 1 << 30
)

// Mark is what a log's owner saves about it elsewhere, and gives back to Open.
// Synced and Time may lag, but are never ahead of the disk.
type Mark struct {
	// Start is the first retained offset. It is saved before [Log.Trim] is called.
	Start wire.Offset
	// Synced is the end of what is durable.
	Synced wire.Offset
	// Time is the latest append time.
	Time int64
}

// Options configure a Log.
type Options struct {
	// SegmentBytes is the size at which a segment is sealed. A segment of one
	// batch may exceed it. Zero means DefaultSegmentBytes.
	SegmentBytes int64
	// Relaxed commits a write once the kernel has it. The owner calls Sync.
	Relaxed bool
	// Replicated makes it a Raft log, which is never relaxed: see replica.go. It
	// opens with Mark.Synced exposed.
	Replicated bool
	Mark       Mark
	// OnCommit is called after a durable log's Committed has advanced and before
	// waiters are released, and once when a log of either kind fails. No lock of
	// the log is held. It runs on a goroutine of the log's or inside Wait, never
	// inside another method, and no other method but Close waits for it.
	OnCommit func()
	Logger   *slog.Logger
}

// Log is a sequence of batches with dense offsets. It is safe for concurrent
// use, except that the caller serializes Write and Roll. An idle Log has no
// goroutine and no timer.
type Log struct {
	pool       *Pool
	dir        string
	relaxed    bool
	replicated bool
	onCommit   func()
	logger     *slog.Logger

	// These are read without a lock, and changed under mu.
	segments     atomic.Pointer[[]*segment] // oldest first; the last is active
	start        atomic.Uint64
	committed    frontier
	written      *frontier      // &committed in a relaxed log
	announced    *atomic.Uint64 // what Wait may return for; &committed.offset in a relaxed log
	hotFrom      atomic.Int64   // bytes from this position on were written lately
	segmentBytes atomic.Int64
	failure      atomic.Pointer[error]
	closed       atomic.Bool

	mu      sync.Mutex // guards the rest
	changed sync.Cond  // some goroutine has given up a role, or made room in the queue
	tail    tail
	time    int64 // latest append time
	closing bool
	writer
	committer
	announcer
}

// frontier is a boundary between batches that can be read without a lock. Its
// position is stored first, so it is never behind an offset loaded before it.
type frontier struct {
	offset   atomic.Uint64
	position atomic.Int64 // in bytes, from the start of the log's first segment ever
}

func (f *frontier) set(s *segment, at spot) {
	f.position.Store(s.position + int64(at.pos))
	f.offset.Store(uint64(at.offset))
}

// tail is the state of the active segment.
type tail struct {
	*segment
	file      *handle // nil until the segment has a file
	end       spot    // of what is written or queued
	synced    spot
	allocated int // size of the file
	zeroed    int // the disk has real blocks up to here
	index     index
	saved     checkpoint
	unlisted  bool // the file's name may not be durable
}

// Open opens the log in dir, which is created by the first write.
//
// It reads only the tail, and whatever it exposes is durable. A torn tail is
// cut off. Damage is logged and left in place, and no offset below
// o.Mark.Synced is given out again.
func Open(p *Pool, dir string, o Options) (*Log, error) {
	if o.SegmentBytes < 0 || o.SegmentBytes > MaxSegmentBytes {
		return nil, fmt.Errorf("%w segment size %d: the limit is %d bytes", wire.ErrInvalid, o.SegmentBytes, MaxSegmentBytes)
	}
	l := &Log{pool: p, dir: dir, relaxed: o.Relaxed, replicated: o.Replicated, onCommit: o.OnCommit, logger: o.Logger}
	if l.logger == nil {
		l.logger = slog.New(slog.DiscardHandler)
	}
	l.written, l.announced = &l.committed, &l.committed.offset
	if !l.relaxed {
		l.written, l.announced = new(frontier), new(atomic.Uint64)
	}
	l.changed.L = &l.mu
	l.driver = l.drive
	l.SetSegmentBytes(o.SegmentBytes)
	if err := l.recover(o.Mark); err != nil {
		l.releaseSegments()
		return nil, fmt.Errorf("open log %q: %w", dir, err)
	}
	return l, nil
}

// Close syncs the log and completes its waiters, so it must not be called from
// a callback. It returns the log's failure, if any. Mappings that readers still
// pin are closed when they are released.
func (l *Log) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closing {
		return nil
	}
	l.closing = true
	l.changed.Broadcast()
	for l.preparing {
		l.changed.Wait()
	}
	err := l.finishSegment()
	if l.fallback != nil {
		l.fallback.Stop()
	}
	l.closed.Store(true)
	if l.hasNews() {
		l.kick()
	}
	for l.kicked || l.driving || l.background > 0 {
		l.changed.Wait()
	}
	l.queue, l.spare = nil, nil
	l.unlocked(l.releaseSegments)
	return err
}

func (l *Log) releaseSegments() {
	if segments := l.segments.Load(); segments != nil {
		for _, s := range *segments {
			l.pool.retire(s)
		}
	}
	l.pool.closeFile(l.tail.file)
}

// unlocked runs f without l.mu, which the caller holds.
func (l *Log) unlocked(f func()) {
	l.mu.Unlock()
	defer l.mu.Lock()
	f()
}

// Err returns nil, or an error that wraps [wire.ErrFailed] once a write or a
// sync has failed. The log then refuses writes until it is opened again.
func (l *Log) Err() error {
	if err := l.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// fail stops the log for good, and returns its failure. The caller holds l.mu.
func (l *Log) fail(cause error) error {
	if l.Err() == nil {
		err := fmt.Errorf("%w: log %q: %w", wire.ErrFailed, l.dir, cause)
		l.failure.Store(&err)
		l.failureIsNews = true
		l.kick()
		l.changed.Broadcast()
	}
	return l.Err()
}

func (l *Log) errClosed() error { return fmt.Errorf("log %q is %w", l.dir, wire.ErrClosed) }

// Start returns the first retained offset.
func (l *Log) Start() wire.Offset { return wire.Offset(l.start.Load()) }

// Committed returns the end of what can be read.
func (l *Log) Committed() wire.Offset { return wire.Offset(l.committed.offset.Load()) }

// Written returns the offset that the next write will get.
func (l *Log) Written() wire.Offset { return wire.Offset(l.written.offset.Load()) }

// Bytes returns the size of the retained batches, committed or not. Batches
// that were lost to damage count until they are trimmed.
func (l *Log) Bytes() int64 {
	first := l.list()[0].position
	return l.written.position.Load() - first
}

// Mark returns what the owner should save.
func (l *Log) Mark() Mark {
	l.mu.Lock()
	defer l.mu.Unlock()
	return Mark{Start: l.Start(), Synced: l.tail.synced.offset, Time: l.time}
}

// SetSegmentBytes changes the size at which segments are sealed, the active one
// included. Zero means the default, and more than the limit means the limit.
func (l *Log) SetSegmentBytes(n int64) {
	l.segmentBytes.Store(min(cmp.Or(max(n, 0), DefaultSegmentBytes), MaxSegmentBytes))
}

// Rest gives back the memory that only a busy log needs. It does not wait for
// the disk: what unsynced writes still need goes after the next sync.
func (l *Log) Rest() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.hotFrom.Store(l.written.position.Load())
	l.resting = true
	l.shed()
}

// shed drops buffers and the writable mapping, unless they are in use.
func (l *Log) shed() {
	if l.preparing || l.syncing || l.tail.synced != l.tail.end {
		return
	}
	l.queue, l.spare, l.idleWaiters, l.due = nil, nil, nil, nil
	l.burst = 0
	l.unmapWriter()
}

func (l *Log) list() []*segment { return *l.segments.Load() }
