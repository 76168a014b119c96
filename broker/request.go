package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/reel/reel/broker/internal/catalog"
	"github.com/reel/reel/engine"
	"github.com/reel/reel/wire"
)

// call is a request that is answered with one reply.
type call struct {
	*wire.Request
	conn    *conn
	catalog *catalog.Catalog
	target  catalog.Target
	reply   wire.Reply
	partial bool // the reply has results that stand, even beside an error
}

// streamHandlers serve the requests that queue their own answer, and not a [wire.Reply].
var streamHandlers = map[wire.Op]func(*conn, context.Context, *exchange, *wire.Request) error{
	wire.OpPublish: (*conn).publish,
	wire.OpAttach:  (*conn).attach,
	wire.OpRead:    (*conn).read,
}

// callHandlers translate the requests that have a result or checks of their own. Any
// other operation in the catalog's table is served by [call.apply].
var callHandlers = map[wire.Op]func(*call, context.Context) error{
	wire.OpResolve:          (*call).resolve,
	wire.OpLastSequence:     (*call).lastSequence,
	wire.OpSyncSubscription: (*call).syncSubscription,

	wire.OpSync:       func(c *call, ctx context.Context) error { return c.conn.broker.engine.Sync(ctx) },
	wire.OpBackup:     (*call).backup,
	wire.OpListTopics: (*call).listTopics,

	wire.OpOpenTopic:  (*call).openTopic,
	wire.OpTopicStats: (*call).topicStats,
	wire.OpTopicMap:   func(c *call, ctx context.Context) error { return c.withMap(c.catalog.Map(ctx, c.Topic)) },
	wire.OpGrowTopic:  func(c *call, ctx context.Context) error { return c.withMap(c.catalog.Grow(ctx, c.Topic, c.Layout)) },
	wire.OpTopicOptions: func(c *call, ctx context.Context) (err error) {
		c.reply.TopicOptions, err = c.catalog.TopicOptions(ctx, c.Topic)
		return err
	},
	wire.OpConfigureTopic: func(c *call, ctx context.Context) error {
		return c.catalog.ConfigureTopic(ctx, c.Topic, c.TopicOptions)
	},
	wire.OpDeleteTopic: func(c *call, ctx context.Context) error { return c.catalog.DeleteTopic(ctx, c.Topic) },

	wire.OpListSubscriptions:     (*call).listSubscriptions,
	wire.OpSubscribe:             func(c *call, ctx context.Context) error { return c.setOptions(ctx, c.catalog.Subscribe) },
	wire.OpConfigureSubscription: func(c *call, ctx context.Context) error { return c.setOptions(ctx, c.catalog.ConfigureSubscription) },
	wire.OpSubscriptionStats:     (*call).subscriptionStats,
	wire.OpDescribe:              (*call).describe,
	wire.OpSeek:                  (*call).seek,
	wire.OpHistory:               (*call).history,
	wire.OpSkip:                  (*call).skip,
	wire.OpRedrive:               (*call).redrive,

	wire.OpMove:          onCluster((*call).move),
	wire.OpClusterStatus: onCluster((*call).clusterStatus),
	wire.OpAddNode:       onCluster((*call).addNode),
	wire.OpRemoveNode:    onCluster((*call).removeNode),
	wire.OpFinalize:      onCluster((*call).finalize),
}

// serveRequest checks the client's right and runs the request's handler. If it returns
// an error, the caller must end the exchange with it.
func (c *conn) serveRequest(ctx context.Context, x *exchange, req *wire.Request) error {
	serveStream, serveCall := streamHandlers[req.Op], callHandlers[req.Op]
	if serveCall == nil && catalog.CanApply(req.Op) {
		serveCall = (*call).apply
	}
	if serveStream == nil && serveCall == nil {
		return fmt.Errorf("%w request %.64q: this broker does not know it", wire.ErrUnsupported, req.Op)
	}
	if catalog.NamesTopic(req.Op) {
		if err := wire.CheckName("topic", req.Topic); err != nil {
			return err
		}
	}
	if err := catalog.Authorize(c.who, req.Op, req.Topic); err != nil {
		return err
	}
	if serveStream != nil {
		if err := c.watch(ctx, req.Topic); err != nil {
			return err
		}
		return serveStream(c, ctx, x, req)
	}
	call := &call{Request: req, conn: c, catalog: c.broker.catalog, target: catalog.Target{Topic: req.Topic, Subscription: req.Subscription}}
	if req.Partition != nil {
		call.target.Partitions = []int{*req.Partition}
	}
	err := serveCall(call, ctx)
	if err != nil && !call.partial {
		return err
	}
	call.reply.Fault = wire.NewFault(err)
	return c.reply(x, &call.reply)
}

// apply serves an operation that has no result, as its row in the catalog says.
func (c *call) apply(ctx context.Context) error {
	return c.catalog.Apply(ctx, c.Op, c.target, catalog.Request{Lane: c.Lane, LaneOptions: c.LaneOptions, Disposal: c.Disposal, Range: c.Range})
}

// partitionOf is for requests to one partition's leader, which by default are for the first.
func partitionOf(req *wire.Request) int {
	if req.Partition == nil {
		return 0
	}
	return *req.Partition
}

func (c *conn) partition(ctx context.Context, req *wire.Request) (*engine.Topic, error) {
	return c.broker.catalog.Partition(ctx, req.Topic, partitionOf(req))
}

