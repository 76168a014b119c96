package store

import (
	"github.com/reel/reel/internal/store/commitlog"
	"github.com/reel/reel/internal/store/state"
)

// A cluster's node keeps its replicas in the same directory as its local topics,
// under ids that have no name. Package replica builds on the methods here, and the
// engine calls none of them.

// DB returns the saved state, in which a node also keeps rows of its own.
func (d *Dir) DB() *state.DB { return d.db }

// MarkReplicated records in the manifest that the directory holds replicas.
func (d *Dir) MarkReplicated() error {
	if !d.manifest.replicated() {
		d.manifest.Features = append(d.manifest.Features, featureReplication)
	}
	return d.layout.writeManifest(d.manifest)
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
	return first, d.db.CommitNode(&c)
}

// OpenReplicatedLog opens the log with this id as a Raft log. The caller closes it.
func (d *Dir) OpenReplicatedLog(id TopicID, m commitlog.Mark) (*commitlog.Log, error) {
	return commitlog.Open(d.logs, d.layout.topic(id), commitlog.Options{Replicated: true, Mark: m, Logger: d.options.Logger})
}
