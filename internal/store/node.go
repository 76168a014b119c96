package store

import (
	"github.com/reel/reel/internal/store/commitlog"
	"github.com/reel/reel/internal/store/state"
)

// A cluster's node keeps its replicas in the same directory as its local topics,
// under ids that have no name. Package replica builds on the methods here.

// DB returns the present saved state, in which a node also keeps rows of its own.
func (d *Dir) DB() *state.DB { return d.db.Load() }

// Replicated reports whether MarkReplicated has ever been called on the directory.
func (d *Dir) Replicated() bool { return d.manifest.Load().replicated() }

// MarkReplicated records in the manifest that the directory holds replicas.
func (d *Dir) MarkReplicated() error {
	if err := d.addFeature(featureReplication); err != nil {
		return err
	}
	d.DB().FailOnDamage()
	return nil
}

// ReserveIDs durably uses up n ids, and returns the first. It counts as a change to
// the list of topics.
func (d *Dir) ReserveIDs(n int) (TopicID, error) {
	d.mu.Lock()
	first := d.topics.NextID
	d.topics.NextID += TopicID(n)
	d.mu.Unlock()
	var c state.NodeChange
	c.SetNextID(first + TopicID(n))
	return first, d.DB().CommitNode(&c)
}

// OpenReplicatedLog opens the log with this id as a Raft log. The caller closes it.
func (d *Dir) OpenReplicatedLog(id TopicID, m commitlog.Mark) (*commitlog.Log, error) {
	return commitlog.Open(d.logs, d.layout.topic(id), commitlog.Options{Replicated: true, Mark: m, Logger: d.options.Logger})
}
