package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"time"

	"github.com/reel/reel/client"
)

type queue struct {
	jobs, dead *client.Topic
	workers    *client.Subscription
}

// openQueue creates what is missing, so the commands can run in any order.
func openQueue(ctx context.Context, c *client.Client) (q queue, err error) {
	// Jobs that are done are kept for a day, and the rest for as long as they take.
	q.jobs, err = c.Topic(ctx, "jobs", client.TopicOptions{MaxAge: 24 * time.Hour})
	if err != nil {
		return q, err
	}
	q.dead, err = c.Topic(ctx, "jobs/dead", client.TopicOptions{})
	if err != nil {
		return q, err
	}
	q.workers, err = q.jobs.Subscribe(ctx, "workers", client.SubscriptionOptions{
		Mode:        client.Shared,
		MaxAttempts: 3,
		Backoff:     time.Second,
		AckTimeout:  time.Minute,
		DeadLetter:  q.dead.Name(),
	})
	return q, err
}

// add stores all of the jobs or none, and returns once they are durable.
func (q queue) add(ctx context.Context, jobs ...string) error {
	records := make([]client.Record, len(jobs))
	for i, job := range jobs {
		records[i].Value = []byte(job)
	}
	_, err := q.jobs.Append(ctx, records...)
	return err
}

// work does jobs until ctx ends, and gives those that are running time to finish.
func (q queue) work(ctx context.Context, do func(ctx context.Context, job string) error) error {
	const workers = 4
	// A small window leaves the other jobs for other processes.
	consumer, err := q.workers.Attach(ctx, client.ConsumerOptions{MaxInFlight: 2 * workers})
	if err != nil {
		return err
	}
	options := client.WorkOptions{
		Workers: workers,
		Grace:   10 * time.Second,
		OnError: func(err error) { slog.Warn("job failed", "err", err) },
	}
	err = consumer.Work(ctx, options, func(ctx context.Context, m client.Message) error {
		return do(ctx, string(m.Value)) // nil acks, and an error costs an attempt
	})
	if errors.Is(err, context.Canceled) {
		err = nil
	}
	// Close sends the last acks, and gives back the jobs that were not done.
	return errors.Join(err, consumer.Close())
}

func (q queue) listDead(ctx context.Context, out io.Writer) error {
	for m, err := range q.dead.Read(ctx, client.Earliest(), client.Latest()) {
		if err != nil {
			return err
		}
		attempts, _ := m.Header("reel-attempts")
		reason, _ := m.Header("reel-reason")
		fmt.Fprintf(out, "%q after %s attempts: %q\n", m.Value, attempts, reason)
	}
	return nil
}
