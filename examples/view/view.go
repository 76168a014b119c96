package main

import (
	"context"

	"github.com/reel/reel/client"
)

// view is the revenue from each item. It needs no lock, since OnReset runs inside
// the receive call, on the same goroutine as the rest.
type view struct {
	load func() (prices map[string]int, err error)
	show func(totals map[string]int)

	prices, totals map[string]int
	// applied has what each message added, in order, so that it can be taken back.
	// In a database this would be a column of offsets.
	applied []sale
}

type sale struct {
	offset client.Offset
	item   string
	price  int
}

// follow keeps the view up to date until ctx ends. The topic has one partition.
func (v *view) follow(ctx context.Context, c *client.Client) error {
	sales, err := c.TopicWith(ctx, "sales", client.TopicOptions{}, client.Layout{Partitions: 1})
	if err != nil {
		return err
	}
	sub, err := sales.Subscribe(ctx, "revenue", client.SubscriptionOptions{})
	if err != nil {
		return err
	}
	consumer, err := sub.Attach(ctx, client.ConsumerOptions{OnReset: v.reset})
	if err != nil {
		return err
	}
	// The view is in memory, so building it at the start is just one more rewind.
	v.totals = make(map[string]int)
	if _, err := sub.Seek(ctx, client.Earliest()); err != nil {
		return err
	}
	for buf := new(client.Buffer); ; v.show(v.totals) {
		messages, err := consumer.ReceiveBatch(ctx, buf)
		if err != nil {
			return err
		}
		for _, m := range messages {
			v.apply(m)
		}
		// This fails if a seek has come meanwhile, or the consumer has ended. The
		// next receive call deals with both.
		_ = consumer.AckThrough(messages[len(messages)-1].Receipt)
	}
}

func (v *view) apply(m client.Message) {
	if n := len(v.applied); n > 0 && m.Offset <= v.applied[n-1].offset {
		return // delivery is at least once, and this is a repeat
	}
	s := sale{m.Offset, string(m.Value), v.prices[string(m.Value)]}
	v.applied = append(v.applied, s)
	v.totals[s.item] += s.price
}

// reset takes back what is about to be replayed. No message from before the seek
// follows it, and none from after comes first.
func (v *view) reset(r client.Reset) (err error) {
	v.prices, err = v.load()
	if err != nil {
		return err
	}
	for n := len(v.applied) - 1; n >= 0 && v.applied[n].offset >= r.Lowest; n-- {
		v.totals[v.applied[n].item] -= v.applied[n].price
		v.applied = v.applied[:n]
	}
	v.show(v.totals)
	return nil
}
