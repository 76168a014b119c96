package broker_test

import (
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/internal/vfs/memfs"
)

func TestPublishThatWaitsForABackupHoldsUpNothingElse(t *testing.T) {
	withBroker(t, 0, broker.Options{}, func(s *fixture) {
		c := s.attach(client.Options{}, 0)
		full := Must(c.peer.Topic(s.ctx, "full", client.TopicOptions{MaxBytes: 1 << 20}))(s)
		record := client.Record{Value: make([]byte, 600<<10)}
		Must(full.Append(s.ctx, record))(s)

		slow := make(chan struct{})
		finish := sync.OnceFunc(func() { close(slow) })
		defer finish()
		s.Disk.SetHook(func(op memfs.Op) error {
			if op.Kind == memfs.OpCreate && strings.HasPrefix(op.Path, "/backup/topics/") {
				<-slow
			}
			return nil
		})
		backedUp, appended := make(chan error, 1), make(chan error, 1)
		go func() { backedUp <- c.peer.Backup(s.ctx, "/backup") }()
		synctest.Wait()
		go func() { appended <- ErrorOf(full.Append(s.ctx, record)) }()
		time.Sleep(2 * time.Minute) // longer than a lease, a client's patience with silence, and its retries

		Equal(s, "appends that have returned", len(appended), 0)
		Equal(s, "dials", c.peer.Dials(), 1)
		Must(Must(c.peer.LookupTopic(s.ctx, "t"))(s).Append(s.ctx, client.Record{}))(s)
		Take(s, c, 1)

		finish()
		OK(s, <-backedUp)
		OK(s, <-appended)
		Equal(s, "end", Must(full.Resolve(s.ctx, client.Latest()))(s), 2)
	})
}
