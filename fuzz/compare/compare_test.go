package compare

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/reel/reel/wire"
)

var (
	onlySeed  = flag.Uint64("seed", 0, "run only this seed")
	seedCount = flag.Uint64("seeds", 0, "how many seeds to run")
)

const stepsPerSeed = 150

func TestEngineBrokerAndClusterAgree(t *testing.T) {
	first, last := uint64(1), uint64(4)
	switch {
	case *onlySeed != 0:
		first, last = *onlySeed, *onlySeed
	case *seedCount != 0:
		last = *seedCount
	case os.Getenv("REEL_SOAK") != "":
		last = 1000
	}
	for seed := first; seed <= last; seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) { compare(t, seed) })
	}
}

func compare(t *testing.T, seed uint64) {
	steps := generator{rand.New(rand.NewPCG(seed, 0))}.history(stepsPerSeed)
	embedded, single, cluster := run(t, startEmbedded, steps), run(t, startSingle, steps), run(t, startCluster, steps)
	var log strings.Builder
	for i, step := range steps {
		fmt.Fprintf(&log, "%3d %s\n", i, step.text)
		if single[i] != cluster[i] || embedded[i] != single[i] && !step.remoteOnly {
			t.Fatalf("they differ at step %d; replay with -seed %d\n%s\nengine:  %s\nbroker:  %s\ncluster: %s",
				i, seed, &log, embedded[i], single[i], cluster[i])
		}
		fmt.Fprintf(&log, "      %s\n", single[i])
	}
	t.Log("\n", &log)
}

// run returns what each step, and the deliveries that follow it, come to on a new deployment.
func run(t *testing.T, start func(*testing.T) deployment, steps []step) (outcomes []string) {
	synctest.Test(t, func(t *testing.T) {
		s := newSystem(t, start(t))
		defer s.detachAll()
		for _, step := range steps {
			result, err := step.run(s)
			if err != nil {
				result = kindOf(err)
			}
			outcomes = append(outcomes, result+s.receiveAll())
		}
	})
	return outcomes
}

var errorKinds = []error{
	wire.ErrClosed, wire.ErrStaleEpoch, wire.ErrOutOfRange, wire.ErrTooLarge, wire.ErrFull, wire.ErrBusy,
	wire.ErrConflict, wire.ErrNotFound, wire.ErrCorrupt, wire.ErrFailed, wire.ErrUnknownOutcome, wire.ErrInvalid,
	wire.ErrUnsupported, wire.ErrUnavailable, wire.ErrNotLeader, wire.ErrDenied,
}

// kindOf names the kinds that err matches. Its text is free to differ, unless it has no kind.
func kindOf(err error) string {
	var kinds []error
	for _, kind := range errorKinds {
		if errors.Is(err, kind) {
			kinds = append(kinds, kind)
		}
	}
	if kinds == nil {
		return "error: " + err.Error()
	}
	return fmt.Sprintf("error %q", kinds)
}
