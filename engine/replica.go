package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/reel/reel/internal/store/commitlog"
	"github.com/reel/reel/internal/store/replica"
	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/wire"
)

// featureReplication marks the directory of a cluster's node.
const featureReplication = "replication"

// checkAlone refuses a node's directory to those who would miss its replicas.
func (m manifest) checkAlone() error {
	if slices.Contains(m.Features, featureReplication) {
		return fmt.Errorf("%w: the directory is that of a cluster's node, whose copies are on the other nodes", ErrUnsupported)
	}
	return nil
}

type port = replica.Port[*Topic]

// replication implements [replica.Replication], which has the contracts.
type replication struct{ e *Engine }

func (r replication) DB() *state.DB                      { return r.e.db }
func (r replication) SegmentBytes(o TopicOptions) int64  { return segmentBytes(o) }
func (r replication) RemoveFiles(id state.TopicID) error { return r.e.removeFiles(id) }

func (r replication) MarkReplicated() error {
	e := r.e
	if err := e.enter(context.Background(), e.copying); err != nil {
		return err
	}
	defer e.copying.release()
	if e.manifest.checkAlone() == nil {
		e.manifest.Features = append(e.manifest.Features, featureReplication)
	}
	return e.dir.writeManifest(e.manifest)
}

func (r replication) Reserve(n int) (state.TopicID, error) {
	e := r.e
	if err := e.enter(context.Background(), e.admin); err != nil {
		return 0, err
	}
	defer e.admin.release()
	first := e.known.NextID
	var c state.NodeChange
	c.SetNextID(first + state.TopicID(n))
	e.mu.Lock()
	e.known.NextID += state.TopicID(n)
	e.mu.Unlock()
	return first, e.db.CommitNode(&c)
}

func (r replication) OpenLog(id state.TopicID, m commitlog.Mark) (*commitlog.Log, error) {
	return commitlog.Open(r.e.logs, r.e.dir.topic(id), commitlog.Options{Replicated: true, Mark: m, Logger: r.e.options.Logger})
}

func (r replication) ConvertToReplica(ctx context.Context, name string, take func(*state.NodeChange, state.TopicID, state.Mark) error) error {
	e := r.e
	if err := e.enter(ctx, e.admin); err != nil {
		return err
	}
	defer e.admin.release()
	id, t, err := e.find(name)
	if err == nil && t == nil {
		t, err = e.loadTopic(name, id) // which recovers its log
	}
	if err != nil {
		return err
	}
	e.unload(name)
	if err := t.close(fmt.Errorf("topic %q is %w: it has been given to a cluster", name, ErrClosed), true); err != nil {
		return err
	}
	var c state.NodeChange
	c.Unlist(name)
	end := t.log.Mark()
	if err := take(&c, id, state.Mark{Start: t.mark.Start, Synced: end.Synced, Time: end.Time}); err != nil {
		return err
	}
	if err := e.db.CommitNode(&c); err != nil {
		return err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.known.Topics, name)
	return nil
}

func (e *Engine) unload(key string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.loaded, key)
}

func (r replication) Serve(p replica.Partition) (replica.Served[*Topic], error) {
	t := newTopic(r.e, p.Name, p.ID)
	t.relaxed, t.replica = false, &p
	if err := r.e.Err(); err != nil {
		return nil, err
	}
	s := served{t}
	return s, r.e.keepLoaded(s.key(), t)
}

// served implements [replica.Served].
type served struct{ t *Topic }

// key is one that no topic's name can be.
func (s served) key() string { return "\x00" + topicName(s.t.id) }

func (s served) Topic() *Topic         { return s.t }
func (s served) Committed()            { s.t.committed() }
func (s served) Life() context.Context { return s.t.life }
func (s served) Incarnation() uint64   { return s.t.record.Load().Incarnation }
func (s served) Sync() error           { return s.t.journal.Sync() }

func (s served) Close(reason error, save bool) error {
	defer s.t.engine.unload(s.key())
	return s.t.close(reason, save)
}

func (s served) Store(ctx context.Context, b wire.Batch) error {
	a := appenders.Get().(*appender)
	defer a.release()
	_, _, err := s.t.write(ctx, a, b, s.t.engine.now())
	return err
}

// remoteLetters is the dead-letter topic of a replica.
type remoteLetters struct{ replica.DeadLetters }

func (t *Topic) openRemoteLetters(ctx context.Context, name string, create *TopicOptions) (letters, error) {
	remote, err := t.replica.DeadLetters(ctx, name, create)
	return remoteLetters{remote}, err
}

func (l remoteLetters) extent() (Range, uint64)         { return l.Extent() }
func (l remoteLetters) flush(ctx context.Context) error { return l.Sync(ctx) }

func (l remoteLetters) store(ctx context.Context, r Record, address state.SubscriptionID) error {
	a := appenders.Get().(*appender)
	defer a.release()
	if err := a.rebuild(r, address); err != nil {
		return err
	}
	return l.Store(ctx, a.builder.Batch())
}

func (l remoteLetters) scan(ctx context.Context, r Range, f func(Message) bool) error {
	var unpacker wire.Unpacker
	for r.First < r.End {
		batches, err := l.Read(ctx, r.First)
		if err != nil {
			return err
		}
		next := r.First
		for b := range wire.Batches(batches) {
			next = b.Offsets().End
		}
		if next <= r.First {
			return errors.New("the dead-letter topic's leader sent no messages")
		}
		if more, err := eachMessage(&unpacker, batches, r, f); !more {
			return err
		}
		r.First = next
	}
	return nil
}
