//go:build unix

package main

import (
	"encoding/json"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/reel/reel/client"
	bt "github.com/reel/reel/internal/testing/brokertest"
)

func expectWithin(t *testing.T, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(got, part) {
			t.Fatalf("got\n%s\nwant in it\n%s", got, part)
		}
	}
}

// awaitStatus repeats "reel cluster status" until it prints text.
func awaitStatus(t *testing.T, server, text string) {
	t.Helper()
	bt.Eventually(t, func() error {
		if got := reel(t, "", "cluster", "status", server); !strings.Contains(got, text) {
			return fmt.Errorf("the status lacks %q:\n%s", text, got)
		}
		return nil
	})
}

// loseHalfOfAPair returns a cluster in which topic t has three messages, on node a and
// on node b, whose disk is lost. So t has no majority, and the metadata has one.
func loseHalfOfAPair(t *testing.T) (c *realCluster, server string) {
	c = newRealCluster(t)
	c.bootstrap("a", "b", "c")
	server = "--server=" + c.public["c"]
	reel(t, "", "topic", "create", "t", "--replicas", "2", "--on", "a,b", server)
	reel(t, numbered(0, 3), "pub", "t", server)
	expectFailure(t, "majority", "cluster", "recover", "t", "--partition", "0", "--from", "a", server)
	expectFailure(t, `node "b"`, "cluster", "replace", "b", server)
	c.signal("b", syscall.SIGKILL)
	c.emptyDirectory("b")
	awaitStatus(t, server, "1 replica on node \"b\": down\n  topic \"t\", partition 0\n  reason: ")
	awaitStatus(t, server, "1 without a leader")
	return c, server
}

func TestOnePartitionIsRecoveredFromTheCommandLine(t *testing.T) {
	t.Parallel()
	c, server := loseHalfOfAPair(t)
	command := []string{"cluster", "recover", "t", "--partition", "0", "--from", "a", server}
	var dry client.Recovery
	must(t, json.Unmarshal([]byte(reel(t, "", append(command, "--dry-run", "--json")...)), &dry))
	bt.Equal(t, "the partitions", len(dry.Partitions), 1)
	bt.Equal(t, "what is kept", dry.Partitions[0].Kept, client.Range{End: 3})
	awaitStatus(t, server, "1 without a leader")

	expectWithin(t, reel(t, "", command...), "kept: offsets 0-2", "may be lost: messages from offset 3 on", `given up: the copy on node "b"`)
	c.replace("b")
	c.start("b")
	c.awaitWhole(c.dial("operator", client.Options{}))
	reel(t, numbered(3, 5), "pub", "t", server)
	expectText(t, "the log", reel(t, "", "read", "t", server), numbered(0, 5))
}

func TestAClusterThatLosesTwoOfThreeDisksIsRecoveredFromTheCommandLine(t *testing.T) {
	t.Parallel()
	c := newRealCluster(t)
	c.bootstrap("a", "b", "c")
	server := "--server=" + c.public["a"]
	reel(t, "", "topic", "create", "t", "--on", "a", server)
	reel(t, numbered(0, 3), "pub", "t", server)
	reel(t, "", "sub", "t", "s", "--count", "2", server)
	for _, name := range []string{"b", "c"} {
		c.signal(name, syscall.SIGKILL)
		c.emptyDirectory(name)
	}
	awaitStatus(t, server, "NO QUORUM")

	command := []string{"cluster", "recover", "--from", "a", server}
	expectWithin(t, notices(t, append(command, "--dry-run")...), "would recover the metadata and 1 partition")
	awaitStatus(t, server, "NO QUORUM")
	expectWithin(t, reel(t, "", command...), `given up: node "b" and node "c"`, "kept: offsets 0-2", `subscription "s" goes on in epoch`)
	c.start("b")
	c.start("c")
	c.awaitWhole(c.dial("operator", client.Options{}))

	// The refilled nodes alone are a majority that has everything.
	c.signal("a", syscall.SIGKILL)
	server = "--server=" + c.public["b"]
	reel(t, numbered(3, 5), "pub", "t", server)
	expectText(t, "what is unacked", reel(t, "", "sub", "t", "s", "--count", "3", server), numbered(2, 5))
}
