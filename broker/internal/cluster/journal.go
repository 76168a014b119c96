package cluster

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/reel/reel/internal/store/commitlog"
	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

const (
	// maxUnappliedBytes is how much may await its commit before Write blocks.
	maxUnappliedBytes = 2 * maxInflightBytes
	// roomBytes is how much is written between two looks at the disk's free space.
	roomBytes = 1 << 20
)

// journal is the [replica.Journal] of a partition's leader, for one term. It turns
// writes into proposals, and counts them committed when they have been applied.
type journal struct {
	group *group
	term  uint64
	log   *commitlog.Log
	// refusal is what calls get once this member no longer leads.
	refusal error
	// gone is closed when the engine has let go of the log and the rows. Until then
	// no entry of a later term may touch them.
	gone chan struct{}
	news chan struct{} // wakes announce

	written, committed atomic.Uint64

	proposing sync.Mutex // orders proposals, and guards these
	time      int64
	room      int
	scratch   []byte

	mu        sync.Mutex // guards the rest
	changed   sync.Cond
	proposed  uint64 // the index of the last proposal
	applied   uint64
	unapplied int // bytes
	ended     bool
	notices   []notice
	silent    bool // announce has returned
}

type notice struct {
	end, first wire.Offset
	done       func(wire.Offset, error)
}

// newJournal returns a journal for a log whose entries have all been applied.
func newJournal(g *group, term uint64, log *commitlog.Log, refusal error) *journal {
	j := &journal{group: g, term: term, log: log, refusal: refusal, time: log.Mark().Time, gone: make(chan struct{}), news: make(chan struct{}, 1)}
	j.changed.L = &j.mu
	j.written.Store(uint64(log.Committed()))
	j.committed.Store(uint64(log.Committed()))
	return j
}

func (j *journal) Written() wire.Offset   { return wire.Offset(j.written.Load()) }
func (j *journal) Committed() wire.Offset { return wire.Offset(j.committed.Load()) }

func (j *journal) Write(b wire.Batch, now int64) (wire.Offset, error) {
	if err := j.await(func() bool { return j.unapplied < maxUnappliedBytes }); err != nil {
		return 0, err
	}
	j.proposing.Lock()
	defer j.proposing.Unlock()
	if j.room -= len(b.Bytes()); j.room < 0 {
		if err := j.log.CheckRoom(len(b.Bytes()) + roomBytes); err != nil {
			return 0, err
		}
		j.room = roomBytes
	}
	first := j.Written()
	j.time = max(j.time, now)
	return first, j.propose(b)
}

// propose stamps a copy of b with the next offsets, which it uses up only if Raft
// accepts it. The caller holds proposing.
func (j *journal) propose(b wire.Batch) error {
	j.scratch = append(j.scratch[:0], b.Bytes()...)
	wire.Stamp{First: j.Written(), Time: j.time}.Put(j.scratch, 0)
	index, err := j.group.propose(j.term, j.scratch)
	if cap(j.scratch) > maxMessageBytes {
		j.scratch = nil
	}
	if err != nil {
		return j.refusal
	}
	j.written.Add(uint64(b.Count()))
	j.mu.Lock()
	defer j.mu.Unlock()
	j.proposed = index
	j.unapplied += len(b.Bytes())
	return nil
}

// order proposes a batch with no records. It keeps the time of the last append,
// so that it does not make its segment look younger.
func (j *journal) order(kind wire.Kind, body []byte) error {
	if most := wire.MaxBatchBytes - wire.HeaderBytes; len(body) > most {
		return fmt.Errorf("%w: a change of %d bytes is over the limit of %d", wire.ErrTooLarge, len(body), most)
	}
	j.proposing.Lock()
	defer j.proposing.Unlock()
	return j.propose(wire.NewBatch(kind, 0, body))
}

func (j *journal) Roll() error { return j.order(kindRoll, nil) }

func (j *journal) Commit(c *state.Change) error {
	if err := j.order(kindChange, c.Bytes()); err != nil {
		return err
	}
	return j.Sync()
}

// Trim has nothing left to do: each replica trims as it applies the new start.
func (j *journal) Trim(wire.Offset) error { return nil }

func (j *journal) Sync() error {
	j.mu.Lock()
	index := j.proposed
	j.mu.Unlock()
	return j.await(func() bool { return j.applied >= index })
}

// await waits until done, which runs under mu, says so.
func (j *journal) await(done func() bool) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	for !done() {
		if j.ended {
			return j.refusal
		}
		j.changed.Wait()
	}
	return nil
}

func (j *journal) Wait(ctx context.Context, end wire.Offset) error {
	result := make(chan error, 1)
	j.Notify(end, 0, func(_ wire.Offset, err error) { result <- err })
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (j *journal) Notify(end, first wire.Offset, done func(wire.Offset, error)) {
	n := notice{end, first, done}
	j.mu.Lock()
	silent := j.silent
	if !silent {
		j.notices = append(j.notices, n)
	}
	ended := j.ended
	j.mu.Unlock()
	if silent {
		j.tell(n)
	} else if ended || end <= j.Committed() {
		poke(j.news)
	}
}

func (j *journal) tell(n notice) {
	if n.end <= j.Committed() {
		n.done(n.first, nil)
	} else {
		n.done(n.first, j.refusal)
	}
}

// advance says that this term's entries up to an index have been applied.
func (j *journal) advance(index uint64, bytes int) {
	j.committed.Store(uint64(j.log.Committed()))
	j.mu.Lock()
	defer j.mu.Unlock()
	j.applied = index
	j.unapplied -= bytes
	j.changed.Broadcast()
	poke(j.news)
}

// end fails the calls that wait, and all later ones.
func (j *journal) end() {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.ended = true
	j.changed.Broadcast()
	poke(j.news)
}

// announce runs onCommit and the notices, until the journal has ended. They take
// the engine's locks, under which it may be waiting for an entry to be applied,
// so they cannot run where entries are.
func (j *journal) announce(onCommit func()) {
	var due []notice
	for announced := j.Committed(); ; {
		<-j.news
		committed := j.Committed()
		if committed > announced {
			announced = committed
			onCommit()
		}
		j.mu.Lock()
		n := slices.IndexFunc(j.notices, func(n notice) bool { return n.end > committed })
		if n < 0 || j.ended {
			n = len(j.notices)
		}
		due = append(due[:0], j.notices[:n]...)
		j.notices = slices.Delete(j.notices, 0, n)
		ended := j.ended
		j.silent = ended && n == 0
		j.mu.Unlock()
		if ended && n == 0 {
			return
		} else if ended {
			poke(j.news)
		}
		for _, n := range due {
			j.tell(n)
		}
		clear(due)
	}
}
