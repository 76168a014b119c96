package dispatch

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/wire"
)

// TestScripts runs the stories in testdata. Run it with -rewrite after a change
// of behaviour, and read the diff.
//
//	new [mode=M] [attempts=N] [timeout=D] [strict]
//	append n=N | append, with KEY/LANE words as input ("-" for neither)
//	attach C [lane=L] [window=N]        a window makes it pushed and prefetching
//	take C [n=N]
//	ack|hand-over|release C RANGE [epoch=E];  nack C RANGE [delay=D];  due RANGE
//	grant C N epoch=E;  confirm C epoch=E;  detach C;  lose C lease=D
//	seek OFFSET;  wait D;  status
func TestScripts(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		var s script
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			s.t, s.data, s.out = t, d, nil
			s.run()
			s.report()
			return cmp.Or(strings.Join(s.out, "\n"), "ok")
		})
	})
}

type script struct {
	t    *testing.T
	data *datadriven.TestData
	out  []string

	d         *Dispatcher
	log       []wire.Record
	consumers map[string]*Consumer
	now       Instant
}

func (s *script) say(line string) { s.out = append(s.out, line) }

func (s *script) check(err error) {
	if err != nil {
		s.data.Fatalf(s.t, "%v", err)
	}
}

func (s *script) option(name, otherwise string) string {
	s.data.MaybeScanArgs(s.t, name, &otherwise)
	return otherwise
}

func (s *script) word(i int) string { return s.data.CmdArgs[i].Key }

func (s *script) number(text string) int {
	n, err := strconv.Atoi(text)
	s.check(err)
	return n
}

func (s *script) duration(text string) time.Duration {
	d, err := time.ParseDuration(text)
	s.check(err)
	return d
}

func (s *script) offsets(text string) wire.Range {
	first, last, _ := strings.Cut(text, "-")
	return wire.Range{First: wire.Offset(s.number(first)), End: wire.Offset(s.number(cmp.Or(last, first)) + 1)}
}

func (s *script) run() {
	switch d := s.d; s.data.Cmd {
	case "new":
		o := wire.SubscriptionOptions{
			MaxAttempts: s.number(s.option("attempts", "0")), AckTimeout: s.duration(s.option("timeout", "0")),
			StrictOrder: s.data.HasArg("strict"), LanePolicy: wire.Fallback,
		}
		s.check(o.Mode.UnmarshalText([]byte(s.option("mode", "exclusive"))))
		s.d, s.log, s.consumers = New(Config{Options: o}, 1, NewProgress(0), 0, new(cursor.Set), s.now), nil, map[string]*Consumer{}
	case "append":
		s.log = append(s.log, make([]wire.Record, s.number(s.option("n", "0")))...)
		for word := range strings.FieldsSeq(s.data.Input) {
			key, lane, _ := strings.Cut(strings.TrimPrefix(word, "-"), "/")
			s.log = append(s.log, wire.Record{Key: []byte(key), Meta: wire.Metadata{Lane: lane}})
		}
		d.Appended(wire.Offset(len(s.log)))
	case "attach":
		window := s.number(s.option("window", "0"))
		c, err := d.Attach(ConsumerConfig{
			Name: s.word(0), Lane: s.option("lane", ""), MaxInFlight: 1000, MaxInFlightBytes: 1000,
			Pushed: window > 0, Prefetches: window > 0, Window: window,
		}, wire.Reset{}, s.now)
		s.consumers[s.word(0)] = c
		if err != nil {
			s.say(err.Error())
		}
		d.Woken()
	case "seek":
		to := wire.Offset(s.number(s.word(0)))
		d.Fence()
		d.Seek(wire.Reset{Epoch: d.Epoch() + 1, Offset: to, Lowest: to}, NewProgress(to), new(cursor.Set))
		d.Unfence()
	case "due":
		d.RetryDue(s.offsets(s.word(0)))
	case "wait":
		s.now = s.now.add(s.duration(s.word(0)))
		d.Tick(s.now)
	case "status":
		unconfirmed, _ := d.Unconfirmed(d.Epoch(), s.now)
		stats := d.Stats()
		s.say(fmt.Sprintf("epoch=%d floor=%d ready=%d in-flight=%d delayed=%d unconfirmed=%v",
			stats.Epoch, d.Progress().Floor(), stats.Ready, stats.InFlight, stats.Delayed, unconfirmed))
	default:
		s.runConsumer(s.consumers[s.word(0)], wire.Epoch(s.number(s.option("epoch", fmt.Sprint(d.Epoch())))))
	}
}

func (s *script) runConsumer(c *Consumer, epoch wire.Epoch) {
	switch d := s.d; s.data.Cmd {
	case "take":
		s.take(c, s.number(s.option("n", "1000")))
	case "ack":
		r := s.offsets(s.word(1))
		err := d.Current(epoch, r.Len())
		if err == nil {
			err = d.Ack(c, r)
		}
		if err != nil {
			s.say(err.Error())
		}
	case "nack":
		d.Nack(c, wire.AnyPass, s.offsets(s.word(1)), s.duration(s.option("delay", "0")))
	case "release":
		d.Release(c, wire.AnyPass, s.offsets(s.word(1)))
	case "hand-over":
		d.HandedOver(c, wire.AnyPass, s.offsets(s.word(1)), s.now)
	case "grant":
		d.Grant(c, epoch, s.number(s.word(1)))
	case "confirm":
		d.Confirm(c, epoch)
	case "detach":
		d.Detach(c, s.now)
	case "lose":
		d.Lose(c, s.duration(s.option("lease", "0")), s.now)
	default:
		s.data.Fatalf(s.t, "unknown command")
	}
}

func (s *script) take(c *Consumer, most int) {
	if r, ok := s.d.TakeReset(c); ok {
		s.say(fmt.Sprintf("reset to %d in epoch %d, lowest %d", r.Offset, r.Epoch, r.Lowest))
	}
	end := wire.Offset(len(s.log))
	w := Window{Offsets: wire.Range{End: end}, Ends: []wire.Offset{end}, Router: s.d.Router()}
	for o := range end {
		w.AddRoutes(w.Router.Route(o, &s.log[o]), 1)
	}
	var got []string
	for most > 0 {
		if _, _, ok := s.d.Peek(c); !ok {
			break
		}
		for _, span := range s.d.Take(c, &w, most, nil, s.now).Spans {
			most -= int(span.Len())
			got = append(got, strings.TrimSuffix(fmt.Sprintf("%v#%d", span.Range, span.Attempt), "#1"))
		}
	}
	s.say(cmp.Or(strings.Join(got, " "), "nothing"))
}

// report says what the dispatcher asks of its caller, and reports dead letters as written.
func (s *script) report() {
	for _, r := range s.d.Retries() {
		s.say(fmt.Sprintf("retry %v after %v", r.Offsets, r.Delay))
	}
	for _, dead := range s.d.NextDead(nil, 1000) {
		s.say(fmt.Sprintf("dead-letter %d after %d attempts: %s", dead.Offset, dead.Attempts, dead.Reason))
		s.d.Buried(s.d.Epoch(), dead.Offset)
	}
	for _, c := range s.d.Woken() {
		s.say("wake " + c.Name())
	}
}
