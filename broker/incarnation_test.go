package broker_test

import (
	"context"
	"iter"
	"testing"
	"time"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	"github.com/reel/reel/engine"
	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

// followAcross follows topic "t" through n messages, is cut off while change runs, and returns
// what it gets next.
func (s *fixture) followAcross(n int, change func()) (wire.Message, error) {
	ctx, cancel := context.WithTimeout(s.ctx, time.Hour)
	defer cancel()
	peer := s.Dial(client.Options{})
	next, stop := iter.Pull2(Must(peer.LookupTopic(ctx, "t"))(s).Follow(ctx, wire.Earliest()))
	defer stop()
	for range n {
		_, err, _ := next()
		OK(s, err)
	}
	peer.SetOffline(true)
	peer.Link().Cut()
	change()
	peer.SetOffline(false)
	m, err, _ := next()
	return m, err
}

func (s *fixture) appendToEngine(n int) {
	Must(Must(s.Engine.Topic(s.ctx, "t", wire.TopicOptions{}))(s).Append(s.ctx, Numbered(0, n)...))(s)
}

// restore restarts the broker on the backup in "/copy".
func (s *fixture) restore() {
	s.Stop()
	OK(s, vfs.RemoveAll(s.Disk, "/data"))
	OK(s, s.Disk.Rename("/copy", "/data"))
	s.Start()
}

func TestFollowEndsWhenItsTopicIsMadeAgain(t *testing.T) {
	withBroker(t, 2, broker.Options{}, func(s *fixture) {
		Is(s, ErrorOf(s.followAcross(2, func() {
			OK(s, s.Engine.DeleteTopic(s.ctx, "t"))
			s.appendToEngine(5)
		})), wire.ErrNotFound, "made again")
	})
}

func TestFollowEndsWhenARestoreHasLostWhatItRead(t *testing.T) {
	for _, appended := range []int{0, 5} {
		withBroker(t, 2, broker.Options{}, func(s *fixture) {
			OK(s, s.Engine.Backup(s.ctx, "/copy"))
			s.appendToEngine(2)
			Is(s, ErrorOf(s.followAcross(4, func() {
				s.restore()
				time.Sleep(time.Second)
				s.appendToEngine(appended)
			})), wire.ErrOutOfRange, "restore")
		})
	}
}

func TestFollowGoesOnInARestoredLogThatHasAllItRead(t *testing.T) {
	withBroker(t, 2, broker.Options{}, func(s *fixture) {
		OK(s, s.Engine.Backup(s.ctx, "/copy"))
		m := Must(s.followAcross(2, func() {
			s.restore()
			s.appendToEngine(1)
		}))(s)
		Equal(s, "next", m.Offset, 2)
	})
}

func TestAnEmbeddedConsumerIsResetByARestoredBackup(t *testing.T) {
	withBroker(t, 3, broker.Options{}, func(s *fixture) {
		var resets []wire.Reset
		attach := func(last wire.Epoch) *engine.Consumer {
			sub := Must(Must(s.Engine.LookupTopic(s.ctx, "t"))(s).LookupSubscription(s.ctx, "s"))(s)
			return Must(sub.Attach(s.ctx, wire.ConsumerOptions{LastEpoch: last, OnReset: func(r wire.Reset) error {
				resets = append(resets, r)
				return nil
			}}))(s)
		}
		c := attach(0)
		ms := Take(s, c, 3)
		OK(s, c.Ack(ms[0].Receipt))
		OK(s, c.Nack(time.Minute, ms[1].Receipt))
		OK(s, s.Engine.Backup(s.ctx, "/copy"))
		s.restore()

		c = attach(ms[0].Epoch)
		Equal(s, "ready", Offsets(Take(s, c, 1)), Count(2, 3))
		Equal(s, "resets", resets, []wire.Reset{{Epoch: c.Epoch(), Offset: 1}})
		time.Sleep(time.Minute)
		Equal(s, "the retry's attempt", Take(s, c, 1)[0].Attempt, 2)
	})
}
