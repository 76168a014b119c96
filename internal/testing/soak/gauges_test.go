//go:build linux

package soak

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"testing"
)

// gauges measure what a process holds.
type gauges map[string]int

// slack is how far each gauge may rise and still be flat.
var slack = gauges{"heap KiB": 1024, "goroutines": 8, "descriptors": 8, "mappings": 16, "disk KiB": 4096}

// measure reads the gauges of this process, and of its directory if it has one.
func measure(dir string) (gauges, error) {
	runtime.GC()
	runtime.GC() // the second empties the pools
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	descriptors, err := os.ReadDir("/proc/self/fd")
	mappings, mapsErr := os.ReadFile("/proc/self/maps")
	g := gauges{
		"heap KiB":    int(memory.HeapAlloc >> 10),
		"goroutines":  runtime.NumGoroutine(),
		"descriptors": len(descriptors),
		"mappings":    bytes.Count(mappings, []byte("\n")),
	}
	if dir != "" {
		g["disk KiB"] = int(size(dir) >> 10)
	}
	return g, errors.Join(err, mapsErr)
}

// size adds up the files under dir, but for those that vanish meanwhile.
func size(dir string) (n int64) {
	_ = filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error {
		if err == nil {
			n += info.Size()
		}
		return nil
	})
	return n
}

// quarters returns the lowest reading of a gauge in each quarter of a series. A
// leak lifts that, and a busy moment does not.
func quarters(series []gauges, name string) (lows [4]int) {
	for q := range lows {
		part := series[q*len(series)/4 : (q+1)*len(series)/4]
		lows[q] = slices.MinFunc(part, func(a, b gauges) int { return a[name] - b[name] })[name]
	}
	return lows
}

// flat compares the last quarter with the second, since caches fill in the first.
func flat(series []gauges) (err error) {
	for name := range series[0] {
		if lows := quarters(series, name); lows[3] > lows[1]+slack[name] {
			err = errors.Join(err, fmt.Errorf("%s rose from %d to %d", name, lows[1], lows[3]))
		}
	}
	return err
}

func (r *run) checkFlat(who string, series []gauges) {
	r.t.Logf("%s, lowest in each quarter:", who)
	for _, name := range slices.Sorted(maps.Keys(series[0])) {
		r.t.Logf("  %-12s %v", name, quarters(series, name))
	}
	// A short run ends before the caches have filled.
	if err := flat(series); err != nil && r.plan == long {
		r.t.Errorf("%s: %v", who, err)
	}
}

func TestALeakIsToldFromABusyMoment(t *testing.T) {
	var busy, leaky []gauges
	for i := range long.samples {
		busy, leaky = append(busy, gauges{"descriptors": 20 + i%3*i}), append(leaky, gauges{"descriptors": 20 + i})
	}
	if err := flat(busy); err != nil {
		t.Error(err)
	}
	if flat(leaky) == nil {
		t.Error("a leak passed for flat")
	}
}
