package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"time"

	"github.com/reel/reel/engine"
)

type queue struct {
	jobs, dead *engine.Topic
	workers    *engine.Subscription
}

// openQueue creates what is missing, so the commands can run in any order.
func openQueue(ctx context.Context, e *engine.Engine) (q queue, err error) {
	// Jobs that are done are kept for a day, and the rest for as long as they take.
	q.jobs, err = e.Topic(ctx, "jobs", engine.TopicOptions{MaxAge: 24 * time.Hour})
	if err != nil {
		return q, err
	}
	q.dead, err = e.Topic(ctx, "jobs/dead", engine.TopicOptions{})
	if err != nil {
		return q, err
	}
	q.workers, err = q.jobs.Subscribe(ctx, "workers", engine.SubscriptionOptions{
		MaxAttempts: 3,
		Backoff:     time.Second,
		AckTimeout:  time.Minute,
		DeadLetter:  q.dead.Name(),
	})
	return q, err
}

// add stores all of the jobs or none, and returns once they are durable.
func (q queue) add(ctx context.Context, jobs ...string) error {
	records := make([]engine.Record, len(jobs))
	for i, job := range jobs {
		records[i].Value = []byte(job)
	}
	_, err := q.jobs.Append(ctx, records...)
	return err
}

// work does jobs until ctx ends, and gives those that are running time to finish.
func (q queue) work(ctx context.Context, do func(ctx context.Context, job string) error) error {
	consumer, err := q.workers.Attach(ctx, engine.ConsumerOptions{})
	if err != nil {
		return err
	}
	defer consumer.Close() //nolint:errcheck // closing the engine reports any failure
	options := engine.WorkOptions{
		Workers: 4,
		Grace:   10 * time.Second,
		OnError: func(err error) { slog.Warn("job failed", "err", err) },
	}
	err = consumer.Work(ctx, options, func(ctx context.Context, m engine.Message) error {
		return do(ctx, string(m.Value)) // nil acks, and an error costs an attempt
	})
	if errors.Is(err, context.Canceled) {
		return nil
	}
	return err
}

func (q queue) listDead(ctx context.Context, out io.Writer) error {
	for m, err := range q.dead.Read(ctx, engine.Earliest(), engine.Latest()) {
		if err != nil {
			return err
		}
		attempts, _ := m.Header("reel-attempts")
		reason, _ := m.Header("reel-reason")
		fmt.Fprintf(out, "%q after %s attempts: %q\n", m.Value, attempts, reason)
	}
	return nil
}
