package broker_test

import (
	"context"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	"github.com/reel/reel/engine"
	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/internal/vfs/memfs"
	"github.com/reel/reel/wire"
)

func TestClientsCarryOnAfterTheDiskFillsAndIsFreed(t *testing.T) {
	const total = 200
	for name, fill := range map[string]func(*fixture){
		"the volume": func(s *fixture) {
			space := Must(s.Disk.Space("/"))(s)
			s.Disk.SetCapacity(space.TotalBytes - space.FreeBytes)
			for s.Engine.SetProperty(s.ctx, "k", make([]byte, 4096)) == nil {
			}
		},
		"a log's sync": func(s *fixture) { // as on a file system that allocates late
			s.Disk.SetHook(func(op memfs.Op) error {
				if op.Kind == memfs.OpSync && strings.Contains(op.Path, "topics") {
					return syscall.ENOSPC
				}
				return nil
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			withBroker(t, 10, broker.Options{}, func(s *fixture) {
				ctx, cancel := context.WithTimeout(s.ctx, time.Minute)
				defer cancel()
				consumer := Must(s.operator.Attach(ctx, client.ConsumerOptions{}))(s)
				producer := Must(s.topic.Producer(client.ProducerOptions{}))(s)
				done := make(chan error, 2)
				go func() {
					var err error
					for _, r := range Numbered(10, total) {
						err = errors.Join(err, producer.Send(ctx, r))
						time.Sleep(20 * time.Millisecond)
					}
					done <- errors.Join(err, producer.Close())
				}()
				go func() {
					for seen := make(map[wire.Offset]bool); len(seen) < total; {
						m, err := consumer.Receive(ctx)
						if err != nil {
							done <- err
							return
						}
						seen[m.Offset] = true
						_ = consumer.Ack(m.Receipt) // if the ack is lost, the message comes again
					}
					done <- nil
				}()

				time.Sleep(time.Second)
				fill(s)
				time.Sleep(10 * time.Second)
				Is(s, s.Broker.Health(), wire.ErrFailed, "no space left")
				s.Disk.SetHook(nil)
				s.Disk.SetCapacity(1 << 40)
				OK(s, errors.Join(<-done, <-done))
				OK(s, s.Broker.Health())

				s.Kill()
				s.Start()
				var got []wire.Record
				for m, err := range s.topic.Read(ctx, wire.Earliest(), wire.Latest()) {
					OK(s, err)
					got = append(got, wire.Record{Value: m.Value})
				}
				Equal(s, "the log", got, Numbered(0, total))
			})
		})
	}
}

func TestADeletionInDoubtIsNotLeftForTheNextStart(t *testing.T) {
	withBroker(t, 1, broker.Options{}, func(s *fixture) {
		c := s.Dial(client.Options{RetryFor: -1})
		time.Sleep(time.Second) // for the topic's last save
		var syncs atomic.Int64
		s.Disk.SetHook(func(op memfs.Op) error {
			if op.Kind != memfs.OpSync || !strings.Contains(op.Path, "state") {
				return nil
			}
			if syncs.Add(1) == 2 { // that of the intent, which follows the catalog's epoch
				return syscall.EIO
			}
			return nil
		})
		Is(s, c.DeleteTopic(s.ctx, "t"), wire.ErrFailed)
		Is(s, ErrorOf(c.Topic(s.ctx, "new", client.TopicOptions{})), wire.ErrFailed)
		time.Sleep(time.Second)

		Must(Must(c.Topic(s.ctx, "t", client.TopicOptions{}))(s).Append(s.ctx, Numbered(0, 5)...))(s)
		s.Stop()
		s.Start()
		Equal(s, "the end", Must(s.Engine.LookupTopic(s.ctx, "t"))(s).Offsets().End, 5)
	})
}

func TestATopicWithADamagedNameCanBeDeleted(t *testing.T) {
	ctx, dir := t.Context(), t.TempDir()
	e := Must(engine.Open(dir, engine.Options{}))(t)
	for _, name := range []string{"good", "bad-1", "bad-2"} {
		Must(Must(e.Topic(ctx, name, engine.TopicOptions{}))(t).Append(ctx, Numbered(0, 3)...))(t)
	}
	OK(t, e.Close())

	// Each bad name's row comes to hold the id of the good topic, with a wrong checksum.
	OK(t, os.Remove(filepath.Join(dir, "state", "SYNCED")))
	db := Must(pebble.Open(filepath.Join(dir, "state"), &pebble.Options{}))(t)
	row := append(binary.BigEndian.AppendUint64(nil, 1), 0, 0, 0, 0)
	OK(t, errors.Join(db.Set([]byte("ebad-1"), row, nil), db.Set([]byte("ebad-2"), row, nil), db.Close()))

	e = Must(engine.Open(dir, engine.Options{}))(t)
	b := Must(broker.New(e, broker.Options{}))(t)
	c := Must(client.Dial(ctx, "broker", client.Options{Dial: b.Dial}))(t)
	Is(t, ErrorOf(e.LookupTopic(ctx, "bad-1")), wire.ErrCorrupt)
	OK(t, errors.Join(e.DeleteTopic(ctx, "bad-1"), c.DeleteTopic(ctx, "bad-2")))
	Is(t, e.DeleteTopic(ctx, "bad-1"), wire.ErrNotFound)
	OK(t, errors.Join(c.Close(), b.Close(), e.Close()))

	reports := Must(engine.Verify(ctx, dir))(t)
	Equal(t, "topics", len(reports), 1)
	Equal(t, "the good topic", reports[0].Offsets, wire.Range{End: 3})
	Equal(t, "its damage", len(reports[0].Damage), 0)
	Equal(t, "logs", len(Must(os.ReadDir(filepath.Join(dir, "topics")))(t)), 1)
}
