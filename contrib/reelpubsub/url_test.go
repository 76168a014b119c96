package reelpubsub

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"gocloud.dev/gcerrors"
	"gocloud.dev/pubsub"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	"github.com/reel/reel/engine"
	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/reeltest"
	"github.com/reel/reel/wire"
)

func openTopic(t *testing.T, url string) *pubsub.Topic {
	t.Helper()
	topic := Must(pubsub.OpenTopic(t.Context(), url))(t)
	t.Cleanup(func() { OK(t, topic.Shutdown(context.Background())) })
	return topic
}

func send(t *testing.T, topic *pubsub.Topic, body string) {
	t.Helper()
	OK(t, topic.Send(t.Context(), &pubsub.Message{Body: []byte(body)}))
}

func receive(t *testing.T, sub *pubsub.Subscription, want string) *pubsub.Message {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	m := Must(sub.Receive(ctx))(t)
	Equal(t, "the body", string(m.Body), want)
	return m
}

func TestOneDirectoryHasOneEngineUntilTheLastShutdown(t *testing.T) {
	ctx, root := t.Context(), t.TempDir()
	t.Chdir(root)
	topic := Must(pubsub.OpenTopic(ctx, "reel:my%20data?topic=a/b"))(t)
	OK(t, os.Symlink("my data", "link"))
	sub := Must(pubsub.OpenSubscription(ctx, "reel://"+root+"/link/?topic=a/b&subscription=s"))(t)
	// An open that fails must not count as a user.
	Is(t, ErrorOf(pubsub.OpenTopic(ctx, "reel:link?topic=%00")), wire.ErrInvalid)
	Is(t, ErrorOf(pubsub.OpenSubscription(ctx, "reel:link?topic=a/b&subscription=%00")), wire.ErrInvalid)

	send(t, topic, "one")
	OK(t, topic.Shutdown(ctx))
	receive(t, sub, "one").Ack()
	Is(t, ErrorOf(engine.Open("my data", engine.Options{})), wire.ErrLocked)
	OK(t, sub.Shutdown(ctx))
	OK(t, Must(engine.Open("my data", engine.Options{}))(t).Close())
}

func TestShutdownKeepsAcksAndGivesBackTheRest(t *testing.T) {
	inBothPlaces(t, func(t *testing.T, place string) {
		ctx, url := t.Context(), place+"?topic=t&subscription=s"
		topic := Must(pubsub.OpenTopic(ctx, place+"?topic=t"))(t)
		send(t, topic, "one")
		send(t, topic, "two")
		OK(t, topic.Shutdown(ctx))
		for _, want := range []string{"one", "two"} {
			sub := Must(pubsub.OpenSubscription(ctx, url))(t)
			receive(t, sub, want).Ack()
			OK(t, sub.Shutdown(ctx))
		}
	})
}

func TestAnAckFromBeforeASeekDoesNotEndTheSubscription(t *testing.T) {
	inBothPlaces(t, func(t *testing.T, place string) {
		ctx := t.Context()
		send(t, openTopic(t, place+"?topic=t"), "one")
		sub := Must(pubsub.OpenSubscription(ctx, place+"?topic=t&subscription=s"))(t)
		stale := receive(t, sub, "one")
		var embedded *engine.Subscription
		var remote *client.Subscription
		if sub.As(&embedded) {
			Must(embedded.Seek(ctx, engine.Earliest()))(t)
		} else {
			Equal(t, "As", sub.As(&remote), true)
			Must(remote.Seek(ctx, engine.Earliest()))(t)
		}
		stale.Ack()
		receive(t, sub, "one").Ack()
		OK(t, sub.Shutdown(ctx))
	})
}

func TestARefusedMessageFailsNoOtherSend(t *testing.T) {
	inBothPlaces(t, func(t *testing.T, place string) {
		topic := openTopic(t, place+"?topic=t")
		bodies := [][]byte{nil, make([]byte, wire.MaxRecordBytes+1)}
		want := []gcerrors.ErrorCode{gcerrors.OK, gcerrors.InvalidArgument}
		var senders sync.WaitGroup
		for i := range 16 {
			senders.Go(func() {
				if err := topic.Send(t.Context(), &pubsub.Message{Body: bodies[i%2]}); gcerrors.Code(err) != want[i%2] {
					t.Errorf("send %d gave %v, want the code %v", i, err, want[i%2])
				}
			})
		}
		senders.Wait()
	})
}

func TestANewSubscriptionIsSharedAndAnOldOneKeepsItsMode(t *testing.T) {
	ctx, server := t.Context(), reeltest.Start(t)
	topic := Must(server.Client().Topic(ctx, "t", wire.TopicOptions{}))(t)
	Must(topic.Subscribe(ctx, "old", wire.SubscriptionOptions{Mode: wire.KeyShared}))(t)
	for name, want := range map[string]wire.Mode{"old": wire.KeyShared, "new": wire.Shared} {
		OK(t, Must(pubsub.OpenSubscription(ctx, "reel://"+server.Addr()+"?topic=t&subscription="+name))(t).Shutdown(ctx))
		Equal(t, name, Must(Must(topic.LookupSubscription(ctx, name))(t).Options(ctx))(t).Mode, want)
	}
}

func TestAnOpenerPresentsItsToken(t *testing.T) {
	const token = "0123456789abcdef0123456789abcdef"
	ctx, tokens := t.Context(), filepath.Join(t.TempDir(), "tokens")
	OK(t, os.WriteFile(tokens, fmt.Appendf(nil, "app %s admin:*\n", token), 0o600))
	url := "reel://" + reeltest.StartWith(t, broker.Options{TokenFile: tokens}).Addr() + "?topic=t"
	Is(t, ErrorOf(pubsub.OpenTopic(ctx, url)), wire.ErrDenied)
	var mux pubsub.URLMux
	mux.RegisterTopic(Scheme, &URLOpener{Client: client.Options{Token: token}})
	OK(t, Must(mux.OpenTopic(ctx, url))(t).Shutdown(ctx))
}

func TestABadURLIsRefusedAndCreatesNothing(t *testing.T) {
	t.Chdir(t.TempDir())
	addr := reeltest.Start(t).Addr()
	for url, cause := range map[string]string{
		"reel:data":                               "topic=NAME",
		"reel:data?topic=":                        "topic=NAME",
		"reel:data?topic=a&topic=b":               "once",
		"reel:data?topic=a&subscription=s":        `parameter "subscription"`,
		"reel:data?topic=a;b":                     "query",
		"reel:data?topic=a#b":                     "%23",
		"reel:da%zz?topic=a":                      "path",
		"reel://?topic=a":                         "HOST:PORT",
		"reel://" + addr + "/data?topic=a":        "HOST:PORT",
		"reel://user:secret@" + addr + "?topic=a": "URLOpener.Client",
	} {
		Is(t, ErrorOf(pubsub.OpenTopic(t.Context(), url)), wire.ErrInvalid, cause)
	}
	Is(t, ErrorOf(pubsub.OpenSubscription(t.Context(), "reel:data?topic=a")), wire.ErrInvalid, "subscription=NAME")
	Equal(t, "the number of files", len(Must(os.ReadDir("."))(t)), 0)
}
