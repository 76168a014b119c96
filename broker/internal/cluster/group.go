package cluster

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"
)

// Raft's clock, and what follows from it.
const (
	tick           = 100 * time.Millisecond
	heartbeatTicks = 2
	electionTicks  = 10 // a follower waits for between one and two times this

	// A follower helps no rival for electionTicks after it hears from its leader.
	// So for readLease after a heartbeat that a quorum answered, there is no other
	// leader, unless clocks run at very different rates.
	readLease = (electionTicks - 2) * tick
	// renewWindow is how long after such a heartbeat a leader still renews client
	// leases. Its successor waits this out, so it need not be shorter than an election.
	renewWindow = 15 * tick

	// A leader whose disk has taken this long over a write makes way. Its heartbeats
	// do not wait for the disk, so nothing else would unseat it.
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

	ballot ballot // as last saved; the storing worker's own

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
}

// queue is the work of one worker.
type queue struct {
	messages []*pb.Message
	running  bool
	since    time.Duration // when the worker took up what it has in hand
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
	g.status.term = g.ballot.Term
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
			e.stamp = g.echo
		}
		g.host.send(e)
	}
}

// respond tells those who wait for a piece of work that it is done, once.
func (g *group) respond(work *pb.Message) {
	for _, response := range work.Responses {
		g.route(response)
	}
	work.Responses = nil
}

func (g *group) enqueue(q *queue, m *pb.Message, work func([]*pb.Message) error) {
	if q.messages = append(q.messages, m); q.running {
		return
	}
	q.running, q.since = true, g.host.clock()
	g.workers.Go(func() {
		var done []*pb.Message
		for {
			var next []*pb.Message
			g.do(func() {
				for _, m := range done {
					g.respond(m)
				}
				g.pump()
				next, q.messages, q.running = q.messages, nil, len(q.messages) > 0
				q.since = g.host.clock()
			})
			if len(next) == 0 {
				return
			}
			if err := work(next); err != nil {
				g.fail(err)
				return
			}
			done = next
		}
	})
}

// storeAll makes a run of writes durable, with one sync of the log.
func (g *group) storeAll(writes []*pb.Message) error {
	commit, reconfigured := g.ballot.Commit, false
	for _, m := range writes {
		// A term is saved before any entry of that term.
		if m.Term != nil && (m.GetTerm() != g.ballot.Term || m.GetVote() != g.ballot.Vote) {
			g.ballot.Term, g.ballot.Vote = m.GetTerm(), m.GetVote()
			if err := g.machine.saveBallot(g.ballot); err != nil {
				return err
			}
		}
		if m.Snapshot != nil {
			if err := g.install(m.Snapshot); err != nil {
				return err
			}
		}
		if len(m.Entries) > 0 {
			if err := g.machine.store(m.Entries); err != nil {
				return err
			}
		}
		commit = max(commit, m.GetCommit())
		reconfigured = reconfigured || slices.ContainsFunc(m.Entries, isConfChange)
	}
	if err := g.machine.sync(); err != nil || !reconfigured {
		return err
	}
	// A member that holds a change of membership must remember that the one before
	// it was committed. Otherwise, after a crash, it could campaign two changes
	// behind, with a quorum that shares no member with the current one.
	g.ballot.Commit = commit
	return g.machine.saveBallot(g.ballot)
}

func isConfChange(e *pb.Entry) bool { return e.GetType() != pb.EntryNormal }

func (g *group) install(s *pb.Snapshot) error {
	g.applying.Lock()
	defer g.applying.Unlock()
	if err := g.machine.install(s); err != nil {
		return err
	}
	g.do(func() {
		g.applied = positionOf(s)
		g.wake()
	})
	return nil
}

func (g *group) applyAll(commits []*pb.Message) error {
	g.applying.Lock()
	defer g.applying.Unlock()
	var entries []*pb.Entry
	for _, m := range commits {
		entries = append(entries, m.Entries...)
	}
	var from, to position
	err := g.run(func() error {
		// A snapshot that Raft has accepted stands for these, membership included.
		entries = slices.DeleteFunc(entries, func(e *pb.Entry) bool { return e.GetIndex() <= g.restored })
		from, to = g.applied, g.applied
		for _, e := range entries {
			if to.point = (point{e.GetIndex(), e.GetTerm()}); isConfChange(e) {
				var change pb.ConfChange
				if err := proto.Unmarshal(e.Data, &change); err != nil {
					return err
				}
				conf := g.raft.ApplyConfChange(&change)
				to.Voters, to.Learners, g.changing = conf.Voters, conf.Learners, true
			}
		}
		// Raft hears before the machine, which may trim these entries as it applies them:
		// to campaign, Raft reads all that it takes to be unapplied, and panics if it cannot.
		for _, m := range commits {
			g.respond(m)
		}
		return nil
	})
	if err != nil || len(entries) == 0 {
		return err
	}
	if err := g.machine.apply(entries, to); err != nil {
		return err
	}
	g.do(func() {
		g.applied, g.changing = to, false
		g.wake()
		if s := g.status; !s.leading && s.leader == g.seat && s.term == to.Term {
			s.leading, s.first = true, from.Index == 1 && entries[0].GetTerm() == s.term
			g.setStatus(s)
		}
	})
	return nil
}

// receive takes a message from another member.
func (g *group) receive(e envelope) {
	m := e.message
	g.do(func() {
		g.echo = e.stamp
		// Only in a term that this process leads is the stamp from its own clock.
		if m.GetType() == pb.MsgHeartbeatResp && m.GetTerm() == g.status.term && g.status.leader == g.seat {
			g.answered[m.GetFrom()] = max(g.answered[m.GetFrom()], e.stamp)
		}
		// After a restart this member has forgotten the leader that it promised not to
		// help unseat. In the first term there was none.
		if vote := m.GetType() == pb.MsgVote || m.GetType() == pb.MsgPreVote; vote && g.status.term > 1 && g.host.clock() < readLease {
			return
		}
		_ = g.raft.Step(m) // Raft makes up for messages that are lost
	})
}

// tick advances Raft's clock. A member that is eager does not wait for a timeout
// to hold the group's first election, and nor does one that has the only vote.
func (g *group) tick(eager bool) {
	g.do(func() {
		g.raft.Tick()
		if g.status.leader == g.seat && len(g.applied.Voters) > 1 && (g.stalled(&g.toStore) || g.stalled(&g.toApply)) {
			g.host.logger.Error("giving up the lead, since the disk has stalled")
			g.stepDown()
		}
		alone := len(g.applied.Voters) == 1 && g.applied.Voters[0] == g.seat
		if g.status.leader == raft.None && (alone || eager && g.status.term == 1) && g.raft.BasicStatus().RaftState != raft.StateCandidate {
			_ = g.raft.Campaign() // the next tick tries again
		}
	})
}

func (g *group) stalled(q *queue) bool { return q.running && g.host.clock()-q.since > stallLimit }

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

// confirmed reports whether this member leads in a term, and a quorum has
// answered a heartbeat that it sent within the window. It goes by the time of
// sending, since a process that was paused reads old answers when it wakes.
func (g *group) confirmed(term uint64, window time.Duration) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	since, votes := g.host.clock()-window, 0
	for _, seat := range g.applied.Voters {
		// The commit of the term's first entry was a quorum's answer too.
		if seat == g.seat || max(g.answered[seat], g.elected) > since {
			votes++
		}
	}
	return g.leads(term) && votes > len(g.applied.Voters)/2
}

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
