// Package engine is an embeddable commit log and cursor engine, whose
// subscriptions can be rewound while their consumers run.
//
// An [Engine] is a directory of topics. A [Topic] is a log of messages. A
// [Subscription] remembers which of them have been acknowledged, and shares the
// rest among its consumers. A [Consumer] receives and acks.
//
// A broker does the same without decoding anything: it stores encoded batches
// with [Topic.AppendBatch], and has them pushed to a [Sink] through a [Feed].
//
// Delivery is at least once. Every type is safe for concurrent use, except
// [Buffer]. Bad input and bad disks give errors; the package never prints,
// exits or panics for either.
package engine

// Locks are taken in this order, and none is held while a caller's function runs,
// but for Feed.out around those of a Sink:
//
//	Subscription.moving, Engine.copying, Engine.admin, Topic.saving, Feed.out,
//	Topic.mu, Subscription.mu, and last any other.
