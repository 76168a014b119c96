package client

import (
	"fmt"
	"slices"
	"time"

	"github.com/reel/reel/wire"
)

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
	// Counting beats, not time, keeps a process that was suspended from blaming its broker.
	if c.silence += c.beat; c.heard.Swap(false) || len(c.pings) == 0 {
		c.silence = 0
	}
	silence := c.silence
	c.ping()
	c.heartbeat.Reset(c.beat)
	c.mu.Unlock()

	if silence >= maxSilence {
		c.lose(fmt.Errorf("no answer to heartbeats for %v", maxSilence))
	} else if silence > 0 {
		c.askElsewhere()
	}
}

// askElsewhere finds out whether other nodes have taken over from a silent one.
func (c *conn) askElsewhere() {
	c.client.leaveHome(c.addr)
	var routes []*route
	for _, x := range c.all() {
		if x.address != "" && !slices.Contains(routes, x.route) {
			routes = append(routes, x.route)
			c.client.spawn(func() { x.route.refresh(c.client.life) })
		}
	}
}

// ping needs c.mu.
func (c *conn) ping() {
	c.pings = append(c.pings, c.client.now())
	c.out.Send(wire.FramePing, 0, nil)
}

// needLease asks for a lease, unless the present one will last until the
// heartbeats have renewed it.
func (c *conn) needLease() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.pings) == 0 && !c.leased(c.client.now()+2*c.beat) {
		c.ping()
	}
}

// leased reports whether prefetched messages may be handed out at the given time.
func (c *conn) leased(at time.Duration) bool { return int64(at) < c.leaseEnd.Load() }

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
	// The lease counts from before the broker can have granted it, and gives up a
	// tenth in case this clock runs slow.
	before := c.leaseEnd.Swap(int64(sent + lease - lease/10))
	if before <= int64(c.client.now()) {
		c.eachAttachment((*attachment).wake)
	}
	return nil
}
