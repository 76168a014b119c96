package cluster

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"
)

// Raft's clock, and what follows from it.
const (
	tick           = 100 * time.Millisecond
	heartbeatTicks = 2
	electionTicks  = 10 // a follower waits for between one and two times this

	// A follower helps no rival for readLease after it hears from its leader, and as
	// a rule for electionTicks. So for that long after a heartbeat that a quorum
	// answered, there is no other leader, unless clocks run at different rates.
	readLease = (electionTicks - 2) * tick
	// renewWindow is how long after such a heartbeat a leader still renews client
	// leases. Its successor waits this out, so it need not be shorter than an election.
	renewWindow = 15 * tick

	// A leader whose disk has taken this long over a write makes way, and a follower
	// falls silent. Heartbeats do not wait for the disk, so otherwise a group that
	// can commit nothing would keep its leader, and writes would wait for ever.
	stallLimit = 100 * tick

	maxMessageBytes  = 1 << 20
	maxInflightBytes = 8 << 20
)

// envelope is a message between the members of a group.
type envelope struct {
	group uint64
	// stamp is the leader's clock in a heartbeat, and comes back in the answer.
	stamp   time.Duration
	message *pb.Message
}

// groupHost is what a group needs of its node. Its funcs are called with the
// group's lock held, and must not block.
type groupHost struct {
	logger *slog.Logger
	clock  func() time.Duration
	send   func(envelope)
	// changed says that the group's status is no longer what it was.
	changed func(status)
}

// status is a group as one member sees it.
type status struct {
	term, leader uint64
	// leading says that this member leads, and has applied an entry of its term.
	leading bool
	// first says that it leads, and that no member has led before it.
	first bool
	err   error // the group has stopped for good
}

var (
	errNotLeading = errors.New("this node does not lead the group")
	errStopped    = errors.New("the group has stopped on this node")
)

// group drives one member of a Raft group.
//
// Whoever brings a message, a tick or a proposal runs Raft, under mu, and never
// waits for the disk: writes go to one worker, and committed entries to another.
// Workers run only while they have work, so an idle group has no goroutine.
type group struct {
	id, seat uint64
	machine  machine
	host     groupHost
	workers  sync.WaitGroup
	applying sync.Mutex // keeps install and apply apart; taken before mu

	ballot ballot // the storing worker's own; its Commit is never past the synced log

	mu       sync.Mutex // guards the rest
	raft     *raft.RawNode
	status   status
	applied  position
	changing bool   // Raft has a membership that applied does not show yet
	last     uint64 // the index of the newest entry
	restored uint64 // the index of the last snapshot that Raft accepted
	toStore  queue
	toApply  queue
	echo     time.Duration            // the stamp of the message in hand
	elected  time.Duration            // when this member last became the leader
	answered map[uint64]time.Duration // the latest stamp that each member has sent back
	reads    map[string]uint64        // the index for each pending read; 0 until it is known
	advanced chan struct{}            // if not nil, closed when applied, reads or status change
	// Until then it takes part in no election that its leader has not asked for.
	loyalUntil time.Duration
	contested  uint64 // the last term in which a higher seat asked for its vote
}

// newGroup starts a member. Proposals reach the leader from others only if
// forward is set.
func newGroup(id, seat uint64, m machine, applied position, forward bool, host groupHost) (g *group, err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("start raft: %v", p)
		}
	}()
	g = &group{id: id, seat: seat, machine: m, host: host, applied: applied, answered: map[uint64]time.Duration{}, reads: map[string]uint64{}}
	hard, _, err := m.InitialState()
	if err != nil {
		return nil, err
	}
	g.ballot = ballot{hard.GetTerm(), hard.GetVote(), hard.GetCommit()}
	if g.status.term = g.ballot.Term; g.status.term > 1 {
		g.loyalUntil = readLease // the process before this one may have had a leader
	}
	g.raft, err = raft.NewRawNode(&raft.Config{
		ID: seat, Storage: m, Applied: applied.Index, Logger: raftLogger{host.logger},
		ElectionTick: electionTicks, HeartbeatTick: heartbeatTicks,
		AsyncStorageWrites: true, CheckQuorum: true, PreVote: true, StepDownOnRemoval: true,
		DisableProposalForwarding: !forward,
		MaxSizePerMsg:             maxMessageBytes,
		MaxCommittedSizePerReady:  maxInflightBytes,
		MaxInflightMsgs:           1024,
		MaxInflightBytes:          maxInflightBytes,
	})
	return g, err
}

// run calls f under mu, and then does what Raft asks for. Raft reports a broken
// log by a panic, which stops this group and not the process.
func (g *group) run(f func() error) (err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.status.err != nil {
		return g.status.err
	}
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("raft: %v", p)
			g.halt(err)
		}
	}()
	err = f()
	g.pump()
	return err
}

// do is run for work that cannot fail, or whose failure Raft makes up for.
func (g *group) do(f func()) { _ = g.run(func() error { f(); return nil }) }

func (g *group) pump() {
	for g.raft.HasReady() {
		rd := g.raft.Ready()
		if rd.SoftState != nil || rd.HardState != nil {
			g.observe()
		}
		for _, read := range rd.ReadStates {
			if _, pending := g.reads[string(read.RequestCtx)]; pending {
				g.reads[string(read.RequestCtx)] = read.Index
				g.wake()
			}
		}
		for _, m := range rd.Messages {
			g.route(m)
		}
	}
}

