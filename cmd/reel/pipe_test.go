//go:build unix

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/reel/reel/cmd/reel/internal/report"
	"github.com/reel/reel/wire"
)

// numbered returns the lines from first up to end, each of 100 bytes with its newline.
func numbered(first, end int) string {
	var b strings.Builder
	for i := first; i < end; i++ {
		fmt.Fprintf(&b, "%099d\n", i)
	}
	return b.String()
}

func expectText(t *testing.T, what, got, want string) {
	t.Helper()
	if got == want {
		return
	}
	same := 0
	for same < min(len(got), len(want)) && got[same] == want[same] {
		same++
	}
	t.Fatalf("%s: got %d bytes, want %d; from line %d on, got %.200q, want %.200q",
		what, len(got), len(want), 1+strings.Count(got[:same], "\n"), got[same:], want[same:])
}

func floorOf(t *testing.T, target string) int {
	t.Helper()
	var p report.Partition
	must(t, json.Unmarshal([]byte(reel(t, "", "stats", "t", "s", "--json", target)), &p))
	return int(p.Subscriptions[0].Floor)
}

func TestGoAPIFilesComeBackExactlyAfterASeek(t *testing.T) {
	root, err := exec.Command("go", "env", "GOROOT").Output()
	must(t, err)
	files, err := filepath.Glob(filepath.Join(strings.TrimSpace(string(root)), "api", "go1*.txt"))
	must(t, err)
	if len(files) == 0 {
		t.Skip("this Go has no api directory")
	}
	var text strings.Builder
	for _, file := range files {
		content, err := os.ReadFile(file)
		must(t, err)
		text.Write(content)
	}
	all := strings.SplitAfter(strings.TrimSuffix(text.String(), "\n"), "\n")
	middle := len(all) / 2
	onBoth(t, func(t *testing.T, target string) {
		reel(t, text.String(), "pub", "t", target)
		expectText(t, "sub", reel(t, "", "sub", "t", "s", "--count", strconv.Itoa(len(all)), target), text.String())
		reel(t, "", "seek", "t", "s", strconv.Itoa(middle), target)
		expectText(t, "sub after the seek", reel(t, "", "sub", "t", "s", "--count", strconv.Itoa(len(all)-middle), target), strings.Join(all[middle:], "")+"\n")
		if floor := floorOf(t, target); floor != len(all) {
			t.Errorf("%d are acked, want %d", floor, len(all))
		}
	})
}

func TestLinesUpToTheRecordLimitPass(t *testing.T) {
	t.Parallel()
	target := "--dir=" + t.TempDir()
	fits := "short\n" + strings.Repeat("x", wire.MaxRecordBytes) + "\n"
	p := start(t, "pub", "t", target)
	_, _ = io.WriteString(p.stdin, fits+strings.Repeat("y", 2*wire.MaxRecordBytes)) // it stops reading at the limit
	p.expect(exitFailure)
	if said := p.stderr.String(); !strings.Contains(said, "line 3 of standard input: too large") || !strings.Contains(said, "stored 2 messages") {
		t.Errorf("it said %q", said)
	}
	expectText(t, "read", reel(t, "", "read", "t", target), fits)
}

func TestAFullTopicSaysExactlyHowManyItTook(t *testing.T) {
	onBoth(t, func(t *testing.T, target string) {
		reel(t, "", "topic", "create", "t", "--max-bytes", "2MiB", target)
		reel(t, "", "subscription", "create", "t", "s", target)
		p := start(t, "pub", "t", "--json", target)
		_, _ = io.WriteString(p.stdin, numbered(0, 50_000)) // it stops reading at the refusal
		_ = p.stdin.Close()
		var result pubResult
		must(t, json.Unmarshal([]byte(p.line()), &result))
		p.expect(exitFailure)
		if !strings.Contains(p.stderr.String(), `subscription "s"`) {
			t.Errorf("it did not name the subscription in the way: %v", &p.stderr)
		}
		expectText(t, "read", reel(t, "", "read", "t", target), numbered(0, int(result.Stored)))
	})
}