func (c *conn) subscription(ctx context.Context, req *wire.Request) (*engine.Subscription, error) {
	topic, err := c.partition(ctx, req)
	if err != nil {
		return nil, err
	}
	return topic.LookupSubscription(ctx, req.Subscription)
}

func (c *call) resolve(ctx context.Context) error {
	topic, err := c.conn.partition(ctx, c.Request)
	if err == nil {
		c.reply.Offset, err = topic.Resolve(c.Position)
	}
	return err
}

func (c *call) lastSequence(ctx context.Context) error {
	topic, err := c.conn.partition(ctx, c.Request)
	if err != nil {
		return err
	}
	if sequence, ok := topic.LastSequence(c.Producer); ok {
		c.reply.Sequence = &sequence
	}
	return nil
}

func (c *call) syncSubscription(ctx context.Context) error {
	sub, err := c.conn.subscription(ctx, c.Request)
	if err != nil {
		return err
	}
	return sub.Sync(ctx)
}

func (c *call) backup(ctx context.Context) error {
	if !filepath.IsAbs(c.Path) {
		return fmt.Errorf("%w backup path %q: it is on the broker's machine, so it must be absolute", wire.ErrInvalid, c.Path)
	}
	return c.conn.broker.engine.Backup(ctx, c.Path)
}

func (c *call) listTopics(context.Context) error {
	c.reply.Names = slices.DeleteFunc(slices.Clone(c.catalog.Topics()), func(topic string) bool { return !catalog.Allows(c.conn.who, wire.OpTopicMap, topic) })
	return nil
}

func (c *call) withMap(m wire.TopicMap, err error) error {
	c.reply.Map = c.conn.show(m)
	return err
}

// openTopic lets any user make a plain topic, and only an administrator choose how.
func (c *call) openTopic(ctx context.Context) error {
	l := c.Layout
	if c.TopicOptions != (wire.TopicOptions{}) || l.Partitions != 0 || l.Replicas != 0 || len(l.On) > 0 {
		if denied := catalog.Authorize(c.conn.who, catalog.OpCreateTopic, c.Topic); denied != nil {
			if _, err := c.catalog.Map(ctx, c.Topic); errors.Is(err, wire.ErrNotFound) {
				return denied
			} else if err != nil {
				return err
			}
		}
	}
	m, _, err := c.catalog.CreateTopic(ctx, c.Topic, l, c.TopicOptions)
	return c.withMap(m, err)
}

func (c *call) topicStats(ctx context.Context) error {
	stats, err := c.catalog.TopicStats(ctx, c.Topic)
	if c.Partition != nil {
		if stats = slices.DeleteFunc(stats, func(s wire.TopicStats) bool { return s.Partition != *c.Partition }); len(stats) > 0 {
			err = nil
		} else if err == nil {
			err = fmt.Errorf("partition %d of topic %q: %w", *c.Partition, c.Topic, wire.ErrNotFound)
		}
	}
	c.reply.TopicStats, c.partial = stats, len(stats) > 0
	return err
}

func (c *call) setOptions(ctx context.Context, set func(context.Context, catalog.Target, wire.SubscriptionOptions) error) error {
	if err := c.conn.who.CheckDeadLetter(c.Topic, c.Subscription, c.SubscriptionOptions); err != nil {
		return err
	}
	return set(ctx, c.target, c.SubscriptionOptions)
}

func (c *call) subscriptionStats(ctx context.Context) error {
	all, err := c.catalog.SubscriptionStats(ctx, c.target)
	sum := &c.reply.Stats
	for _, s := range all {
		sum.Epoch, sum.Limit = max(sum.Epoch, s.Epoch), cmp.Or(sum.Limit, s.Limit)
		sum.Backlog += s.Backlog
		sum.Ready += s.Ready
		sum.InFlight += s.InFlight
		sum.Delayed += s.Delayed
	}
	c.partial = len(all) > 0
	return err
}

func (c *call) listSubscriptions(ctx context.Context) (err error) {
	c.reply.Names, err = c.catalog.Subscriptions(ctx, c.Topic)
	c.partial = len(c.reply.Names) > 0
	return err
}

func (c *call) describe(ctx context.Context) (err error) {
	c.reply.Subscriptions, err = c.catalog.Describe(ctx, c.target)
	c.partial = len(c.reply.Subscriptions) > 0
	return err
}

func (c *call) seek(ctx context.Context) (err error) {
	c.reply.Seeks, err = c.catalog.Seek(ctx, c.target, c.Seek)
	c.partial = len(c.reply.Seeks) > 0
	return err
}

func (c *call) redrive(ctx context.Context) (err error) {
	c.reply.Count, err = c.catalog.Redrive(ctx, c.target)
	c.partial = c.reply.Count > 0
	return err
}

// history leaves a gap for each partition that has no answer, so that the others keep their places.
func (c *call) history(ctx context.Context) error {
	all, err := c.catalog.History(ctx, c.target)
	for _, h := range all {
		for len(c.reply.History) < h.Partition-partitionOf(c.Request) {
			c.reply.History = append(c.reply.History, nil)
		}
		c.reply.History = append(c.reply.History, h.Seeks)
	}
	c.partial = len(all) > 0
	return err
}

func (c *call) skip(ctx context.Context) error {
	if err := c.apply(ctx); err != nil {
		return err
	}
	for _, conn := range c.conn.broker.clients() {
		for _, f := range conn.feeds() {
			if f.key.topic == c.Topic && f.key.partition == partitionOf(c.Request) && f.key.subscription == c.Subscription {
				f.skipped(c.Range)
			}
		}
	}
	return nil
}
