// Linebroker is a broker for a protocol that can be typed into netcat. It is built
// on the engine's sink API, and passes the seek fence on to its clients.
//
//	linebroker DIR ADDRESS
//
// A client says          and hears
//
//	PUB topic text         STORED offset, once it is durable
//	SUB topic name         SUBSCRIBED, then MSG epoch offset "text" for each message
//	ACK epoch offset       nothing
//	SEEK position          SOUGHT epoch, once every consumer has confirmed
//	CONFIRM epoch          nothing
//
// After anyone's seek a subscriber hears RESET epoch offset, and confirms it when
// it has dropped the messages that it holds. A failure is ERROR "why".
package main

import (
	"context"
	"errors"
	"log"
	"net"
	"os"
	"os/signal"
	"sync"

	"github.com/reel/reel/engine"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: linebroker DIR ADDRESS")
	}
	l, err := net.Listen("tcp", os.Args[2])
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err = serve(ctx, os.Args[1], l)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

// serve runs until ctx ends.
func serve(ctx context.Context, dir string, l net.Listener) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = l.Close() })
	e, err := engine.Open(dir, engine.Options{})
	if err != nil {
		return err
	}
	var sessions sync.WaitGroup
	for {
		conn, err := l.Accept()
		if err == nil {
			sessions.Go(func() { serveConn(ctx, e, conn) })
			continue
		}
		if ctx.Err() != nil {
			err = nil
		}
		cancel()
		sessions.Wait()
		return errors.Join(err, e.Close())
	}
}
