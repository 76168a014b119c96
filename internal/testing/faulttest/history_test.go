package faulttest

import (
	"strings"
	"testing"

	"github.com/reel/reel/wire"
)

func TestTheChecksFindEachKindOfFault(t *testing.T) {
	final := finalState{end: 3, epoch: 2, target: 1}
	valid := func() *history {
		return &history{
			appends: []appendCall{{span{0, 1, 2}, "a", 0, done}, {span{0, 3, 4}, "b", 1, done}, {span{0, 5, 6}, "c", 0, unknown}},
			ends:    []readCall{{span{1, 7, 8}, 2}},
			seeks:   []seekCall{{span{2, 9, 10}, wire.SeekResult{Epoch: 2, Offset: 1}, done}},
			epochs:  []readCall{{span{1, 11, 12}, 2}},
			deliveries: []delivery{
				{"x", 8, 1, 0}, {"x", 13, 2, 1}, {"x", 14, 2, 2},
			},
			syncs:  []syncCall{{"x", 16, []message{{2, 1}}}},
			floors: []floorRead{{15, message{2, 1}}, {17, message{2, 2}}},
		}
	}
	if err := valid().check(final); err != nil {
		t.Fatal(err)
	}
	for want, corrupt := range map[string]func(*history){
		"has held both":            func(h *history) { h.observations = []observation{{1, "c"}} },
		"stored twice":             func(h *history) { h.observations = []observation{{2, "b"}} },
		"was lost":                 func(h *history) { h.observations = []observation{{3, "c"}} },
		"never appended":           func(h *history) { h.observations = []observation{{2, "d"}} },
		"counts as unacked after":  func(h *history) { h.floors[0].start = 17 },
		"came again":               func(h *history) { h.deliveries = append(h.deliveries, delivery{"x", 17, 2, 1}) },
		"was refused":              func(h *history) { h.observations, h.appends[2].outcome = []observation{{2, "c"}}, refused },
		"no call accounts":         func(h *history) { h.appends[2].outcome = refused },
		"end are not linear":       func(h *history) { h.ends[0].got = 1 },
		"epoch are not linear":     func(h *history) { h.epochs[0].got = 1 },
		"stale delivery":           func(h *history) { h.deliveries[0].start = 11 },
		"went back":                func(h *history) { h.deliveries = append(h.deliveries, delivery{"x", 1, 1, 0}) },
		"before the target":        func(h *history) { h.deliveries = append(h.deliveries, delivery{"x", 15, 2, 0}) },
		"never delivered in epoch": func(h *history) { h.deliveries = h.deliveries[:2] },
	} {
		h := valid()
		corrupt(h)
		if err := h.check(final); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