func TestASmallTopicTakesALargeFileByEvicting(t *testing.T) {
	t.Parallel()
	target := "--dir=" + t.TempDir()
	reel(t, "", "topic", "create", "t", "--max-bytes", "64KiB", "--evict", target)
	reel(t, "", "subscription", "create", "t", "s", target)
	reel(t, "", "pub", "t", writeFile(t, numbered(0, 1000)), target)
	reel(t, "", "pub", "t", writeFile(t, numbered(1000, 2000)), "--producer", "p", target)
	p := start(t, "sub", "t", "s", "--count", "1", target)
	first, err := strconv.Atoi(p.line())
	must(t, err)
	p.expect(0)
	expectText(t, "sub's notice", p.stderr.String(), fmt.Sprintf("offsets 0-%d were evicted before all of them were acked\n", first-1))
}

func TestASlowPipeIsPublishedAsItArrives(t *testing.T) {
	t.Parallel()
	_, addrs := serve(t, t.TempDir())
	target := "--server=" + addrs["listen"]
	reel(t, "", "topic", "create", "t", target)
	readers := []*process{start(t, "sub", "t", "s", target), start(t, "read", "t", "--follow", target)}
	for _, pub := range []*process{start(t, "pub", "t", target), start(t, "pub", "t", "--producer", "p", target)} {
		for _, line := range []string{"a", "", "\x1b[2J\xff"} {
			_, err := io.WriteString(pub.stdin, line+"\n")
			must(t, err)
			for _, r := range readers {
				expectText(t, r.cmd.Args[1], r.line(), line)
			}
		}
		pub.signal(syscall.SIGINT)
		pub.expect(exitFailure)
		if !strings.Contains(pub.stderr.String(), "stored 3 messages") {
			t.Errorf("an interrupted pub said %v", &pub.stderr)
		}
	}

	reel(t, "", "seek", "t", "s", "3", target)
	expectText(t, "sub after a seek", readers[0].line(), "a")
	for _, r := range readers {
		r.signal(syscall.SIGTERM)
		r.expect(0)
	}
	expectText(t, "sub's notices", readers[0].stderr.String(), "reset to offset 3, in epoch 2\n")
}

func TestSubAcksWhatItWroteAndNoMore(t *testing.T) {
	onBoth(t, func(t *testing.T, target string) {
		reel(t, numbered(0, 3), "pub", "t", target)
		p := start(t, "sub", "t", "s", target)
		for range 3 {
			p.line()
		}
		p.signal(syscall.SIGINT)
		p.expect(0)
		if floorOf(t, target) != 3 {
			t.Fatalf("%d are acked after an interrupt, want 3", floorOf(t, target))
		}

		reel(t, numbered(3, 20_000), "pub", "t", target) // far more than a pipe holds
		r, w, err := os.Pipe()
		must(t, errors.Join(err, r.Close()))
		var said strings.Builder
		closed := exec.Command("reel", "sub", "t", "s", target)
		closed.Stdout, closed.Stderr = w, &said
		if err := errors.Join(closed.Run(), w.Close()); err != nil || said.Len() > 0 || floorOf(t, target) != 3 {
			t.Fatalf("a closed pipe gave %v and %q, and left %d acked", err, &said, floorOf(t, target))
		}

		// A reader that has stalled does not keep it from ending.
		p = start(t, "sub", "t", "s", target)
		got := p.line() + "\n"
		p.signal(syscall.SIGTERM)
		p.expect(0)
		got += p.rest()
		if acked := floorOf(t, target); !strings.HasPrefix(got, numbered(3, acked)) {
			t.Fatalf("%d are acked, and %d bytes were written", acked, len(got))
		}
	})
}

func TestStatsWatchFollowsChanges(t *testing.T) {
	t.Parallel()
	_, addrs := serve(t, t.TempDir())
	target := "--server=" + addrs["listen"]
	watch := start(t, "stats", "--watch", "--interval", "20ms", target)
	watch.line()
	reel(t, "a\n", "pub", "t", target)
	for !strings.HasPrefix(watch.line(), `topic "t": 1 message`) {
	}
	watch.signal(syscall.SIGINT)
	watch.rest()
	watch.expect(0)
}
