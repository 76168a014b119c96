package broker

import "github.com/reel/reel/wire"

// Offer changes the features under connected clients, as finalizing one does in a cluster.
func (b *Broker) Offer(features wire.FeatureSet) {
	b.mu.Lock()
	b.enabled = features
	b.mu.Unlock()
	b.announce()
}

// Sessions counts those that the broker remembers.
func (b *Broker) Sessions() int {
	b.sessions.mu.Lock()
	defer b.sessions.mu.Unlock()
	return len(b.sessions.entries)
}
