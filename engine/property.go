package engine

import (
	"context"
	"fmt"
)

const (
	maxPropertyKeyBytes   = 1 << 10
	maxPropertyValueBytes = 1 << 20
)

// SetProperty durably stores a small value of the embedding program's, such as
// a broker's catalog, so that it is backed up with the topics. A nil value
// deletes. Keys may have 1 KiB, and values 1 MiB.
func (e *Engine) SetProperty(ctx context.Context, key string, value []byte) error {
	if len(key) > maxPropertyKeyBytes || len(value) > maxPropertyValueBytes {
		return fmt.Errorf("%w: a property's key may have %d bytes, and its value %d",
			ErrTooLarge, maxPropertyKeyBytes, maxPropertyValueBytes)
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return e.stateError(e.dir.SetProperty(key, value))
}

// Property returns what SetProperty stored under key, or ErrNotFound.
func (e *Engine) Property(key string) ([]byte, error) {
	value, err := e.dir.Property(key)
	if err != nil {
		return nil, fmt.Errorf("property %q: %w", key, e.stateError(err))
	}
	return value, nil
}

// Properties returns the stored properties whose keys start with prefix, by their
// whole keys. The map and its bytes are the caller's.
func (e *Engine) Properties(prefix string) (map[string][]byte, error) {
	values, err := e.dir.Properties(prefix)
	return values, e.stateError(err)
}
