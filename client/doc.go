// Package client talks to a Reel broker. It has the engine's words, types and
// errors, so a program moves from embedded to remote by changing how it opens:
//
//	c, err := client.Dial(ctx, "127.0.0.1:7650", client.Options{})
//	topic, err := c.Topic(ctx, "orders", client.TopicOptions{})
//
// Every type is safe for concurrent use.
//
// A call rides out a lost broker or a change of leader for up to
// [Options.RetryFor], and appends are stored once however often they are sent.
// A call that is not safe to repeat, such as a seek, gives [ErrUnknownOutcome]
// if it was sent and no answer came.
package client

// Locks are taken in this order: conn.handling, conn.flushing, Consumer.mu or
// Producer.mu, route.mu, Client.mu, conn.mu, and last the outbox's.
