package broker

import "net"

// ServePulsar speaks Apache Pulsar's protocol on l, so that its stock clients can
// use the same topics: see docs/pulsar.md. [Broker.ServeAdmin] has Pulsar's admin
// routes. In all else it is like [Broker.Serve].
func (b *Broker) ServePulsar(l net.Listener) error {
	return b.serve(l, func(l net.Listener) error {
		if b.node != nil {
			b.node.Advertise(advertised(l.Addr(), b.options.Cluster.Peers[b.options.Cluster.Node]))
		}
		return b.pulsar.Serve(l)
	})
}

// advertised returns where other nodes send Pulsar's clients: to the listener's
// port, at the host by which native clients know this node. If that host is a name it
// is kept, since certificates are checked against it. If it is an IP address, and the
// listener is bound to a particular one, the listener's is used.
func advertised(listener net.Addr, native string) string {
	bound, port, err := net.SplitHostPort(listener.String())
	host, _, nativeErr := net.SplitHostPort(native)
	if err != nil || nativeErr != nil || net.ParseIP(host) != nil && !net.ParseIP(bound).IsUnspecified() {
		return listener.String()
	}
	return net.JoinHostPort(host, port)
}
