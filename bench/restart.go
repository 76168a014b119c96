package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/reel/reel/client"
	"github.com/reel/reel/engine"
)

// restartBytes is 5M messages of 100 bytes.
const restartBytes = 500_000_000

// restartable is what a broker does before it is killed, and after.
type restartable struct {
	// fill starts the broker, and publishes n messages.
	fill func(ctx context.Context, t *trial, n int) error
	// resume starts it again, and publishes message n.
	resume func(ctx context.Context, t *trial, n int) (scanner, error)
}

// run times a broker's start after SIGKILL, up to its first confirmed publish.
func (r restartable) run(ctx context.Context, t *trial) error {
	n := t.scaled(restartBytes / t.Size)
	if t.Victim {
		if err := r.fill(ctx, t, n); err != nil {
			return err
		}
		// Say so, and wait for the kill. The input ends only if the parent dies.
		if _, err := fmt.Fprintln(os.Stdout); err != nil {
			return err
		}
		_, err := io.Copy(io.Discard, os.Stdin)
		return err
	}
	if err := fillAndKill(ctx, t.job); err != nil {
		return err
	}
	var scan scanner
	took, err := t.timed(func() (err error) {
		scan, err = r.resume(ctx, t, n)
		return err
	})
	if err != nil {
		return err
	}
	t.Value, t.Messages = took.Seconds(), n
	return t.checkInOrder(n+1, scan)
}

func fillAndKill(ctx context.Context, j job) error {
	j.Victim = true
	cmd, err := j.command(ctx)
	if err != nil {
		return err
	}
	cmd.Stderr = os.Stderr
	if _, err := cmd.StdinPipe(); err != nil {
		return err
	}
	filled, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return err
	}
	if _, err := filled.Read(make([]byte, 1)); err != nil {
		return errors.Join(err, cmd.Wait())
	}
	if err := cmd.Process.Kill(); err != nil {
		return err
	}
	_ = cmd.Wait() // it reports the kill
	return nil
}

// restartReel is killed as soon as its last message is confirmed, with up to the
// given share of its log unsynced. Recovery has to write that part again.
func restartReel(unsynced float64) restartable {
	return restartable{fill: func(ctx context.Context, t *trial, n int) error {
		synced := int(float64(n) * (1 - unsynced))
		s, _, err := serveBacklog(ctx, t, synced, nil)
		if err != nil {
			return err
		}
		return appendRange(s.writer(ctx), synced, n, backlogBatch)
	}, resume: func(ctx context.Context, t *trial, n int) (scanner, error) {
		s, err := openReel(ctx, t, relaxed, engine.TopicOptions{})
		if err != nil {
			return nil, err
		}
		r, err := serveReel(ctx, t, s)
		if err != nil {
			return nil, err
		}
		_, err = r.topic.Append(ctx, client.Record{Value: t.value(n)})
		return s.scan(ctx), err
	}}
}

var restartJet = restartable{
	fill: func(ctx context.Context, t *trial, n int) error {
		j, err := startJet(ctx, t, jetFastest)
		if err == nil {
			err = j.publishFast(ctx, n)
		}
		// Unlike Reel, it is given time: for its duplicate window to pass, and to write
		// what it has confirmed.
		time.Sleep(jetDuplicates)
		if err != nil {
			return err
		}
		return poll(ctx, func() error { return checkWritten(t, t.value(n-1)) })
	},
	resume: func(ctx context.Context, t *trial, n int) (scanner, error) {
		j, err := startJet(ctx, t, jetFastest)
		if err != nil {
			return nil, err
		}
		_, err = j.js.Publish(ctx, jetSubject, t.value(n))
		return j.scan(ctx), err
	},
}

// checkWritten fails unless one of the trial's files ends with a JetStream record
// of value, which has a checksum of 8 bytes after it.
func checkWritten(t *trial, value []byte) error {
	found, tail := false, make([]byte, len(value)+8)
	err := eachFile(t.Dir, func(path string, info os.FileInfo) error {
		if found || info.Size() < int64(len(tail)) {
			return nil
		}
		f, err := os.Open(path)
		if err != nil {
			return err
		}
		_, err = f.ReadAt(tail, info.Size()-int64(len(tail)))
		found = err == nil && string(tail[:len(value)]) == string(value)
		return errors.Join(err, f.Close())
	})
	if err == nil && !found {
		err = errors.New("JetStream has not written its last message")
	}
	return err
}
