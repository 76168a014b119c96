package broker

import (
	"net"

	"github.com/reel/reel/broker/internal/pulsar"
)

func (b *Broker) setUpPulsar() (err error) {
	o := &b.options
	b.pulsar, err = pulsar.New(b.catalog, pulsar.Options{
		Options: o.listenerOptions(), MaxMessageBytes: o.PulsarMaxMessageBytes, FrameTimeout: o.FrameTimeout,
	})
	if err != nil && b.node != nil {
		b.node.Close()
	}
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
	if b.node != nil {
		b.node.Advertise(advertised(l.Addr(), b.options.Cluster.Peers[b.options.Cluster.Node]))
	}
	return b.pulsar.Serve(l)
}

// advertised returns where other nodes send Pulsar's clients: to the listener's
// port, at the host by which native clients know this node. A name is kept, since
// certificates go by it, but an IP address gives way to the one that is bound.
func advertised(listener net.Addr, native string) string {
	bound, port, err := net.SplitHostPort(listener.String())
	host, _, nativeErr := net.SplitHostPort(native)
	if err != nil || nativeErr != nil || net.ParseIP(host) != nil && !net.ParseIP(bound).IsUnspecified() {
		return listener.String()
	}
	return net.JoinHostPort(host, port)
}
