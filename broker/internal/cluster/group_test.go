package cluster

import (
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"
)

// memory is a machine that keeps nothing but its log, and trims all that it applies.
type memory struct {
	*raft.MemoryStorage
	ballot  ballot
	start   position
	trimmed func()
}

func (m *memory) InitialState() (*pb.HardState, *pb.ConfState, error) {
	return m.ballot.initialState(m.start)
}

func (m *memory) saveBallot(b ballot) error       { m.ballot = b; return nil }
func (m *memory) store(entries []*pb.Entry) error { return m.Append(entries) }
func (m *memory) sync() error                     { return nil }
func (m *memory) install(s *pb.Snapshot) error    { return m.ApplySnapshot(s) }

func (m *memory) apply(_ []*pb.Entry, to position) error {
	defer m.trimmed()
	return m.Compact(to.Index)
}

// lone is the first member of a group of three, whose others the test speaks for.
// It has just started, in term 2.
type lone struct {
	*group
	memory *memory
}

func startLone(t *testing.T) lone {
	m := &memory{MemoryStorage: raft.NewMemoryStorage(), ballot: ballot{Term: 2}, start: founding([]uint64{1, 2, 3}), trimmed: func() {}}
	if err := m.install(m.start.snapshot(nil)); err != nil {
		t.Fatal(err)
	}
	began := time.Now()
	g, err := newGroup(2, 1, m, m.start, false, groupHost{
		logger: slog.New(slog.DiscardHandler), clock: func() time.Duration { return time.Since(began) },
		send: func(envelope) {}, changed: func(status) {},
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(g.stop)
	return lone{g, m}
}

// hear gives the member a message from the second, and lets it finish its work.
func (l lone) hear(kind pb.MessageType, term uint64, stamp time.Duration, m *pb.Message) {
	m.Type, m.Term, m.From, m.To = &kind, &term, new(uint64(2)), &l.seat
	l.receive(envelope{stamp: stamp, message: m})
	synctest.Wait()
}

func (l lone) campaign() { l.do(func() { _ = l.raft.Campaign() }) }

func TestAMemberCanCampaignWhileItTrims(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := startLone(t)
		l.memory.trimmed = l.campaign
		one, two := new(uint64(1)), new(uint64(2))
		l.hear(pb.MsgApp, 2, 0, &pb.Message{Index: one, LogTerm: one, Commit: two, Entries: []*pb.Entry{{Index: two, Term: two}}})
		if s, at := l.current(); s.err != nil || at.Index != 2 {
			t.Errorf("it has applied entry %d, and has the error %v", at.Index, s.err)
		}
	})
}

func TestAnAnswerFromBeforeARestartConfirmsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := startLone(t)
		l.hear(pb.MsgHeartbeatResp, 2, 24*time.Hour, &pb.Message{}) // by the clock of the process before

		time.Sleep(readLease)
		l.campaign()
		l.hear(pb.MsgPreVoteResp, 3, 0, &pb.Message{})
		l.hear(pb.MsgVoteResp, 3, 0, &pb.Message{})
		l.hear(pb.MsgAppResp, 3, 0, &pb.Message{Index: new(uint64(2))})
		if !l.confirmed(3, readLease) {
			t.Fatal("it has not become the leader")
		}
		if time.Sleep(readLease); l.confirmed(3, readLease) {
			t.Error("it goes on serving, though nobody has answered it since")
		}
	})
}

func TestTicksThatComeInABunchDoNotCutALeaseShort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := startLone(t)
		time.Sleep(time.Minute)
		l.hear(pb.MsgHeartbeat, 2, 0, &pb.Message{})
		for range 2 * electionTicks {
			l.tick(false)
		}
		vote := func() *pb.Message { return &pb.Message{Index: new(uint64(1)), LogTerm: new(uint64(1))} }
		l.hear(pb.MsgPreVoteResp, 3, 0, &pb.Message{})
		l.hear(pb.MsgVote, 3, 0, vote())
		if s, _ := l.current(); s.term != 2 {
			t.Fatal("it has taken part in an election")
		}
		time.Sleep(readLease)
		if l.hear(pb.MsgVote, 3, 0, vote()); l.memory.ballot.Vote != 2 {
			t.Error("it has not voted after the lease")
		}
	})
}

func TestAChangeOfMembersIsSavedWithTheCommitOfTheOneBefore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := startLone(t)
		add := func(seat, index, afterTerm, commit uint64) {
			data, err := proto.Marshal(&pb.ConfChange{Type: pb.ConfChangeAddNode.Enum(), NodeId: &seat})
			if err != nil {
				t.Fatal(err)
			}
			change := &pb.Entry{Type: pb.EntryConfChange.Enum(), Index: &index, Term: new(uint64(2)), Data: data}
			l.hear(pb.MsgApp, 2, 0, &pb.Message{Index: new(index - 1), LogTerm: &afterTerm, Commit: &commit, Entries: []*pb.Entry{change}})
		}
		add(4, 2, 1, 1)
		l.hear(pb.MsgHeartbeat, 2, 0, &pb.Message{Commit: new(uint64(2))})
		add(5, 3, 2, 2)
		if l.memory.ballot.Commit != 2 {
			t.Errorf("it has saved %+v", l.memory.ballot)
		}
	})
}

func TestASplitVoteIsSettledAtTheNextTick(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := startLone(t)
		time.Sleep(readLease)
		l.campaign()
		l.hear(pb.MsgPreVoteResp, 3, 0, &pb.Message{})
		l.hear(pb.MsgVote, 3, 0, &pb.Message{Index: new(uint64(1)), LogTerm: new(uint64(1))})
		l.tick(false)
		l.hear(pb.MsgPreVoteResp, 4, 0, &pb.Message{})
		l.hear(pb.MsgVoteResp, 4, 0, &pb.Message{})
		if s, _ := l.current(); s.leader != l.seat {
			t.Errorf("its status is %+v", s)
		}
	})
}
