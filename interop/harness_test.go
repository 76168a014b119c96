package interop

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"regexp"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"
	"github.com/apache/pulsar-client-go/pulsaradmin"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"
	"github.com/stretchr/testify/require"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	"github.com/reel/reel/engine"
)

const topic, subscription = "orders", "billing"

// must(f())(t) is f's result, unless it fails.
func must[T any](v T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		require.NoError(t, err)
		return v
	}
}

// server is a broker in this process, on ports of its own.
type server struct {
	*testing.T
	ctx          context.Context
	dir          string
	options      broker.Options
	pulsar, http string
	broker       *broker.Broker
	stop         func()
}

func start(t *testing.T, o broker.Options) *server {
	t.Parallel()
	return startNode(t, o, nil)
}

// startNode also serves the native protocol on l, if there is one.
func startNode(t *testing.T, o broker.Options, l net.Listener) *server {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	s := &server{T: t, ctx: ctx, dir: t.TempDir(), options: o}
	s.run(l)
	t.Cleanup(func() { s.stop() })
	return s
}

// run starts the broker, on the ports that it had before, if any.
func (s *server) run(native net.Listener) {
	e := must(engine.Open(s.dir, engine.Options{}))(s)
	b := must(broker.New(e, s.options))(s)
	var serving sync.WaitGroup
	background := func(serve func(net.Listener) error, l net.Listener) {
		serving.Go(func() {
			if err := serve(l); err != nil {
				s.Error(err)
			}
		})
	}
	if native != nil {
		background(b.Serve, native)
	}
	for addr, serve := range map[*string]func(net.Listener) error{&s.pulsar: b.ServePulsar, &s.http: b.ServeAdmin} {
		l := must(net.Listen("tcp", cmp.Or(*addr, "127.0.0.1:0")))(s)
		*addr = l.Addr().String()
		background(serve, l)
	}
	s.broker = b
	s.stop = sync.OnceFunc(func() {
		require.NoError(s, errors.Join(b.Close(), e.Close()))
		serving.Wait()
	})
}

func (s *server) connect(o pulsar.ClientOptions) pulsar.Client {
	o.URL, o.Logger = cmp.Or(o.URL, "pulsar://"+s.pulsar), pulsarlog.DefaultNopLogger()
	c := must(pulsar.NewClient(o))(s)
	s.Cleanup(c.Close)
	return c
}

func (s *server) stock() pulsar.Client { return s.connect(pulsar.ClientOptions{}) }

func (s *server) producer(c pulsar.Client, o pulsar.ProducerOptions) pulsar.Producer {
	o.Topic = cmp.Or(o.Topic, topic)
	return must(c.CreateProducer(o))(s)
}

func (s *server) consumer(c pulsar.Client, o pulsar.ConsumerOptions) pulsar.Consumer {
	if o.TopicsPattern == "" {
		o.Topic = cmp.Or(o.Topic, topic)
	}
	o.SubscriptionName, o.SubscriptionInitialPosition = cmp.Or(o.SubscriptionName, subscription), pulsar.SubscriptionPositionEarliest
	return must(c.Subscribe(o))(s)
}

func (s *server) admin() (pulsaradmin.Client, utils.TopicName) {
	return must(pulsaradmin.NewClient(&pulsaradmin.Config{WebServiceURL: "http://" + s.http}))(s), *must(utils.GetTopicName(topic))(s)
}

// native returns the topic as the native client sees it.
func (s *server) native() *client.Topic {
	c := must(client.Dial(s.ctx, "in-process", client.Options{Dial: s.broker.Dial}))(s)
	s.Cleanup(func() { require.NoError(s, c.Close()) })
	return must(c.Topic(s.ctx, topic, client.TopicOptions{}))(s)
}

// inBatches has a producer's batches end only when they have n messages, or are flushed.
func inBatches(n uint) pulsar.ProducerOptions {
	return pulsar.ProducerOptions{BatchingMaxMessages: n, BatchingMaxPublishDelay: time.Hour}
}

// publish sends the numbers from first up to end, each with a key of its own.
func (s *server) publish(p pulsar.Producer, first, end int) {
	failures := make(chan error, end-first)
	for n := first; n < end; n++ {
		m := &pulsar.ProducerMessage{Payload: []byte(strconv.Itoa(n)), Key: fmt.Sprint("key ", n)}
		p.SendAsync(s.ctx, m, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) { failures <- err })
	}
	require.NoError(s, p.FlushWithCtx(s.ctx))
	for range end - first {
		require.NoError(s, <-failures)
	}
}

func (s *server) receive(c pulsar.Consumer) pulsar.Message {
	s.Helper()
	return must(c.Receive(s.ctx))(s)
}

// expect receives the numbers from first up to end, in order.
func (s *server) expect(c pulsar.Consumer, first, end int) (all []pulsar.Message) {
	s.Helper()
	for n := first; n < end; n++ {
		m := s.receive(c)
		require.Equal(s, strconv.Itoa(n), string(m.Payload()))
		all = append(all, m)
	}
	return all
}

// awaitBacklog waits for acks that travel in the background.
func (s *server) awaitBacklog(sub *client.Subscription, want uint64) {
	s.Helper()
	for must(sub.Stats(s.ctx))(s).Backlog != want {
		time.Sleep(5 * time.Millisecond)
	}
}

// pulsarConnections returns how many the broker has ever accepted.
func (s *server) pulsarConnections() int {
	reply, err := http.Get("http://" + s.http + "/metrics")
	require.NoError(s, err)
	defer func() { require.NoError(s, reply.Body.Close()) }()
	match := regexp.MustCompile(`accepted\w*\{protocol="pulsar"\} (\d+)`).FindSubmatch(must(io.ReadAll(reply.Body))(s))
	require.NotNil(s, match)
	return must(strconv.Atoi(string(match[1])))(s)
}
