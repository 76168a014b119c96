package client

import (
	"fmt"
	"slices"
	"time"

	"github.com/reel/reel/wire"
)

// A client that is cut off from its broker cannot learn of a seek, and would go on
// handing out old messages from its queue. So it hands them out only under a
// lease, which the broker renews with each answer to a ping, and a seek counts a
// lost consumer as unconfirmed until its lease has ended. The same pings detect a
// broker that has stopped answering.

// maxSilence is how long a broker may leave heartbeats unanswered.
const maxSilence = 30 * time.Second

// tick sends a heartbeat. It runs only while the connection has exchanges.
func (c *conn) tick() {
	c.mu.Lock()
	if len(c.exchanges) == 0 || c.err != nil {
		c.heartbeat, c.silence = nil, 0
		c.mu.Unlock()
		return
	}
	// Silence is counted in heartbeats and not read from the clock, so that a
	// process that was suspended does not take its broker for dead when it
	// resumes.
	c.silence += c.heartbeatInterval
	received := c.received.Swap(false)
	if received || len(c.pings) == 0 {
		c.silence = 0
	}
	silence := c.silence
	c.ping()
	c.heartbeat.Reset(c.heartbeatInterval)
	c.mu.Unlock()

	if silence >= maxSilence {
		c.lose(fmt.Errorf("no answer to heartbeats for %v", maxSilence))
	} else if silence > 0 {
		c.refreshRoutes()
	}
}

// refreshRoutes asks another node for the maps of the topics in use on this silent
// connection, in case their partitions have new leaders.
func (c *conn) refreshRoutes() {
	c.client.avoidAddr(c.addr)
	var routes []*route
	for _, x := range c.all() {
		if x.address != "" && !slices.Contains(routes, x.route) {
			routes = append(routes, x.route)
			c.client.spawn(func() { x.route.refresh(c.client.lifetime) })
		}
	}
}

// ping sends a ping and records when. The caller holds c.mu.
func (c *conn) ping() {
	c.pings = append(c.pings, c.client.now())
	c.out.Send(wire.FramePing, 0, nil)
}

// ensureLease pings at once, unless a ping is outstanding or the lease will last
// until the regular heartbeats renew it.
func (c *conn) ensureLease() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.pings) == 0 && !c.leased(c.client.now()+2*c.heartbeatInterval) {
		c.ping()
	}
}

// leased reports whether prefetched messages may be handed out at the given time.
func (c *conn) leased(at time.Duration) bool { return int64(at) < c.leaseEnd.Load() }

// pong renews the lease, and wakes the receive calls that were waiting for one.
func (c *conn) pong(body []byte) error {
	lease, err := wire.ParsePong(body)
	if err != nil {
		return err
	}
	c.mu.Lock()
	if len(c.pings) == 0 {
		c.mu.Unlock()
		return protocolError("a pong with no ping")
	}
	sent := c.pings[0]
	c.pings = slices.Delete(c.pings, 0, 1)
	c.mu.Unlock()
	if lease == 0 {
		return nil
	}
	// The lease is counted from when the ping was sent, so it ends here before it
	// ends at the broker. It is shortened by a tenth in case this clock runs slow.
	before := c.leaseEnd.Swap(int64(sent + lease - lease/10))
	if before <= int64(c.client.now()) {
		c.eachAttachment((*attachment).wake)
	}
	return nil
}
