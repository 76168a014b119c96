package reelpubsub

import (
	"context"
	"maps"
	"slices"

	"gocloud.dev/pubsub/driver"

	"github.com/reel/reel/wire"
)

// topic is a [driver.Topic].
type topic struct {
	errorMapper
	backend *backend
}

// SendBatch appends each message by itself, since their keys may belong to different partitions.
func (t *topic) SendBatch(ctx context.Context, ms []*driver.Message) error {
	for _, m := range ms {
		if err := t.send(ctx, m); err != nil {
			return err
		}
	}
	return nil
}

func (t *topic) send(ctx context.Context, m *driver.Message) error {
	r := wire.Record{Value: m.Body}
	for _, key := range slices.Sorted(maps.Keys(m.Metadata)) {
		r.Headers = append(r.Headers, wire.Header{Key: key, Value: []byte(m.Metadata[key])})
	}
	if m.BeforeSend != nil {
		if err := m.BeforeSend(asFunc(&r)); err != nil {
			return err
		}
	}
	appended, err := t.backend.append(ctx, wire.AppendOptions{}, r)
	if err != nil || m.AfterSend == nil {
		return err
	}
	return m.AfterSend(asFunc(appended))
}

// IsRetryable is always false. The client repeats what is safe to repeat, and a second
// append from here could store a message twice.
func (*topic) IsRetryable(error) bool { return false }

func (t *topic) As(target any) bool { return t.backend.as(target) }

func (t *topic) Close() error { return t.backend.close() }
