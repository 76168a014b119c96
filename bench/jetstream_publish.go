package main

import (
	"context"
	"encoding/json"
	"fmt"
	"strconv"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	// jetWindow is how many publishes may be unconfirmed.
	jetWindow = 4000
	// largestAtomicBatch is ten times JetStream's default limit.
	largestAtomicBatch = 10_000
)

// jetPublisher publishes the first n messages, and waits until all are confirmed.
type jetPublisher func(j *jet, ctx context.Context, n int) error

func publishJet(m jetMode, publish jetPublisher, messages int) workload {
	return func(ctx context.Context, t *trial) error {
		j, err := startJet(ctx, t, m)
		if err != nil {
			return err
		}
		return j.timePublish(ctx, t, publish, t.messages(messages))
	}
}

func (j *jet) timePublish(ctx context.Context, t *trial, publish jetPublisher, n int) error {
	if err := t.rate(n, func() error { return publish(j, ctx, n) }); err != nil {
		return err
	}
	return t.checkInOrder(n, j.scan(ctx))
}

// publishAsync is what most programs use: a confirmation for each message.
func (j *jet) publishAsync(ctx context.Context, n int) error {
	pending := make([]jetstream.PubAckFuture, jetWindow)
	for i := range n + jetWindow {
		slot := &pending[i%jetWindow]
		if i >= jetWindow {
			select {
			case <-(*slot).Ok():
			case err := <-(*slot).Err():
				return err
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		if i < n {
			var err error
			*slot, err = j.js.PublishAsync(jetSubject, j.value(i))
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// jetAnswer is any of the server's answers to a batch.
type jetAnswer struct {
	// Type is "ack" for progress, and empty at the end of the batch.
	Type     string           `json:"type"`
	Sequence int              `json:"seq"`
	Count    int              `json:"count"`
	Error    *server.ApiError `json:"error"`
}

func nextAnswer(ctx context.Context, answers *nats.Subscription) (a jetAnswer, err error) {
	m, err := answers.NextMsgWithContext(ctx)
	if err != nil {
		return a, err
	}
	if json.Unmarshal(m.Data, &a) != nil || a.Error != nil || a.Type != "" && a.Type != "ack" {
		return a, fmt.Errorf("JetStream answered a batch with %q", m.Data)
	}
	return a, nil
}

// publishFast sends one fast batch, which nats.go has no call for. Its terms go
// in each message's reply subject, and the server confirms hundreds at a time.
func (j *jet) publishFast(ctx context.Context, n int) error {
	const prefix = "r.1.500." + server.FastBatchGapFail + "." // inbox, batch, messages for each answer
	answers, err := j.conn.SubscribeSync(prefix + ">")
	if err != nil {
		return err
	}
	var reply []byte
	for sent, confirmed := 0, 0; ; {
		for ; sent < min(n, confirmed+jetWindow); sent++ {
			op := server.FastBatchOpAppend
			switch sent {
			case n - 1:
				op = server.FastBatchOpCommit
			case 0:
				op = server.FastBatchOpStart
			}
			reply = strconv.AppendInt(append(reply[:0], prefix...), int64(sent+1), 10)
			reply = append(append(reply, '.', '0'+byte(op)), server.FastBatchSuffix...)
			if err := j.conn.PublishRequest(jetSubject, string(reply), j.value(sent)); err != nil {
				return err
			}
		}
		a, err := nextAnswer(ctx, answers)
		if err != nil {
			return err
		}
		if a.Type == "" {
			return checkCount(a.Count, n)
		}
		confirmed = a.Sequence
	}
}

// atomicBatches publishes in atomic batches, which JetStream syncs as one. The
// next batches are sent while one is being stored.
func atomicBatches(size int) jetPublisher {
	return func(j *jet, ctx context.Context, n int) error {
		answers, err := j.conn.SubscribeSync("r")
		if err != nil {
			return err
		}
		id, sequence := []string{""}, []string{""}
		m := &nats.Msg{Subject: jetSubject, Header: nats.Header{server.JSBatchId: id, server.JSBatchSeq: sequence}}
		for sent, confirmed := 0, 0; confirmed < n; {
			for sent < min(n, confirmed+max(jetWindow, 2*size)) {
				id[0], m.Reply = strconv.Itoa(sent/size), ""
				delete(m.Header, server.JSBatchCommit)
				for end := min(sent+size, n); sent < end; sent++ {
					sequence[0], m.Data = strconv.Itoa(sent%size+1), j.value(sent)
					if sent == end-1 {
						m.Reply = answers.Subject
						m.Header.Set(server.JSBatchCommit, "1")
					}
					if err := j.conn.PublishMsg(m); err != nil {
						return err
					}
				}
			}
			a, err := nextAnswer(ctx, answers)
			if err != nil {
				return err
			}
			confirmed += a.Count
		}
		return nil
	}
}
