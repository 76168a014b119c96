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
//
// # Main types
//
// A [Client] owns the connections. A [Topic] and a [Subscription] are handles
// for all of a topic's partitions, or for one. A [Producer] batches records, and
// a [Consumer] prefetches messages and acks them. Plain data types such as
// [Record] and [Message] are aliases of those in package [wire].
//
// The rest of this page is for those who read the source. A conn is one
// connection, with a reader and a writer goroutine. An exchange is one request on
// it, with the frames that follow. A route caches where a topic's partitions are
// led. A Producer has a partitionProducer for each partition, and a Consumer a
// partitionConsumer. Those outlive connections; their streams on the current
// connection are a publishStream and an attachment.
//
// # The path of an append
//
//  1. [Topic.Append] calls the batching.Producer that the topic's handles share.
//     That picks the partition, encodes the records as one batch under the next
//     sequence number, and queues the batch for the partitionProducer.
//  2. If there is no stream, partitionProducer.connect opens one through
//     route.callLeader, which finds the leader and retries under a backoff.
//  3. partitionProducer.Push hands the batch to the connection's writer.
//  4. The broker stores the batch and answers with its offset. The reader calls
//     publishStream.frame, which takes the batch off the queue and wakes Append.
//  5. If the connection breaks first, publishStream.ended reconnects and the queue
//     is sent again. The broker drops a batch whose sequence it has stored.
//
// # The path of a reset notice
//
//  1. After a seek, the broker puts a reset frame into each consumer's stream,
//     behind the last delivery of the old epoch and before the first of the new.
//  2. On the reader goroutine, conn.readFrame finds the frame's exchange, and
//     attachment.frame calls attachment.reset.
//  3. Under Consumer.mu, partitionConsumer.beginEpoch drops the prefetched messages
//     and the unsent acks, cancels the handlers of [Consumer.Work], and adopts the
//     new epoch, which makes older receipts stale. It saves the [Reset] for later.
//  4. attachment.reset sends the confirmation, without waiting for the
//     application. The broker answers the seek once every consumer has confirmed,
//     or names those that did not in time.
//  5. The next receive call finds the saved Reset in Consumer.await, and runs
//     OnReset before it hands out any message of the new epoch.
//
// A consumer that was detached during the seek presents the last epoch that it
// saw when it attaches again, and the broker then sends the reset. recall.go
// says how a consumer keeps its receipts through a planned change of leader.
//
// # Invariants
//
//   - A connection's reader never waits for the application. The only user code
//     that it runs is the logger and the callbacks of [Producer.SendFunc].
//   - A partition's queue holds only deliveries of its current attachment and
//     epoch, and they are handed out only while the connection has a lease.
//   - Batches are sent, confirmed and reported in order within a partition, and
//     keep their sequence number however often they are sent.
//   - A request is sent after every ack made earlier on its connection, except
//     that the sync before a suspect delivery follows only its own partition's.
//
// # Lock order
//
// A goroutine takes locks from the top of this list down, and never holds two
// from one line:
//
//	conn.handling, conn.flushing
//	Consumer.mu, batching.Producer.Mu, route.mu
//	Client.mu, conn.mu
//	the lock inside the connection's frameio.Outbox
//
// OnReset, handlers and the func given to [Consumer.View] run under none of them.
// SendFunc's callbacks may run under conn.handling.
package client
