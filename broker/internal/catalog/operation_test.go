package catalog

import (
	"slices"
	"testing"

	"github.com/reel/reel/broker/internal/auth"
	"github.com/reel/reel/wire"
)

func TestEachOperationHasARightAndAWellFormedStep(t *testing.T) {
	names := []string{readTemplate.name, applyTemplate.name}
	for op, row := range operations {
		if (row.right == 0) != (row.scope == noTopics) {
			t.Errorf("%s has right %q in scope %d", op, row.right, row.scope)
		}
		s := row.step
		if s.name == "" && s.onTopic == nil && s.onSubscription == nil {
			continue
		}
		if s.name == "" || slices.Contains(names, s.name) || (s.onTopic == nil) == (s.onSubscription == nil) {
			t.Errorf("the step %q of %s needs a name of its own, and exactly one function", s.name, op)
		}
		names = append(names, s.name)
	}
}

// Nodes of different releases send each other these names.
func TestStepsKeepTheirNamesAndWhetherTheyMayBeRepeated(t *testing.T) {
	for repeatable, names := range map[bool][]string{
		false: {"seek", "redrive", "promote", "delete"},
		true: {
			"topic-stats", "configure-topic", "template", "imitate", "list", "subscribe", "configure",
			"pause", "resume", "stats", "describe", "history", "skip", "set-lane", "retire",
		},
	} {
		for _, name := range names {
			r := Request{Op: name}
			if _, known := steps[name]; !known || r.Repeatable() != repeatable {
				t.Errorf("step %q: known=%t, repeatable=%t", name, known, r.Repeatable())
			}
		}
	}
	if r := (Request{Op: "seek", Seek: wire.SeekOptions{DryRun: true}}); !r.Repeatable() {
		t.Error("a dry run is not repeatable")
	}
}

func TestAuthorizeGoesByTheOperationsScope(t *testing.T) {
	const secret = "0123456789abcdef"
	who := must(must(auth.Parse([]byte("owner " + secret + " admin:mine consume:shared"))).Authenticate(secret))
	check(t, Authorize(who, wire.OpPause, "mine"))
	check(t, Authorize(who, wire.OpSeek, "shared"))
	check(t, Authorize(who, wire.OpListTopics, ""))
	wantError(t, Authorize(who, wire.OpPause, "shared"), wire.ErrDenied)
	wantError(t, Authorize(who, wire.OpSeek, "other"), wire.ErrDenied)
	wantError(t, Authorize(who, wire.OpBackup, "mine"), wire.ErrDenied)
	wantError(t, Authorize(auth.Anyone(), "teleport", "mine"), wire.ErrUnsupported)
}
