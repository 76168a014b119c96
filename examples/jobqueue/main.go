// Jobqueue is a job queue with workers, retries, dead letters and a clean
// shutdown. A job is the path of a file, and the work is to print its checksum.
//
//	jobqueue add FILE...   queue jobs
//	jobqueue work          do jobs until interrupted
//	jobqueue dead          list the jobs that were given up, and why
//	jobqueue redrive       queue those again
//
// It needs no broker. The queue is in ./jobs.data, which one command at a time can open.
package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/reel/reel/engine"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stdout)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

var errUsage = errors.New("usage: jobqueue add FILE... | work | dead | redrive")

func run(ctx context.Context, args []string, out io.Writer) (err error) {
	if len(args) == 0 {
		return errUsage
	}
	e, err := engine.Open("jobs.data", engine.Options{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, e.Close()) }()
	q, err := openQueue(ctx, e)
	if err != nil {
		return err
	}
	switch args[0] {
	case "add":
		return q.add(ctx, args[1:]...)
	case "work":
		return q.work(ctx, func(_ context.Context, path string) error { return checksum(out, path) })
	case "dead":
		return q.listDead(ctx, out)
	case "redrive":
		_, err := q.workers.Redrive(ctx)
		return err
	}
	return errUsage
}

func checksum(out io.Writer, path string) error {
	data, err := os.ReadFile(path)
	if err == nil {
		_, err = fmt.Fprintf(out, "%x %q\n", sha256.Sum256(data), path)
	}
	return err
}
