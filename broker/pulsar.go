package broker

import (
	"net"

	"github.com/reel/reel/broker/internal/pulsar"
)

func (b *Broker) setUpPulsar() (err error) {
	o := &b.options
	b.pulsar, err = pulsar.New(b.catalog, pulsar.Options{
		Logger: o.Logger, TLS: o.TLS, MaxMessageBytes: o.PulsarMaxMessageBytes,
		MaxConnections: o.MaxConnections, MaxConnectionsPerHost: o.MaxConnectionsPerHost,
		MaxBufferedBytes: o.MaxBufferedBytes, FrameTimeout: o.FrameTimeout,
	})
	return err
}

// ServePulsar speaks Apache Pulsar's protocol on l, so that its stock clients can
// use the same topics: see docs/pulsar.md. [Broker.ServeAdmin] has Pulsar's admin
// routes. In all else it is like [Broker.Serve].
func (b *Broker) ServePulsar(l net.Listener) error {
	if err := b.checkListener(l); err != nil {
		_ = l.Close() // nothing has been accepted from it
		return err
	}
	return b.pulsar.Serve(l)
}
