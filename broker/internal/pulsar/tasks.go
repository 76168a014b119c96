package pulsar

import (
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/reel/reel/wire"
)

// maxTasks bounds the requests of one connection that are in progress.
const maxTasks = 128

// taskKey names the producer or consumer whose requests must keep their order.
type taskKey struct {
	kind byte
	id   uint64
}

var unordered taskKey

func ofProducer(id uint64) taskKey { return taskKey{'p', id} }
func ofConsumer(id uint64) taskKey { return taskKey{'c', id} }

// tasks runs a connection's requests side by side, so that one which waits for
// the disk or for a seek holds up no other. Only the reader calls run and wait.
type tasks struct {
	slots   chan struct{}
	running sync.WaitGroup

	mu   sync.Mutex
	last map[taskKey]chan struct{} // closed when the key's latest task has ended
}

func newTasks() *tasks {
	return &tasks{slots: make(chan struct{}, maxTasks), last: make(map[taskKey]chan struct{})}
}

// run has f called after the earlier tasks with its key. It waits only for a slot.
func (t *tasks) run(key taskKey, f func()) {
	t.slots <- struct{}{}
	done := make(chan struct{})
	t.mu.Lock()
	before := t.last[key]
	if key != unordered {
		t.last[key] = done
	}
	t.mu.Unlock()
	t.running.Go(func() {
		if before != nil {
			<-before
		}
		f()
		t.mu.Lock()
		if t.last[key] == done {
			delete(t.last, key)
		}
		t.mu.Unlock()
		close(done)
		<-t.slots
	})
}

func (t *tasks) wait() { t.running.Wait() }

// attached is a producer or a consumer.
type attached interface {
	comparable
	// weight returns the memory that its properties take. It never changes.
	weight() int
}

func weightOf(properties map[string]string) (n int) {
	const entryBytes = 48
	for key, value := range properties {
		n += entryBytes + len(key) + len(value)
	}
	return n
}

func (c *client) weight() int   { return weightOf(c.properties) }
func (c *consumer) weight() int { return c.client.weight() + weightOf(c.subscriptionProperties) }

// roster is a connection's producers or consumers, by the ids that its client chose.
type roster[T attached] struct {
	mu     sync.Mutex
	byID   map[uint64]T
	weight int
}

func (r *roster[T]) get(id uint64) T {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.byID[id]
}

func (r *roster[T]) all() []T {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.byID))
}

// checkRoom is asked before an attach has any effect, so a few may slip past it.
// One that takes the place of another needs no room.
func (r *roster[T]) checkRoom(id uint64, v T) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	count, weight := len(r.byID)+1, r.weight+v.weight()
	if old, ok := r.byID[id]; ok {
		count, weight = count-1, weight-old.weight()
	}
	if count > maxAttached || weight > maxPropertyBytes {
		return fmt.Errorf("%w: a connection is limited to %d producers with %d bytes of properties, and the same for consumers",
			wire.ErrTooLarge, maxAttached, maxPropertyBytes)
	}
	return nil
}

func (r *roster[T]) put(id uint64, v T) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if old, ok := r.byID[id]; ok {
		r.weight -= old.weight()
	} else if r.byID == nil {
		r.byID = make(map[uint64]T)
	}
	r.byID[id], r.weight = v, r.weight+v.weight()
}

// remove does nothing if the id has passed to another.
func (r *roster[T]) remove(id uint64, v T) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.byID[id] == v {
		delete(r.byID, id)
		r.weight -= v.weight()
	}
}
