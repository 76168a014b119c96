package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/reel/reel/broker/internal/auth"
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

type operation struct {
	// right is what the client needs on the request's topic, if that has one.
	right auth.Right
	// Either run fills in a reply, or serve sends its own answer.
	run   func(*call, context.Context) error
	serve func(*conn, context.Context, *exchange, *wire.Request) error
}

const anyRight = auth.Produce | auth.Consume

var operations = map[wire.Op]operation{
	wire.OpPublish:          {right: auth.Produce, serve: (*conn).publish},
	wire.OpAttach:           {right: auth.Consume, serve: (*conn).attach},
	wire.OpRead:             {right: auth.Consume, serve: (*conn).read},
	wire.OpResolve:          {right: auth.Consume, run: (*call).resolve},
	wire.OpLastSequence:     {right: auth.Produce, run: (*call).lastSequence},
	wire.OpSyncSubscription: {right: auth.Consume, run: (*call).syncSubscription},

	wire.OpSync:       {run: func(c *call, ctx context.Context) error { return c.conn.broker.engine.Sync(ctx) }},
	wire.OpBackup:     {run: (*call).backup},
	wire.OpListTopics: {run: (*call).listTopics},

	wire.OpOpenTopic: {right: anyRight, run: (*call).openTopic},
	wire.OpTopicMap: {right: anyRight, run: func(c *call, ctx context.Context) error {
		return c.withMap(c.catalog.Map(ctx, c.Topic))
	}},
	wire.OpGrowTopic: {right: auth.Admin, run: func(c *call, ctx context.Context) error {
		return c.withMap(c.catalog.Grow(ctx, c.Topic, c.Layout))
	}},
	wire.OpTopicOptions: {right: anyRight, run: func(c *call, ctx context.Context) (err error) {
		c.reply.TopicOptions, err = c.catalog.TopicOptions(ctx, c.Topic)
		return err
	}},
	wire.OpConfigureTopic: {right: auth.Admin, run: func(c *call, ctx context.Context) error {
		return c.catalog.ConfigureTopic(ctx, c.Topic, c.TopicOptions)
	}},
	wire.OpTopicStats: {right: auth.Consume, run: (*call).topicStats},
	wire.OpDeleteTopic: {right: auth.Admin, run: func(c *call, ctx context.Context) error {
		return c.catalog.DeleteTopic(ctx, c.Topic)
	}},

	wire.OpListSubscriptions: {right: auth.Consume, run: func(c *call, ctx context.Context) (err error) {
		c.reply.Names, err = c.catalog.Subscriptions(ctx, c.Topic)
		c.partial = len(c.reply.Names) > 0
		return err
	}},
	wire.OpSubscribe: {right: auth.Consume, run: func(c *call, ctx context.Context) error {
		return c.setOptions(ctx, c.catalog.Subscribe)
	}},
	wire.OpConfigureSubscription: {right: auth.Admin, run: func(c *call, ctx context.Context) error {
		return c.setOptions(ctx, c.catalog.ConfigureSubscription)
	}},
	wire.OpDeleteSubscription: {right: auth.Admin, run: func(c *call, ctx context.Context) error {
		return c.catalog.DeleteSubscription(ctx, c.target)
	}},
	wire.OpSubscriptionStats: {right: auth.Consume, run: (*call).subscriptionStats},
	wire.OpDescribe: {right: auth.Consume, run: func(c *call, ctx context.Context) (err error) {
		c.reply.Subscriptions, err = c.catalog.Describe(ctx, c.target)
		c.partial = len(c.reply.Subscriptions) > 0
		return err
	}},
	wire.OpPause:  {right: auth.Admin, run: func(c *call, ctx context.Context) error { return c.catalog.Pause(ctx, c.target) }},
	wire.OpResume: {right: auth.Admin, run: func(c *call, ctx context.Context) error { return c.catalog.Resume(ctx, c.target) }},
	wire.OpSeek: {right: auth.Consume, run: func(c *call, ctx context.Context) (err error) {
		c.reply.Seeks, err = c.catalog.Seek(ctx, c.target, c.Seek)
		c.partial = len(c.reply.Seeks) > 0
		return err
	}},
	wire.OpHistory: {right: auth.Consume, run: (*call).history},
	wire.OpSkip:    {right: auth.Admin, run: (*call).skip},
	wire.OpRedrive: {right: auth.Admin, run: func(c *call, ctx context.Context) (err error) {
		c.reply.Count, err = c.catalog.Redrive(ctx, c.target)
		c.partial = c.reply.Count > 0
		return err
	}},

	wire.OpSetLane: {right: auth.Admin, run: func(c *call, ctx context.Context) error {
		return c.catalog.SetLane(ctx, c.target, c.Lane, c.LaneOptions)
	}},
	wire.OpPromoteLane: {right: auth.Admin, run: func(c *call, ctx context.Context) error {
		return c.catalog.PromoteLane(ctx, c.target, c.Lane)
	}},
	wire.OpRetireLane: {right: auth.Admin, run: func(c *call, ctx context.Context) error {
		return c.catalog.RetireLane(ctx, c.target, c.Lane, c.Disposal)
	}},

	wire.OpMove:          {right: auth.Admin, run: onCluster(0, (*call).move)},
	wire.OpClusterStatus: {run: onCluster(0, (*call).clusterStatus)},
	wire.OpAddNode:       {run: onCluster(auth.Admin, (*call).addNode)},
	wire.OpRemoveNode:    {run: onCluster(auth.Admin, (*call).removeNode)},
	wire.OpFinalize:      {run: onCluster(auth.Admin, (*call).finalize)},
}

// run answers a request, unless it returns an error.
func (c *conn) run(ctx context.Context, x *exchange, req *wire.Request) error {
	op, ok := operations[req.Op]
	if !ok {
		return fmt.Errorf("%w request %.64q: this broker does not know it", wire.ErrUnsupported, req.Op)
	}
	if op.right != 0 {
		if err := cmp.Or(wire.CheckName("topic", req.Topic), c.who.Check(op.right, req.Topic)); err != nil {
			return err
		}
	}
	if op.serve != nil {
		if err := c.watch(ctx, req.Topic); err != nil {
			return err
		}
		return op.serve(c, ctx, x, req)
	}
	call := &call{Request: req, conn: c, catalog: c.broker.catalog, target: catalog.Target{Topic: req.Topic, Subscription: req.Subscription}}
	if req.Partition != nil {
		call.target.Partitions = []int{*req.Partition}
	}
	err := op.run(call, ctx)
	if err != nil && !call.partial {
		return err
	}
	call.reply.Fault = wire.NewFault(err)
	return c.reply(x, &call.reply)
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
	if err := c.conn.who.CheckAll(auth.Admin); err != nil {
		return err
	}
	if !filepath.IsAbs(c.Path) {
		return fmt.Errorf("%w backup path %q: it is on the broker's machine, so it must be absolute", wire.ErrInvalid, c.Path)
	}
	return c.conn.broker.engine.Backup(ctx, c.Path)
}

func (c *call) listTopics(context.Context) error {
	c.reply.Names = slices.DeleteFunc(slices.Clone(c.catalog.Topics()), func(topic string) bool { return !c.conn.who.May(anyRight, topic) })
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
		if denied := c.conn.who.Check(auth.Admin, c.Topic); denied != nil {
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
	if err := c.catalog.Skip(ctx, c.target, c.Range); err != nil {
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
