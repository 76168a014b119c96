//go:build unix

package main

import (
	"encoding/json"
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
	if must(t, err); len(files) == 0 {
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
		if p.expect(exitFailure); !strings.Contains(p.stderr.String(), `subscription "s"`) {
			t.Errorf("it did not name the subscription in the way: %v", &p.stderr)
		}
		expectText(t, "read", reel(t, "", "read", "t", target), numbered(0, int(result.Stored)))
	})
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
		if pub.expect(exitFailure); !strings.Contains(pub.stderr.String(), "stored 3 messages") {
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

func TestSubAcksNoMoreThanItWrote(t *testing.T) {
	const messages = 20_000 // far more than a pipe holds
	onBoth(t, func(t *testing.T, target string) {
		reel(t, numbered(0, messages), "pub", "t", target)

		// With a reader that keeps up, an interrupt acks exactly what was written.
		p := start(t, "sub", "t", "s", target)
		got := p.line() + "\n"
		p.signal(syscall.SIGINT)
		got += p.rest()
		p.expect(0)
		acked := floorOf(t, target)
		if !strings.HasPrefix(got, numbered(0, acked)) || acked == 0 {
			t.Fatalf("%d are acked, and %d bytes were written", acked, len(got))
		}

		// One that has stalled does not keep it from ending.
		p = start(t, "sub", "t", "s", target)
		got = p.line() + "\n"
		p.signal(syscall.SIGTERM)
		p.expect(0)
		got += p.rest()
		before := acked
		if acked = floorOf(t, target); !strings.HasPrefix(got, numbered(before, acked)) {
			t.Fatalf("%d more are acked, and %d bytes were written", acked-before, len(got))
		}

		// A closed pipe ends it quietly.
		p = start(t, "sub", "t", "s", target)
		must(t, p.pipe.Close())
		p.expect(0)
		if after := floorOf(t, target); after == messages || p.stderr.String() != "" {
			t.Fatalf("%d are acked after a closed pipe, and it said %q", after, &p.stderr)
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

func TestATerminalGetsEscapes(t *testing.T) {
	var screen strings.Builder
	out := output{app: &app{stdout: &screen}, terminal: true}
	out.add(&wire.Message{Record: wire.Record{Value: []byte("\x1b[2Ja\nb")}})
	must(t, out.flush(t.Context()))
	expectText(t, "output", screen.String(), `\x1b[2Ja\nb`+"\n")
}
