package replica

import (
	"context"

	"github.com/reel/reel/internal/store/commitlog"
	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

// Replication is what a cluster needs of an engine, whose topics are of type T.
//
// A replica keeps its log and rows as a topic does, under an id, but the engine
// has no name for it and never touches it except while it is being served.
type Replication[T any] interface {
	DB() *state.DB
	// MarkReplicated records in the directory that it holds replicas.
	MarkReplicated() error
	// Reserve returns the first of n ids that nothing has had.
	Reserve(n int) (state.TopicID, error)
	// OpenLog opens the replicated log that has an id.
	OpenLog(id state.TopicID, m commitlog.Mark) (*commitlog.Log, error)
	// SegmentBytes returns the size of the segments of a topic with these options.
	SegmentBytes(wire.TopicOptions) int64
	// RemoveFiles removes the files and rows of an id that has been discarded.
	RemoveFiles(id state.TopicID) error
	// ConvertToReplica closes one of the engine's own topics, and gives up its name in one
	// write with whatever take adds. The mark covers all of its log.
	ConvertToReplica(ctx context.Context, name string, take func(*state.NodeChange, state.TopicID, state.Mark) error) error
	// Serve loads a replica as a topic.
	Serve(Partition) (Served[T], error)
}

// Partition is a replica whose node has become its leader.
type Partition struct {
	Name    string
	ID      state.TopicID
	Log     *commitlog.Log // which stays the caller's to close
	Journal Journal
	// DeadLetters opens a topic of the cluster. If that is missing, it creates it
	// with the options, or without any gives wire.ErrNotFound.
	DeadLetters func(ctx context.Context, topic string, create *wire.TopicOptions) (DeadLetters, error)
}

// Served is a [Partition] that the engine has loaded.
type Served[T any] interface {
	Topic() T
	// Committed tells the topic that its journal has committed more.
	Committed()
	// Life ends when the topic fails or is closed.
	Life() context.Context
	// Close detaches the consumers with reason, which later calls get too, and
	// first commits the acks if save is set. It returns what failed the topic, if
	// something did.
	Close(reason error, save bool) error

	// These make the topic another's dead-letter topic: see [DeadLetters].
	Incarnation() uint64
	Store(ctx context.Context, b wire.Batch) error
	Sync() error
}

// DeadLetters is a dead-letter topic that may be on another node.
type DeadLetters interface {
	// Extent returns what it held when it was opened, and its incarnation.
	Extent() (offsets wire.Range, incarnation uint64)
	// Store queues records that have been stored before, and Sync commits them.
	Store(ctx context.Context, b wire.Batch) error
	Sync(ctx context.Context) error
	// Read returns some batches, from the one that holds an offset on.
	Read(ctx context.Context, from wire.Offset) ([]byte, error)
}

// Port holds an engine's Replication. The engine embeds one, under an unexported name.
type Port[T any] struct{ replication Replication[T] }

// NewPort returns a Port that holds r.
func NewPort[T any](r Replication[T]) Port[T] { return Port[T]{r} }

func (p Port[T]) replicate() Replication[T] { return p.replication }

var _ = Port[any].replicate // the linter does not see a use through a generic interface

// ReplicationOf returns the Replication of an engine.
func ReplicationOf[T any](engine interface{ replicate() Replication[T] }) Replication[T] {
	return engine.replicate()
}
