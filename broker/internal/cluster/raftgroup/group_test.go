package raftgroup

import (
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"
)

// memory is a Storage that keeps nothing but its log, and trims all that it applies.
type memory struct {
	*raft.MemoryStorage
	hard    HardState
	start   Position
	trimmed func()
}

func (m *memory) InitialState() (*pb.HardState, *pb.ConfState, error) {
	return m.hard.InitialState(m.start)
}

func (m *memory) SaveHardState(h HardState) error  { m.hard = h; return nil }
func (m *memory) Append(entries []*pb.Entry) error { return m.MemoryStorage.Append(entries) }
func (m *memory) Sync() error                      { return nil }
func (m *memory) Install(s *pb.Snapshot) error     { return m.ApplySnapshot(s) }

func (m *memory) Apply(_ []*pb.Entry, to Position) error {
	defer m.trimmed()
	return m.Compact(to.Index)
}

// testReplica is the first replica of a group of three, whose others the test speaks for.
// It has just started, in term 2.
type testReplica struct {
	*Group
	memory *memory
}

func startReplica(t *testing.T) testReplica {
	m := &memory{MemoryStorage: raft.NewMemoryStorage(), hard: HardState{Term: 2}, start: Bootstrap([]uint64{1, 2, 3}), trimmed: func() {}}
	if err := m.Install(m.start.Snapshot(nil)); err != nil {
		t.Fatal(err)
	}
	g, err := New(Config{
		Group: 2, Replica: 1, Storage: m, Applied: m.start, Logger: slog.New(slog.DiscardHandler),
		Send: func(Message) {}, OnStatus: func(Status) {},
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(g.Stop)
	return testReplica{g, m}
}

// receive gives the replica a message from the second, and lets it finish its work.
func (l testReplica) receive(kind pb.MessageType, term uint64, sentAt time.Duration, m *pb.Message) {
	m.Type, m.Term, m.From, m.To = &kind, &term, new(uint64(2)), new(l.Replica())
	l.Step(Message{SentAt: sentAt, Raft: m})
	synctest.Wait()
}

func (l testReplica) campaign() { l.do(func() { _ = l.raft.Campaign() }) }

func TestAReplicaCanCampaignWhileItTrims(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := startReplica(t)
		l.memory.trimmed = l.campaign
		one, two := new(uint64(1)), new(uint64(2))
		l.receive(pb.MsgApp, 2, 0, &pb.Message{Index: one, LogTerm: one, Commit: two, Entries: []*pb.Entry{{Index: two, Term: two}}})
		if s, at := l.Status(); s.Err != nil || at.Index != 2 {
			t.Errorf("it has applied entry %d, and has the error %v", at.Index, s.Err)
		}
	})
}

func TestAnAnswerFromBeforeARestartConfirmsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := startReplica(t)
		l.receive(pb.MsgHeartbeatResp, 2, 24*time.Hour, &pb.Message{}) // by the clock of the process before

		time.Sleep(ReadLease)
		l.campaign()
		l.receive(pb.MsgPreVoteResp, 3, 0, &pb.Message{})
		l.receive(pb.MsgVoteResp, 3, 0, &pb.Message{})
		l.receive(pb.MsgAppResp, 3, 0, &pb.Message{Index: new(uint64(2))})
		if !l.HasLease(3, ReadLease) {
			t.Fatal("it has not become the leader")
		}
		time.Sleep(ReadLease)
		if l.HasLease(3, ReadLease) {
			t.Error("it goes on serving, though nobody has answered it since")
		}
	})
}

func TestTicksThatComeInABunchDoNotCutALeaseShort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := startReplica(t)
		time.Sleep(time.Minute)
		l.receive(pb.MsgHeartbeat, 2, 0, &pb.Message{})
		for range 2 * electionTicks {
			l.Tick(false)
		}
		vote := func() *pb.Message { return &pb.Message{Index: new(uint64(1)), LogTerm: new(uint64(1))} }
		l.receive(pb.MsgPreVoteResp, 3, 0, &pb.Message{})
		l.receive(pb.MsgVote, 3, 0, vote())
		if s, _ := l.Status(); s.Term != 2 {
			t.Fatal("it has taken part in an election")
		}
		time.Sleep(ReadLease)
		l.receive(pb.MsgVote, 3, 0, vote())
		if l.memory.hard.Vote != 2 {
			t.Error("it has not voted after the lease")
		}
	})
}

func TestAChangeOfMembersIsSavedWithTheCommitOfTheOneBefore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := startReplica(t)
		add := func(id, index, afterTerm, commit uint64) {
			data, err := proto.Marshal(&pb.ConfChange{Type: pb.ConfChangeAddNode.Enum(), NodeId: &id})
			if err != nil {
				t.Fatal(err)
			}
			change := &pb.Entry{Type: pb.EntryConfChange.Enum(), Index: &index, Term: new(uint64(2)), Data: data}
			l.receive(pb.MsgApp, 2, 0, &pb.Message{Index: new(index - 1), LogTerm: &afterTerm, Commit: &commit, Entries: []*pb.Entry{change}})
		}
		add(4, 2, 1, 1)
		l.receive(pb.MsgHeartbeat, 2, 0, &pb.Message{Commit: new(uint64(2))})
		add(5, 3, 2, 2)
		if l.memory.hard.Commit != 2 {
			t.Errorf("it has saved %+v", l.memory.hard)
		}
	})
}

func TestASplitVoteIsSettledAtTheNextTick(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := startReplica(t)
		time.Sleep(ReadLease)
		l.campaign()
		l.receive(pb.MsgPreVoteResp, 3, 0, &pb.Message{})
		l.receive(pb.MsgVote, 3, 0, &pb.Message{Index: new(uint64(1)), LogTerm: new(uint64(1))})
		l.Tick(false)
		l.receive(pb.MsgPreVoteResp, 4, 0, &pb.Message{})
		l.receive(pb.MsgVoteResp, 4, 0, &pb.Message{})
		if s, _ := l.Status(); s.Leader != l.Replica() {
			t.Errorf("its status is %+v", s)
		}
	})
}
