package engine_test

import (
	"errors"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/reel/reel/engine"
	"github.com/reel/reel/internal/store/replica"
	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/internal/vfs/memfs"
)

const asideDir = dataDir + "/damaged/replaced"

func (r *harness) node() replica.Replication[*engine.Topic] { return replica.ReplicationOf(r.e) }

// withNode runs test on the directory of a node that has one log, and a vote in a table.
func withNode(t *testing.T, selfHealing bool, test func(r *harness)) {
	withHarness(t, engine.Options{}, func(r *harness) {
		r.ok(r.node().MarkReplicated())
		if selfHealing {
			r.ok(r.node().MarkSelfHealing())
		}
		must(must(r.e.Topic(r.ctx, "log", engine.TopicOptions{})).Append(r.ctx, engine.Record{}))
		r.ok(r.vote())
		r.restart()
		equal(r, r.node().SelfHealing(), selfHealing)
		test(r)
	})
}

func (r *harness) vote() error {
	var c state.NodeChange
	c.Set("vote", []byte("a"))
	return r.node().DB().CommitNode(&c)
}

func (r *harness) hasVote() bool { return len(must(r.node().DB().NodeRows("vote"))) > 0 }

func (r *harness) stateFailed() bool {
	select {
	case <-r.node().Failed():
		return true
	default:
		return false
	}
}

// stateFile returns the path of the last of the saved state's files whose name matches.
func (r *harness) stateFile(pattern string) string {
	names := slices.DeleteFunc(must(r.fs.List(dataDir+"/state")), func(name string) bool { return !must(path.Match(pattern, name)) })
	return dataDir + "/state/" + names[len(names)-1]
}

func (r *harness) flipFirstByte(name string) {
	data := must(vfs.ReadFile(r.fs, name))
	data[0] ^= 1
	r.ok(vfs.WriteFile(r.fs, name, data))
}

// wantEmptyNode checks that the engine works, and holds nothing of what withNode stored.
func (r *harness) wantEmptyNode() {
	r.Helper()
	r.ok(r.e.Err())
	equal(r, r.stateFailed() || r.hasVote(), false)
	equal(r, len(r.e.Topics())+len(must(r.fs.List(dataDir+"/topics"))), 0)
	r.ok(r.vote())
}

func TestANodeReloadsOnlyWhenAsked(t *testing.T) {
	withNode(t, true, func(r *harness) {
		r.fs.SetHook(func(op memfs.Op) error {
			if op.Kind == memfs.OpWrite {
				return syscall.ENOSPC
			}
			return nil
		})
		r.fails(r.vote(), engine.ErrFailed)
		r.fails(r.node().Reload(), syscall.ENOSPC)
		r.fs.SetHook(nil)
		r.sleep(time.Minute)
		equal(r, r.stateFailed(), true)
		r.fails(r.e.Err(), syscall.ENOSPC)

		r.ok(r.node().Reload())
		r.ok(errors.Join(r.e.Err(), r.vote()))
		equal(r, r.stateFailed(), false)
		equal(r, must(r.e.LookupTopic(r.ctx, "log")).Offsets().End, 1)
		_, err := r.fs.Stat(asideDir)
		r.fails(err, fs.ErrNotExist)
	})
}

func TestTheScrubFindsDamageAndReloadSetsItAside(t *testing.T) {
	for _, pattern := range []string{"*.sst", "*.log", "MANIFEST-*", "SYNCED"} {
		for _, remove := range []bool{false, true} {
			withNode(t, true, func(r *harness) {
				r.ok(r.vote())
				r.sleep(time.Second)
				read, stop := 0, errors.New("stop")
				r.ok(r.node().CheckState(r.ctx, func(bytes int) error { read += bytes; return nil }))
				equal(r, read > 0, true)
				r.fails(r.node().CheckState(r.ctx, func(int) error { return stop }), stop)
				equal(r, r.stateFailed(), false)

				if remove {
					r.ok(r.fs.Remove(r.stateFile(pattern)))
				} else {
					r.flipFirstByte(r.stateFile(pattern))
				}
				r.fails(r.node().CheckState(r.ctx, nil), engine.ErrCorrupt)
				equal(r, r.stateFailed(), true)
				r.ok(r.node().Reload())
				r.wantEmptyNode()
				equal(r, strings.Join(must(r.fs.List(asideDir)), " "), "state topics")
				r.ok(errors.Join(r.node().DropSetAside(), r.node().DropSetAside()))
				equal(r, len(must(r.fs.List(dataDir+"/damaged"))), 0)
			})
		}
	}
}

func TestDamageFoundByAReadFailsANode(t *testing.T) {
	withNode(t, false, func(r *harness) {
		var c state.NodeChange
		for _, name := range "abcdefgh" {
			c.Set("cold/"+string(name), make([]byte, 8<<10)) // in blocks that opening does not read
		}
		r.ok(r.node().DB().CommitNode(&c))
		r.restart()
		r.sleep(time.Second)
		for _, name := range must(r.fs.List(dataDir + "/state")) {
			if strings.HasSuffix(name, ".sst") {
				f := must(r.fs.OpenFile(dataDir+"/state/"+name, os.O_RDWR))
				must(f.WriteAt(make([]byte, must(f.Size())), 0))
				r.ok(f.Close())
			}
		}
		_, err := r.node().DB().NodeRows("cold/")
		r.fails(err, engine.ErrCorrupt)
		equal(r, r.stateFailed(), true)
	})
}

func TestOnlyASelfHealingNodeSetsItsStateAside(t *testing.T) {
	withNode(t, false, func(r *harness) {
		r.ok(errors.Join(r.e.Close(), vfs.RemoveAll(r.fs, dataDir+"/state")))
		_, err := r.openOn(r.fs, dataDir)
		r.fails(err, engine.ErrCorrupt)
	})
	withNode(t, true, func(r *harness) {
		r.ok(errors.Join(r.e.Close(), vfs.RemoveAll(r.fs, dataDir+"/state")))
		r.open()
		r.wantEmptyNode()
	})
}

func TestSettingAsideSurvivesACrashAtEveryCall(t *testing.T) {
	withNode(t, true, func(r *harness) {
		r.ok(r.e.Close())
		r.flipFirstByte(r.stateFile("*.sst"))
		var crashes []*memfs.FS
		disk, rng := r.fs, rand.New(rand.NewPCG(1, 1))
		disk.SetHook(func(op memfs.Op) error {
			if op.Kind == memfs.OpRename || op.Kind == memfs.OpSyncDir && !strings.HasSuffix(op.Path, "/state") {
				crashes = append(crashes, disk.Kill(), disk.Crash(rng))
			}
			return nil
		})
		r.open()
		for _, crashed := range crashes {
			r.moveTo(crashed)
			r.wantEmptyNode()
		}
	})
}

func TestDamageToAVoteIsNoticedAfterAPowerCut(t *testing.T) {
	withNode(t, false, func(r *harness) {
		r.ok(r.vote())
		r.fs = r.fs.Crash(nil)
		r.flipFirstByte(r.stateFile("*.log"))
		_, err := r.openOn(r.fs, dataDir)
		r.fails(err, engine.ErrCorrupt)
	})
}
