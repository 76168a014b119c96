package broker_test

import (
	"log"
	"net"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/engine"
)

//nolint:errcheck,gocritic // an example is kept short
func ExampleBroker_ServeAdmin() {
	e, err := engine.Open("data", engine.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer e.Close()
	native, err := net.Listen("tcp", "127.0.0.1:7650")
	if err != nil {
		log.Fatal(err)
	}
	web, err := net.Listen("tcp", "127.0.0.1:7651")
	if err != nil {
		log.Fatal(err)
	}

	b, err := broker.New(e, broker.Options{TokenFile: "tokens.txt"})
	if err != nil {
		log.Fatal(err)
	}
	defer b.Close() // before e.Close
	go b.ServeAdmin(web)
	log.Print(b.Serve(native))
}
