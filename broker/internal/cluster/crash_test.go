package cluster_test

import (
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	bt "github.com/reel/reel/internal/brokertest"
	"github.com/reel/reel/internal/vfs/memfs"
	"github.com/reel/reel/wire"
)

var errDisk = errors.New("input/output error")

// The other nodes go on for a while, so the old one may delete its copy.
func TestAMoveSurvivesTheLossOfEachWriteToTheNewNodesState(t *testing.T) {
	for allowed, failed := int32(0), true; failed && !t.Failed(); allowed++ {
		onThree(t, func(t *testing.T, r *rig) {
			topic := r.create("t", wire.TopicOptions{}, wire.Layout{Replicas: 1, On: []string{"a"}})
			r.fill(topic, 0, 10)
			time.Sleep(time.Second)
			var writes atomic.Int32
			r.Nodes["b"].Disk.SetHook(func(op memfs.Op) error {
				if op.Kind == memfs.OpWrite && !strings.Contains(op.Path, "topics") && writes.Add(1) > allowed {
					return errDisk
				}
				return nil
			})
			bt.Must(topic.Move(r.ctx, "b"))(t)
			time.Sleep(3 * time.Second)
			failed = writes.Load() > allowed
			r.Nodes["b"].Kill(nil)
			r.StartAll()
			r.settle()
			r.wantLog(topic, 10)
		})
	}
}
