package pulsar

import (
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/reel/reel/wire"
)

// attached is a producer or a consumer.
type attached interface {
	comparable
	// propertyBytes returns the memory that its properties take. It never changes.
	propertyBytes() int
}

func sizeOfProperties(properties map[string]string) (n int) {
	const entryBytes = 48
	for key, value := range properties {
		n += entryBytes + len(key) + len(value)
	}
	return n
}

func (c *client) propertyBytes() int { return sizeOfProperties(c.properties) }
func (c *consumer) propertyBytes() int {
	return c.client.propertyBytes() + sizeOfProperties(c.subscriptionProperties)
}

// attachments is a connection's producers or consumers, by the ids that its client
// chose.
type attachments[T attached] struct {
	mu    sync.Mutex
	byID  map[uint64]T
	bytes int
}

func (r *attachments[T]) get(id uint64) T {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.byID[id]
}

func (r *attachments[T]) all() []T {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.byID))
}

// checkRoom returns an error if adding v would put the connection over its limits.
// One that replaces another with the same id counts in its place. The check comes
// before the attach has any effect and reserves nothing, so concurrent attaches may
// exceed the limits a little.
func (r *attachments[T]) checkRoom(id uint64, v T) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	count, bytes := len(r.byID)+1, r.bytes+v.propertyBytes()
	if old, ok := r.byID[id]; ok {
		count, bytes = count-1, bytes-old.propertyBytes()
	}
	if count > maxAttached || bytes > maxPropertyBytes {
		return fmt.Errorf("%w: a connection is limited to %d producers with %d bytes of properties, and the same for consumers",
			wire.ErrTooLarge, maxAttached, maxPropertyBytes)
	}
	return nil
}

func (r *attachments[T]) put(id uint64, v T) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if old, ok := r.byID[id]; ok {
		r.bytes -= old.propertyBytes()
	} else if r.byID == nil {
		r.byID = make(map[uint64]T)
	}
	r.byID[id], r.bytes = v, r.bytes+v.propertyBytes()
}

// remove removes v, unless its id has since been given to another.
func (r *attachments[T]) remove(id uint64, v T) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.byID[id] == v {
		delete(r.byID, id)
		r.bytes -= v.propertyBytes()
	}
}
