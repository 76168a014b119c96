// Package cluster replicates a broker's partitions with Raft.
//
// All nodes belong to one group, which keeps the members, the finalized features
// and the partition map. Each partition is a group of its own, whose Raft log is
// its commit log. A follower only stores batches and applies changes to the
// state; the leader also has the engine serve the partition as a topic, through
// a journal that commits to the group. docs/cluster.md has the whole design.
//
// Locks are taken in this order: Node.editing, group.applying, group.mu, and then
// any one of the others.
package cluster

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/reel/reel/broker/internal/catalog"
	"github.com/reel/reel/engine"
	storereplica "github.com/reel/reel/internal/store/replica"
	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

// Options configure a [Node].
type Options struct {
	Name string
	// Peers gives the address of each node, this one's included. The founders of
	// a cluster must all start with the same list.
	Peers map[string]string
	// Secret is what the nodes prove to each other that they know.
	Secret string
	// Dial connects to another node's listener.
	Dial func(ctx context.Context, addr string) (net.Conn, error)
	// Features are those that this node supports.
	Features wire.FeatureSet
	// Lease is the longest lease that it grants a client.
	Lease  time.Duration
	Logger *slog.Logger
}

func (o *Options) validate() error {
	for name, addr := range o.Peers {
		if err := checkNode(name, addr); err != nil {
			return err
		}
	}
	if o.Peers[o.Name] == "" {
		return fmt.Errorf("%w peers: node %q is not among them", wire.ErrInvalid, o.Name)
	}
	return nil
}

func checkNode(name, addr string) error {
	if _, port, err := net.SplitHostPort(addr); err != nil || port == "" || port == "0" {
		return fmt.Errorf("%w address %q of node %q: want HOST:PORT", wire.ErrInvalid, addr, name)
	}
	return wire.CheckName("node", name)
}

type replication = storereplica.Replication[*engine.Topic]

// Node is one member of a cluster, and the [catalog.Directory] of its broker. It
// is safe for concurrent use.
type Node struct {
	catalog.Signal
	options Options
	logger  *slog.Logger
	engine  *engine.Engine
	catalog *catalog.Catalog // for dead-letter topics
	host    replication
	db      *state.DB
	began   time.Time

	ctx  context.Context // ends at Close
	stop context.CancelFunc

	// These are set once, before ready is closed.
	ready chan struct{}
	self  identity
	store *metaStore
	meta  *group

	edited     catalog.Signal // the metadata, or what this node should register, has changed
	editing    chan struct{}  // holds a token while this node proposes an edit
	leaderless atomic.Int64   // the clock when the metadata lost its leader, or -1 if it has one
	pulsarAddr atomic.Pointer[string]
	trouble    atomic.Pointer[error] // why the node cannot join or register
	draining   atomic.Bool
	streaming  chan struct{} // holds a token for each snapshot being sent
	swept      bool          // the stored replicas are those that are open; keepReplicas's own

	// These maps are replaced, never written to: the first two under peering, and
	// replicas by keepReplicas alone.
	peering  sync.Mutex
	peers    atomic.Pointer[map[uint64]*peer]
	claims   atomic.Pointer[claims]
	replicas atomic.Pointer[map[uint64]*replica]

	mu     sync.Mutex // guards closed, and adding to tasks
	closed bool
	tasks  sync.WaitGroup
}

// IsMember reports whether e's directory belongs to a node of a cluster, and its name.
func IsMember(e *engine.Engine) (name string, err error) {
	self, err := readIdentity(storereplica.ReplicationOf(e).DB())
	return self.Name, err
}

func readIdentity(db *state.DB) (self identity, err error) {
	rows, err := db.NodeRows(identityRow)
	if err == nil {
		err = getJSON(rows, identityRow, &self)
	}
	return self, err
}

// Start makes e's directory a node, or resumes it as one. It does not wait for
// the others: [Node.Health] says when it has found them. Topics that the
// directory already has become topics of the cluster.
func Start(e *engine.Engine, o Options) (*Node, error) {
	if err := o.validate(); err != nil {
		return nil, err
	}
	if o.Logger == nil {
		o.Logger = slog.New(slog.DiscardHandler)
	}
	host := storereplica.ReplicationOf(e)
	n := &Node{
		options: o, logger: o.Logger.With("node", o.Name), engine: e, host: host, db: host.DB(), began: time.Now(),
		ready: make(chan struct{}), editing: make(chan struct{}, 1), streaming: make(chan struct{}, maxSnapshots),
	}
	n.ctx, n.stop = context.WithCancel(context.Background())
	n.pulsarAddr.Store(new(""))
	n.peers.Store(&map[uint64]*peer{})
	n.claims.Store(&claims{})
	n.replicas.Store(&map[uint64]*replica{})

	self, err := readIdentity(n.db)
	if err == nil {
		n.catalog, err = catalog.Open(n.ctx, e, catalog.Options{Cluster: n})
	}
	if err == nil && self.Name != "" {
		err = n.resume(self)
	} else if err == nil {
		n.spawn(func() {
			self, err := n.join(n.ctx)
			if err == nil {
				err = n.resume(self)
			}
			n.setTrouble(err)
		})
	}
	if err != nil {
		n.Close()
		return nil, err
	}
	return n, nil
}

