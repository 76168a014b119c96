package portable_test

import (
	"testing"

	"github.com/reel/reel/client"
	"github.com/reel/reel/engine"
	bt "github.com/reel/reel/internal/testing/brokertest"
)

func TestAnEmbeddedAppendIgnoresAClientsLane(t *testing.T) {
	e := bt.Must(engine.Open(t.TempDir(), engine.Options{}))(t)
	defer func() { bt.OK(t, e.Close()) }()
	topic := bt.Must(e.Topic(t.Context(), "t", engine.TopicOptions{}))(t)
	bt.Must(topic.Append(client.WithLane(t.Context(), "client"), engine.Record{}))(t)
	bt.Must(topic.Append(engine.WithLane(t.Context(), "engine"), engine.Record{}))(t)
	var lanes []string
	for m, err := range topic.Read(t.Context(), engine.Earliest(), engine.Latest()) {
		bt.OK(t, err)
		lanes = append(lanes, m.Meta.Lane)
	}
	bt.Equal(t, "lanes", lanes, []string{"", "engine"})
}
