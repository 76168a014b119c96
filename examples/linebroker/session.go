package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/reel/reel/engine"
	"github.com/reel/reel/wire"
)

// window is how many unacked messages a client may have.
const window = 16

// session is one connection. Only the goroutine that reads it touches the fields.
type session struct {
	engine  *engine.Engine
	out     *outbox
	builder wire.Builder
	sub     *engine.Subscription
	feed    *engine.Feed
	tasks   sync.WaitGroup
}

func serveConn(ctx context.Context, e *engine.Engine, conn net.Conn) {
	ctx, hangUp := context.WithCancel(ctx)
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	s := &session{engine: e, out: newOutbox(hangUp)}
	s.tasks.Go(func() { s.out.writeTo(ctx, conn) })
	lines := bufio.NewScanner(conn)
	for lines.Scan() {
		s.out.report(s.execute(ctx, lines.Text()))
	}
	if s.feed != nil {
		// What the client held comes again. It has no lease to wait out, since it
		// must drop its messages when its connection ends.
		s.feed.Lose(0)
	}
	hangUp()
	s.tasks.Wait()
}

func (s *session) execute(ctx context.Context, line string) error {
	verb, args, _ := strings.Cut(line, " ")
	first, rest, _ := strings.Cut(args, " ")
	switch {
	case verb == "PUB":
		return s.publish(ctx, first, rest)
	case verb == "SUB" && s.feed == nil:
		return s.subscribe(ctx, first, rest)
	case verb == "ACK" && s.feed != nil:
		return s.ack(args)
	case verb == "SEEK" && s.feed != nil:
		return s.seek(ctx, args)
	case verb == "CONFIRM" && s.feed != nil:
		return s.confirm(args)
	}
	return errors.New("want PUB, or one SUB and then ACK, SEEK or CONFIRM")
}

// publish does not wait for the disk, so lines that come together share a sync.
func (s *session) publish(ctx context.Context, name, text string) error {
	topic, err := s.engine.Topic(ctx, name, engine.TopicOptions{})
	if err != nil {
		return err
	}
	if err := errors.Join(s.builder.Reset(wire.BatchOptions{}), s.builder.Add(&engine.Record{Value: []byte(text)})); err != nil {
		return err
	}
	return topic.AppendBatch(s.builder.Batch(), func(a engine.Appended, err error) {
		s.out.report(err)
		if err == nil {
			s.out.send("STORED %d", a.First)
		}
	})
}

func (s *session) subscribe(ctx context.Context, topicName, name string) error {
	topic, err := s.engine.Topic(ctx, topicName, engine.TopicOptions{})
	if err != nil {
		return err
	}
	s.sub, err = topic.Subscribe(ctx, name, engine.SubscriptionOptions{Mode: engine.Shared})
	if err != nil {
		return err
	}
	// Acks are this protocol's only flow control, so permits are left unlimited.
	s.feed, err = s.sub.Feed(ctx, engine.FeedOptions{MaxInFlight: window, Window: engine.Unlimited}, engine.Sink{
		Deliver: func(d *engine.Delivery) bool {
			for m, err := range d.Messages() {
				s.out.report(err)
				if err == nil {
					s.out.send("MSG %d %d %q", m.Epoch, m.Offset, m.Value)
				}
			}
			return true
		},
		Reset:    func(r engine.Reset) { s.out.send("RESET %d %d", r.Epoch, r.Offset) },
		Stalled:  s.out.report,
		Detached: s.out.report,
	})
	if err != nil {
		return err
	}
	s.out.send("SUBSCRIBED")
	s.feed.Start()
	return nil
}

// ack leaves it to the engine to refuse one from before a seek.
func (s *session) ack(args string) error {
	var epoch engine.Epoch
	var offset engine.Offset
	if _, err := fmt.Sscanf(args, "%d %d", &epoch, &offset); err != nil {
		return err
	}
	return s.feed.Ack(epoch, engine.Range{First: offset, End: offset + 1})
}

func (s *session) seek(ctx context.Context, position string) error {
	var to engine.Position
	if err := to.UnmarshalText([]byte(position)); err != nil {
		return err
	}
	// The seek waits for this client's CONFIRM too, so reading must go on.
	s.tasks.Go(func() {
		result, err := s.sub.SeekWith(ctx, engine.SeekOptions{To: to, Wait: time.Minute})
		if err == nil && len(result.Unconfirmed) > 0 {
			err = fmt.Errorf("epoch %d has begun, but %q did not confirm it", result.Epoch, result.Unconfirmed)
		}
		s.out.report(err)
		if err == nil {
			s.out.send("SOUGHT %d", result.Epoch)
		}
	})
	return nil
}

func (s *session) confirm(args string) error {
	var epoch engine.Epoch
	_, err := fmt.Sscanf(args, "%d", &epoch)
	if err == nil {
		s.feed.Confirm(epoch)
	}
	return err
}