// resume starts the work of a node that has an identity.
func (n *Node) resume(self identity) (err error) {
	if self.Name != n.options.Name {
		return fmt.Errorf("%w: the directory belongs to node %q, not %q", wire.ErrConflict, self.Name, n.options.Name)
	}
	n.self = self
	n.store, err = openMetaStore(n.db, func() {
		n.edited.Notify()
		n.Notify()
	})
	if err != nil {
		return err
	}
	if err := n.store.now.Load().Roster.checkFeatures(self.Name, n.options.Features); err != nil {
		return err
	}
	var lead leadership
	n.meta, err = newGroup(metaGroup, self.ID, n.store, n.store.applied, true, groupHost{
		logger: n.logger.With("group", "metadata"),
		clock:  n.clock,
		send:   func(e envelope) { n.sendMetadata(e) },
		changed: func(s status) {
			n.noteLeader(s.leader)
			lead.follow(n, s, n.leadMetadata)
		},
	})
	if err != nil {
		return err
	}
	n.leaderless.Store(int64(n.clock()))
	close(n.ready)
	n.spawn(n.keepTime)
	n.spawn(n.keepReplicas)
	n.spawn(n.keepRegistered)
	return nil
}

func (n *Node) joined() bool {
	select {
	case <-n.ready:
		return true
	default:
		return false
	}
}

var noMetadata metadata

func (n *Node) metadata() *metadata {
	if !n.joined() {
		return &noMetadata
	}
	return n.store.now.Load()
}

// clock never goes back, and runs on while the process is paused.
func (n *Node) clock() time.Duration { return time.Since(n.began) }

// group returns this node's member of a group, or nil.
func (n *Node) group(id uint64) *group {
	if id == metaGroup {
		return n.meta
	}
	if r := n.replica(id); r != nil {
		return r.group
	}
	return nil
}

func (n *Node) replica(group uint64) *replica { return (*n.replicas.Load())[group] }

func (n *Node) keepTime() {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	up := 0
	for {
		select {
		case <-ticker.C:
		case <-n.ctx.Done():
			return
		}
		n.meta.tick(n.self.ID == 1)
		n.meta.do(func() { n.noteLeader(n.meta.status.leader) })
		for _, r := range *n.replicas.Load() {
			r.tick()
		}
		// A node's claims lapse with no message to say so.
		was := up
		up = 0
		for _, p := range *n.peers.Load() {
			if p.up() {
				up++
			}
		}
		if up != was {
			n.Notify()
		}
	}
}

// noteLeader keeps n.leaderless. A member with no vote never gives up on its
// leader, so it also goes by whether that node is heard.
func (n *Node) noteLeader(id uint64) {
	if p := (*n.peers.Load())[id]; id == n.self.ID || p != nil && p.up() {
		n.leaderless.Store(-1)
	} else {
		n.leaderless.CompareAndSwap(-1, int64(n.clock()))
	}
}

// enter admits a task, which must then call n.tasks.Done, unless n is closed.
func (n *Node) enter() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.closed {
		n.tasks.Add(1)
	}
	return !n.closed
}

func (n *Node) spawn(f func()) (started bool) {
	if started = n.enter(); started {
		go func() {
			defer n.tasks.Done()
			f()
		}()
	}
	return started
}

func (n *Node) setTrouble(err error) {
	old := n.trouble.Swap(&err)
	switch {
	case err == nil || n.ctx.Err() != nil || old != nil && *old != nil && (*old).Error() == err.Error():
	case errors.Is(err, wire.ErrConflict) || errors.Is(err, wire.ErrDenied) || errors.Is(err, wire.ErrUnsupported):
		n.logger.Error("cannot join the cluster", "error", err)
	default:
		n.logger.Info("not in the cluster yet", "reason", err)
	}
}

// Advertise tells the cluster where this node speaks Pulsar's protocol.
func (n *Node) Advertise(pulsarAddr string) {
	n.pulsarAddr.Store(&pulsarAddr)
	n.edited.Notify()
}

// Drain hands each group that this node leads to another member, as far as there
// is one to take it before ctx ends.
func (n *Node) Drain(ctx context.Context) {
	if !n.joined() || ctx.Err() != nil {
		return
	}
	n.draining.Store(true)
	n.edited.Notify()
	groups := []*group{n.meta}
	for _, r := range *n.replicas.Load() {
		if poke(r.wake); r.group != nil {
			groups = append(groups, r.group)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for _, g := range groups {
		if s, at := g.current(); g.heir(s.term, at.Voters) != 0 {
			_ = g.await(ctx, func() bool { return g.status.term != s.term }) // at worst there is an election
		}
	}
}

// Close stops the node at once, and leaves the engine open.
func (n *Node) Close() {
	n.mu.Lock()
	n.closed = true
	n.mu.Unlock()
	n.stop()
	n.tasks.Wait()
	if n.meta != nil {
		n.meta.stop()
	}
	for _, r := range *n.replicas.Load() {
		r.close()
	}
	for _, p := range *n.peers.Load() {
		p.closeIdle()
	}
}

// leadership runs a func for as long as a member leads its group. It is guarded
// by the group's lock.
type leadership struct {
	end   context.CancelFunc
	ended chan struct{} // closed when the last run has returned; nil if there was none
}

// follow starts or ends the run, as the group's status demands.
func (l *leadership) follow(n *Node, s status, lead func(context.Context, status)) {
	if l.end != nil {
		l.end()
		l.end = nil
	}
	if !s.leading {
		return
	}
	ctx, end := context.WithCancel(n.ctx)
	before, ended := l.ended, make(chan struct{})
	if l.end = end; n.spawn(func() {
		defer close(ended)
		if before != nil {
			<-before
		}
		lead(ctx, s)
	}) {
		l.ended = ended
	}
}
