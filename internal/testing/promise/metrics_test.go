package promise

import (
	"net/http"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/reel/reel/client"
	. "github.com/reel/reel/internal/testing/brokertest"
)

// The broker has one of everything that has a series.
func TestTheMetricsAreKept(t *testing.T) {
	var lines []string
	synctest.Test(t, func(t *testing.T) {
		cluster, ctx := StartCluster(t, "a"), t.Context()
		topic := Must(cluster.Dial("client", client.Options{}).Topic(ctx, "t", client.TopicOptions{Format: client.Decaton}))(t)
		sub := Must(topic.Subscribe(ctx, "s", client.SubscriptionOptions{}))(t)
		OK(t, sub.SetLane(ctx, "l", client.LaneOptions{Policy: client.Hold}))
		for line := range strings.Lines(cluster.Net.HTTP(t, cluster.Nodes["a"].Broker, http.MethodGet, "/metrics", "")) {
			if strings.HasPrefix(line, "reel_") {
				lines = append(lines, line[:strings.LastIndexByte(line, ' ')])
			} else if strings.HasPrefix(line, "# TYPE reel_") {
				lines = append(lines, strings.TrimSpace(line[len("# TYPE"):]))
			}
		}
	})
	Keep(t, baselines+"metrics.txt", lines)
}
