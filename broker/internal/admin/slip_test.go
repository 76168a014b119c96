package admin

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/wire"
)

func TestPositionsAreSpeltAsOnTheCommandLine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // the clock starts at midnight on 1 January 2000
		f := start(t, "", Options{})
		topic := must(f.engine.Topic(t.Context(), "t", wire.TopicOptions{}))
		for range 4 {
			must(topic.Append(t.Context(), wire.Record{}))
			time.Sleep(15 * time.Minute)
		}
		const sub = "/v1/topics/t/subscriptions/s"
		f.expect("PUT "+sub+` {"start": "40m"}`, 204, "")
		f.expect("GET "+sub, 200, `"floor":2`)
		for _, to := range []string{"20m", "now-20m", "Jan 1 00:40:00", "Jan 1, 2000 @ 00:40:00.000", "2000-01-01T00:40:00Z", "3"} {
			f.expect("POST "+sub+`/seek {"to": "`+to+`"}`, 200, `"offset":3`)
		}
		f.expect("POST "+sub+`/seek {"to": "01/02/2000"}`, 400, "ambiguous")
	})
}