// observe notes a change of term or leader.
func (g *group) observe() {
	now := g.raft.BasicStatus()
	if now.GetTerm() == g.status.term && now.Lead == g.status.leader {
		return
	}
	if now.Lead == g.seat {
		g.elected = g.host.clock()
	}
	g.setStatus(status{term: now.GetTerm(), leader: now.Lead})
}

func (g *group) setStatus(s status) {
	g.status = s
	g.wake()
	g.host.changed(s)
}

func (g *group) wake() {
	if g.advanced != nil {
		close(g.advanced)
		g.advanced = nil
	}
}

func (g *group) route(m *pb.Message) {
	switch m.GetTo() {
	case raft.LocalAppendThread:
		if m.Snapshot != nil {
			g.restored = m.Snapshot.GetMetadata().GetIndex()
			g.last = g.restored
		}
		if n := len(m.Entries); n > 0 {
			g.last = m.Entries[n-1].GetIndex()
		}
		g.enqueue(&g.toStore, m, g.storeAll)
	case raft.LocalApplyThread:
		g.enqueue(&g.toApply, m, g.applyAll)
	case g.seat:
		_ = g.raft.Step(m) // an answer that has become stale is dropped
	default:
		e := envelope{group: g.id, message: m}
		if m.GetType() == pb.MsgHeartbeat {
			e.stamp = g.host.clock()
		} else if m.GetType() == pb.MsgHeartbeatResp {
			if g.stalled(&g.toStore) {
				return
			}
			e.stamp = g.echo
		}
		g.host.send(e)
	}
}

// receive takes a message from another member.
func (g *group) receive(e envelope) {
	g.do(func() {
		if g.echo = e.stamp; g.heeds(e) {
			_ = g.raft.Step(e.message) // Raft makes up for messages that are lost
		}
		if m := e.message; m.GetType() == pb.MsgVote && m.GetFrom() > g.seat {
			g.contested = m.GetTerm()
		}
	})
}

// tick advances Raft's clock. A member that is eager does not wait for a timeout
// to hold the group's first election, and nor does one that has the only vote.
// Of two candidates that split a vote, the lower seat tries again without one too.
func (g *group) tick(eager bool) {
	g.do(func() {
		g.raft.Tick()
		if g.status.leader == g.seat && len(g.applied.Voters) > 1 && (g.stalled(&g.toStore) || g.stalled(&g.toApply)) {
			g.host.logger.Error("giving up the lead, since the disk has stalled")
			g.stepDown()
		}
		if g.status.leader != raft.None {
			return
		}
		alone := len(g.applied.Voters) == 1 && g.applied.Voters[0] == g.seat
		again := alone || eager && g.status.term == 1
		if g.raft.BasicStatus().RaftState == raft.StateCandidate {
			again = g.contested == g.status.term
		}
		if again {
			_ = g.raft.Campaign() // at worst the timeout brings the next try
		}
	})
}

// stepDown ends the term. Raft has no call for that, but does so at word of a later one.
func (g *group) stepDown() {
	_ = g.raft.Step(&pb.Message{Type: pb.MsgAppResp.Enum(), From: &g.seat, Term: new(g.status.term + 1)})
}

func (g *group) current() (status, position) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.status, g.applied
}

// leads reports whether this member serves as the leader of a term. The caller holds mu.
func (g *group) leads(term uint64) bool { return g.status.leading && g.status.term == term }

// propose appends an entry if this member leads in a term, and returns its
// index. Raft copies data.
func (g *group) propose(term uint64, data []byte) (index uint64, err error) {
	err = g.run(func() error {
		if !g.leads(term) || g.raft.Propose(data) != nil {
			return errNotLeading
		}
		g.pump()
		index = g.last
		return nil
	})
	return index, err
}

// await waits until done, which runs under mu, says so.
func (g *group) await(ctx context.Context, done func() bool) error {
	for {
		g.mu.Lock()
		ok, err := done(), g.status.err
		if g.advanced == nil {
			g.advanced = make(chan struct{})
		}
		advanced := g.advanced
		g.mu.Unlock()
		if ok {
			return nil
		} else if err != nil {
			return err
		}
		select {
		case <-advanced:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// barrier commits an empty entry. It thus proves that this member still led
// after the call began, and has applied all that it proposed before.
func (g *group) barrier(ctx context.Context, term uint64) error {
	index, err := g.propose(term, nil)
	if err != nil {
		return err
	}
	leads := false
	if err = g.await(ctx, func() bool { leads = g.leads(term); return !leads || g.applied.Index >= index }); err == nil && !leads {
		return errNotLeading
	}
	return err
}

// catchUp returns once this member has applied all that was committed before
// the call. The question can be lost, so ctx should be brief. No other read may
// ever have had the same id.
func (g *group) catchUp(ctx context.Context, id string) error {
	if err := g.await(ctx, func() bool { return g.status.leader != raft.None }); err != nil {
		return err
	}
	g.do(func() {
		g.reads[id] = 0
		g.raft.ReadIndex([]byte(id))
	})
	defer g.do(func() { delete(g.reads, id) })
	return g.await(ctx, func() bool { return g.reads[id] != 0 && g.applied.Index >= g.reads[id] })
}

func (g *group) fail(err error) { g.do(func() { g.halt(err) }) }

// halt stops the group for good. The caller holds mu.
func (g *group) halt(err error) {
	if !errors.Is(err, errStopped) {
		g.host.logger.Error("replica has failed, and takes no further part", "error", err)
	}
	g.setStatus(status{term: g.status.term, err: err})
}

// stop halts the group and waits for its workers.
func (g *group) stop() {
	g.fail(errStopped)
	g.workers.Wait()
}
