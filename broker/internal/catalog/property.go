package catalog

import (
	"context"
	"fmt"

	"github.com/reel/reel/wire"
)

const maxPropertyBytes = 1 << 20

// TopicKey returns a property key that is deleted with a topic.
func TopicKey(topic, key string) string {
	return fmt.Sprintf("topic/%d/%s/%s", len(topic), topic, key)
}

// Property returns a small value that all nodes share, or [wire.ErrNotFound].
func (c *Catalog) Property(ctx context.Context, key string) ([]byte, error) {
	return c.dir.Property(ctx, key)
}

// Properties returns the values whose keys start with prefix.
func (c *Catalog) Properties(ctx context.Context, prefix string) (map[string][]byte, error) {
	return c.dir.Properties(ctx, prefix)
}

// UpdateProperty atomically and durably replaces a value with what f makes of
// it. Nil stands for no value. f may run more than once, and must neither change
// old nor call the catalog.
func (c *Catalog) UpdateProperty(ctx context.Context, key string, f func(old []byte) ([]byte, error)) error {
	return c.dir.UpdateProperty(ctx, key, func(old []byte) ([]byte, error) {
		value, err := f(old)
		if err == nil && len(value) > maxPropertyBytes {
			return nil, fmt.Errorf("%w: property %q of %d bytes is over the limit of %d", wire.ErrTooLarge, key, len(value), maxPropertyBytes)
		}
		return value, err
	})
}
