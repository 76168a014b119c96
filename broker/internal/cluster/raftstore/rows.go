package raftstore

import (
	"encoding/json"
	"fmt"

	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

// PutRow adds to c one of the node's own rows, with v as JSON.
func PutRow[T any](c *state.NodeChange, name string, v T) error {
	data, err := json.Marshal(v)
	c.Set(name, data)
	return err
}

// GetRow reads one of the node's own rows. A missing one gives the zero value.
func GetRow[T any](db *state.DB, name string) (v T, err error) {
	rows, err := db.NodeRows(name)
	if err != nil {
		return v, err
	}
	return decodeRow[T](rows, name)
}

func decodeRow[T any](rows map[string][]byte, name string) (v T, err error) {
	if data, ok := rows[name]; ok {
		if err := json.Unmarshal(data, &v); err != nil {
			return v, fmt.Errorf("%w: cluster state %q: %w", wire.ErrCorrupt, name, err)
		}
	}
	return v, nil
}

func groupRow(prefix string, group uint64) string { return fmt.Sprintf("%s%016x", prefix, group) }
