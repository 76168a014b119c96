package replica

import (
	"encoding/json"
	"fmt"

	"github.com/reel/reel/internal/store/commitlog"
	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

// ReplicaRows begins the name of each of a node's rows that holds a [ReplicaRecord].
const ReplicaRows = "replica/"

// ReplicaRecord says where a replica's files and rows are. Replacing it is what
// installs a snapshot.
type ReplicaRecord struct {
	Group   uint64        `json:"group"`
	ID      uint64        `json:"seat"` // of the replica, within its group
	Storage state.TopicID `json:"storage"`
	// Lost says why the replica must never take part again, if it must not.
	Lost string `json:"lost,omitzero"`
	// SetAside is the id of the copy that this replica replaces, which is kept until it is whole.
	SetAside state.TopicID `json:"set_aside,omitzero"`
}

// Extent is what a replica's own row says that its log must hold.
type Extent struct {
	// Start is the first offset in its files.
	Start wire.Offset `json:"start"`
	// End and Time are the next offset and the last append time, as of the entry last applied.
	End  wire.Offset `json:"end"`
	Time int64       `json:"time"`
}

// Mark returns what the log is opened or checked against.
func (e Extent) Mark() commitlog.Mark {
	return commitlog.Mark{Start: e.Start, Synced: e.End, Time: e.Time}
}

// StoredReplicas returns the replicas in a node's directory, less those that have
// no rows because they await their first snapshot.
func StoredReplicas(db *state.DB) (map[state.TopicID]Extent, error) {
	rows, err := db.NodeRows(ReplicaRows)
	if err != nil {
		return nil, err
	}
	replicas := map[state.TopicID]Extent{}
	for name, data := range rows {
		var record ReplicaRecord
		var own struct {
			Extent
			Applied struct {
				Index uint64 `json:"index"`
			} `json:"applied"`
		}
		err = json.Unmarshal(data, &record)
		if err == nil {
			data, err = db.Topic(record.Storage).Replica()
		}
		if err == nil {
			err = json.Unmarshal(data, &own)
		}
		if err != nil {
			return nil, fmt.Errorf("%w: cluster state %q: %w", wire.ErrCorrupt, name, err)
		} else if own.Applied.Index > 0 {
			replicas[record.Storage] = own.Extent
		}
	}
	return replicas, nil
}

// StoredMarks returns what the log of each of the [StoredReplicas] must hold.
func StoredMarks(db *state.DB) (map[state.TopicID]commitlog.Mark, error) {
	replicas, err := StoredReplicas(db)
	marks := make(map[state.TopicID]commitlog.Mark, len(replicas))
	for id, extent := range replicas {
		marks[id] = extent.Mark()
	}
	return marks, err
}
