package client_test

import (
	"errors"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/reel/reel/client"
	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/internal/vfs/memfs"
)

// HTTP and the native protocol both end in the engine's Skip.
func TestSkipOnTheEngineResumesARemoteConsumer(t *testing.T) {
	withFixture(t, 1, func(s *fixture) {
		var segment atomic.Value
		s.Disk.SetHook(func(op memfs.Op) error {
			if op.Kind == memfs.OpWrite && strings.Count(op.Path, "-") == 2 {
				segment.Store(op.Path)
			}
			return nil
		})
		Must(s.topic.Append(s.ctx, client.Record{}))(s)
		Must(s.topic.Append(s.ctx, client.Record{Value: make([]byte, 10_000)}))(s)
		sub := Must(s.topic.Subscribe(s.ctx, "s", client.SubscriptionOptions{}))(s)
		f := Must(s.Disk.OpenFile(segment.Load().(string), os.O_RDWR))(s)
		OK(s, errors.Join(ErrorOf(f.WriteAt([]byte{1}, 5000)), f.Close()))
		c := Must(sub.Attach(s.ctx, client.ConsumerOptions{}))(s)
		Take(s, c, 1)
		Is(s, ErrorOf(c.Receive(s.ctx)), client.ErrCorrupt)

		embedded := Must(Must(s.Engine.LookupTopic(s.ctx, "t"))(s).LookupSubscription(s.ctx, "s"))(s)
		OK(s, embedded.Skip(s.ctx, client.Range{End: 1})) // misses the damage
		synctest.Wait()
		Is(s, ErrorOf(c.Receive(s.ctx)), client.ErrCorrupt)
		OK(s, embedded.Skip(s.ctx, client.Range{First: 1, End: 2}))
		synctest.Wait()
		Equal(s, "after the skip", TakeAll(s, c), nil)
	})
}
