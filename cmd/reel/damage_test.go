//go:build unix

package main

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/reel/reel/client"
	bt "github.com/reel/reel/internal/testing/brokertest"
)

// Each subtest is a cluster, and is named for its seed. The seed fixes each round's
// node, moment and kind of damage. Which files there are to choose from depends on timing.
func TestADamagedNodeHealsAndNothingIsLost(t *testing.T) {
	t.Parallel()
	clusters, rounds := 1, 3
	if os.Getenv("REEL_SOAK") != "" {
		clusters, rounds = 10, 20
	}
	for seed := range uint64(clusters) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			c := newRealCluster(t)
			c.flags = []string{"--lease", "500ms", "--scrub-interval", "300ms", "--scrub-rate", "64MiB"}
			c.bootstrap("a", "b", "c")
			load := startLoad(t, c, seed)
			load.awaitProgress(t)
			c.awaitWhole(load.operator)
			for i := range uint64(rounds) {
				rng := rand.New(rand.NewPCG(seed, i))
				r := damageRound{t: t, cluster: c, load: load, rng: rng, node: pick(rng, c.names)}
				began := time.Now()
				r.run()
				t.Logf("round %d took %v", i, time.Since(began).Round(time.Millisecond))
			}
			load.finish(t)
		})
	}
}

func pick[T any](rng *rand.Rand, from []T) T { return from[rng.IntN(len(from))] }

// damageRound damages one node, and does for it no more than the manual asks of an operator.
type damageRound struct {
	t       *testing.T
	cluster *realCluster
	load    *clusterLoad
	rng     *rand.Rand
	node    string
}

// wholeDirectory is the path of damage that leaves no file.
const wholeDirectory = "."

func (r *damageRound) run() {
	c, stop := r.cluster, pick(r.rng, []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM})
	var path string
	if running := r.rng.IntN(3) == 0; running {
		path = r.damage("while it runs")
		if path != wholeDirectory && path != "REEL" {
			r.awaitHealed()
		}
		// Some files are read only at a start, so their damage would wait for a later
		// round, and be a second fault beside that round's.
		c.signal(r.node, syscall.SIGKILL)
	} else {
		c.signal(r.node, stop)
		path = r.damage(fmt.Sprintf("after signal %d", stop))
	}

	if path != wholeDirectory {
		if err := c.tryStart(r.node); err == nil {
			r.awaitHealed()
			return
		} else if path != "REEL" {
			r.t.Fatal(err)
		}
	}
	c.emptyDirectory(r.node)
	c.replace(r.node)
	c.start(r.node)
	r.awaitHealed()
}

// awaitHealed waits until the node has been through a whole scrub that began after the
// call, the cluster is whole, and the load has gone on.
func (r *damageRound) awaitHealed() {
	r.t.Helper()
	var from int64
	bt.Eventually(r.t, func() error {
		if r.t.Failed() {
			r.t.FailNow()
		}
		s, err := r.cluster.whole(r.load.operator)
		i := slices.IndexFunc(s.Nodes, func(n client.NodeStatus) bool { return n.Name == r.node })
		if i < 0 {
			return err
		}
		scrubbed := s.Nodes[i].Repairs.ScrubbedBytes
		if from == 0 {
			from = scrubbed
		}
		// A scrub that was under way may have read all but the damage, so it takes two.
		if want := 2 * r.scrubBytes(); err == nil && scrubbed-from < want {
			return fmt.Errorf("node %s has scrubbed %d bytes of %d", r.node, scrubbed-from, want)
		}
		return err
	})
	r.load.awaitProgress(r.t)
}

// scrubBytes is the most that one scrub reads.
func (r *damageRound) scrubBytes() (n int64) {
	dir := os.DirFS(r.cluster.dirs[r.node])
	for _, pattern := range []string{"topics/*/*.log", "state/*"} {
		for _, path := range bt.Must(fs.Glob(dir, pattern))(r.t) {
			if info, err := fs.Stat(dir, path); err == nil { // the node may have removed it
				n += info.Size()
			}
		}
	}
	return n
}

// damage returns the path that it has damaged, within the node's directory.
func (r *damageRound) damage(when string) string {
	if r.rng.IntN(12) == 0 {
		r.logf("node %s, %s: the whole directory is lost", r.node, when)
		r.cluster.emptyDirectory(r.node)
		return wholeDirectory
	}
	for {
		path := r.pickFile()
		how, err := damageFile(r.rng, filepath.Join(r.cluster.dirs[r.node], path))
		if errors.Is(err, fs.ErrNotExist) {
			continue // the node has just removed it
		}
		must(r.t, err)
		r.logf("node %s, %s: %s %s", r.node, when, path, how)
		return path
	}
}

// logf writes to the nodes' log too, which shows what came of the damage.
func (r *damageRound) logf(format string, args ...any) {
	r.t.Logf(format, args...)
	fmt.Fprintf(&r.cluster.log, "== "+format+"\n", args...)
}

// fileNumber is what differs between the paths of files of one kind.
var fileNumber = regexp.MustCompile(`[0-9a-f]{6}[0-9a-f-]*`)

// pickFile picks a kind of file first, since old segments far outnumber all the rest. Of
// the files of that kind in one directory, it favours the newest, which is being written.
func (r *damageRound) pickFile() string {
	byKind := map[string][]string{}
	must(r.t, fs.WalkDir(os.DirFS(r.cluster.dirs[r.node]), ".", func(path string, d fs.DirEntry, err error) error {
		switch {
		case errors.Is(err, fs.ErrNotExist): // the node has just removed it
		case err != nil:
			return err
		case path == "damaged":
			return fs.SkipDir
		case !d.IsDir():
			kind := fileNumber.ReplaceAllString(path, "N")
			byKind[kind] = append(byKind[kind], path)
		}
		return nil
	}))
	kind := pick(r.rng, slices.Sorted(maps.Keys(byKind)))
	if r.rng.IntN(3) == 0 {
		kind = "topics/N/N.log" // which is most of a real disk
	}
	path := pick(r.rng, byKind[kind])
	if r.rng.IntN(2) == 0 {
		for _, other := range byKind[kind] {
			if filepath.Dir(other) == filepath.Dir(path) {
				path = max(path, other)
			}
		}
	}
	return path
}

// damageFile changes a file in place, as a disk would, and says how.
func damageFile(rng *rand.Rand, path string) (how string, err error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	// Space that was allocated and never written is not worth damaging.
	size := len(strings.TrimRight(string(content), "\x00"))
	kind := rng.IntN(6)
	if kind == 0 || size == 0 {
		return "is deleted", os.Remove(path)
	}
	at := rng.IntN(size)
	if rng.IntN(4) == 0 {
		at = size - 1 - rng.IntN(min(size, 200)) // in what was written last
	}
	var with []byte
	switch kind {
	case 1:
		return fmt.Sprintf("is cut from %d bytes to %d", size, at), os.Truncate(path, int64(at))
	case 2:
		return "is cut to nothing", os.Truncate(path, 0)
	case 3:
		at = pick(rng, []int{0, at})
		with = make([]byte, min(size-at, pick(rng, []int{512, 4096, size})))
		how = "zeroed"
	default:
		with = content[at:min(size, at+pick(rng, []int{1, 1, 64}))]
		for i := range with {
			with[i] ^= byte(1 + rng.IntN(255))
		}
		how = "changed"
	}
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return "", err
	}
	_, err = f.WriteAt(with, int64(at))
	return fmt.Sprintf("has %d of its %d bytes %s, from byte %d", len(with), size, how, at), errors.Join(err, f.Close())
}
