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

// clocks is one moment on both of the machine's clocks. A lease has ended once either
// says so, because each can miss time that has passed: the monotonic clock may stand
// still while the machine is suspended, and the wall clock can be put back.
type clocks struct{ monotonic, wall time.Duration }

func (t clocks) add(d time.Duration) clocks { return clocks{t.monotonic + d, t.wall + d} }

// before reports whether t is before end on both clocks. It is false if end is nil.
func (t clocks) before(end *clocks) bool {
	return end != nil && t.monotonic < end.monotonic && t.wall < end.wall
}

// systemClocks reads the machine's clocks.
func (c *Client) systemClocks() clocks {
	now := time.Now()
	return clocks{now.Sub(c.started), time.Duration(now.UnixNano())}
}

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
	asked := make(map[*route]bool)
	for _, x := range c.all() {
		if x.address != "" && !asked[x.route] {
			asked[x.route] = true
			c.client.spawn(func() { x.route.refresh(c.client.lifetime) })
		}
	}
}

// ping sends a ping and records when. The caller holds c.mu.
func (c *conn) ping() {
	c.pings = append(c.pings, c.client.clocks())
	c.out.Send(wire.FramePing, 0, nil)
}

// ensureLease pings at once, unless a ping is outstanding or the lease will last
// until the regular heartbeats renew it.
func (c *conn) ensureLease() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.pings) == 0 && !c.client.clocks().add(2*c.heartbeatInterval).before(c.leaseEnd.Load()) {
		c.ping()
	}
}

// leased reports whether prefetched messages may be handed out.
func (c *conn) leased() bool {
	if c.client.clocks().before(c.leaseEnd.Load()) {
		return true
	}
	c.lapsed.Store(true)
	return false
}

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
	previous := c.leaseEnd.Swap(new(sent.add(lease - lease/10)))
	// The clocks alone would miss a lapse if the wall clock has since been put back.
	lapsed := c.lapsed.Swap(false)
	if lapsed || !c.client.clocks().before(previous) {
		c.eachAttachment((*attachment).wake)
	}
	return nil
}
