package raftstore

import (
	"encoding/json"
	"errors"
	"log/slog"

	"github.com/reel/reel/broker/internal/cluster/raftgroup"
	"github.com/reel/reel/internal/store/commitlog"
	"github.com/reel/reel/internal/store/replica"
	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

// Dir is the data directory in which replicas are kept. [replica.Replication] has the contracts.
type Dir interface {
	DB() *state.DB
	Reserve(n int) (state.TopicID, error)
	OpenLog(state.TopicID, commitlog.Mark) (*commitlog.Log, error)
	SegmentBytes(wire.TopicOptions) int64
	RemoveFiles(state.TopicID) error
}

// hardStateRows begins the name of each row that holds a replica's hard state.
const hardStateRows = "ballot/"

// Record says which replica of a group a node has, and where its files and rows are.
type Record = replica.ReplicaRecord

// Progress is a replica's own row among those of its topic.
type Progress struct {
	replica.Extent
	Applied raftgroup.Position `json:"applied"`
	// Base is the entry before the first that the log can give to Raft.
	Base raftgroup.EntryID `json:"base"`
}

func (p Progress) addTo(c *state.Change) error {
	data, err := json.Marshal(p)
	c.SetReplica(data)
	return err
}

// putReplica adds to c a replica's record, and its progress with any other rows.
func putReplica(c *state.NodeChange, r Record, rows *state.Change, p Progress) error {
	return errors.Join(p.addTo(rows), c.Include(r.Storage, rows), PutRow(c, groupRow(replica.ReplicaRows, r.Group), r))
}

// Inventory is the replicas that are stored in a directory.
type Inventory struct {
	Dir    Dir
	Logger *slog.Logger
}

// List returns the replicas, by their groups.
func (v Inventory) List() (map[uint64]Record, error) {
	rows, err := v.Dir.DB().NodeRows(replica.ReplicaRows)
	if err != nil {
		return nil, err
	}
	records := make(map[uint64]Record, len(rows))
	for name := range rows {
		r, err := decodeRow[Record](rows, name)
		if err != nil {
			return nil, err
		}
		records[r.Group] = r
	}
	return records, nil
}

// NewReplica describes a replica to be created.
type NewReplica struct {
	Group, ID uint64
	// Founders and Topic are set if the group begins with this replica. Each founder
	// must be given the same. Any other replica is empty until a snapshot comes.
	Founders []uint64
	Topic    state.TopicRecord
}

// Create stores some replicas, all or none, and returns their records.
func (v Inventory) Create(replicas []NewReplica) ([]Record, error) {
	if len(replicas) == 0 {
		return nil, nil
	}
	id, err := v.Dir.Reserve(len(replicas))
	if err != nil {
		return nil, err
	}
	var c state.NodeChange
	records := make([]Record, len(replicas))
	for i, r := range replicas {
		records[i] = Record{Group: r.Group, ID: r.ID, Storage: id + state.TopicID(i)}
		var rows state.Change
		var start Progress
		if len(r.Founders) > 0 {
			start.Applied = raftgroup.Bootstrap(r.Founders)
			start.Base = start.Applied.EntryID
			rows.SetTopic(r.Topic)
		}
		if err := putReplica(&c, records[i], &rows, start); err != nil {
			return nil, err
		}
	}
	return records, v.Dir.DB().CommitNode(&c)
}

// Adopt adds to c what makes a topic that stood alone the only replica of a new
// group. All that its log holds, up to the mark, stands for the group's first entries.
func Adopt(c *state.NodeChange, r Record, m state.Mark) error {
	start := Progress{Applied: raftgroup.Bootstrap([]uint64{r.ID}), Extent: replica.Extent{Start: m.Start, End: m.Synced, Time: m.Time}}
	start.Applied.Index++ // it has been served before, so its first leader must wait for clients' leases
	start.Base = start.Applied.EntryID
	return putReplica(c, r, new(state.Change), start)
}

// Remove deletes some replicas, which must not be open.
func (v Inventory) Remove(records []Record) error {
	var c state.NodeChange
	for _, r := range records {
		c.Delete(groupRow(replica.ReplicaRows, r.Group))
		c.Delete(groupRow(hardStateRows, r.Group))
		c.Discard(r.Storage)
	}
	if err := v.Dir.DB().CommitNode(&c); err != nil {
		return err
	}
	for _, r := range records {
		v.removeFiles(r.Storage)
	}
	return nil
}

// reserveDiscarded returns a new id whose files and rows go at the next start, unless
// they have been kept by then.
func (v Inventory) reserveDiscarded() (state.TopicID, error) {
	id, err := v.Dir.Reserve(1)
	var c state.NodeChange
	c.Discard(id)
	if err == nil {
		err = v.Dir.DB().CommitNode(&c)
	}
	return id, err
}

// removeFiles removes what has been discarded. If it cannot, the next start does.
func (v Inventory) removeFiles(id state.TopicID) {
	if err := v.Dir.RemoveFiles(id); err != nil {
		v.Logger.Warn("cannot remove a replica's files", "error", err)
	}
}
