// Package promise keeps what a release has offered from being taken back.
//
// Each kind of promise is a listing with one fact to a line, such as a function's
// signature or a JSON field's type. Its baseline is a file in api/. A line may be
// added, but one that is gone, or has changed, fails the test.
package promise

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "rewrite the baselines in api/")

// Keep fails the test unless lines has every line of the baseline at path.
func Keep(t *testing.T, path string, lines []string) {
	t.Helper()
	lines = slices.Compact(slices.Sorted(slices.Values(lines)))
	if *update {
		if err := os.WriteFile(path, []byte(strings.Join(lines, "\n")+"\n"), 0o666); err != nil {
			t.Fatal(err)
		}
	}
	if err := Check(path, lines); err != nil {
		t.Errorf("%v\nThis breaks programs that were written against a release. If none has had it, run make lock.", err)
	}
}

// Check returns an error that shows each line of the file at path that is not
// among lines. A file that is missing or empty is an error too.
func Check(path string, lines []string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var gone []string
	for line := range strings.SplitSeq(strings.TrimSpace(string(text)), "\n") {
		line = strings.TrimSuffix(line, "\r")
		if !slices.Contains(lines, line) {
			gone = append(gone, line)
		}
	}
	if len(gone) > 0 {
		return fmt.Errorf("%s has lines that no longer hold:\n- %s", filepath.Base(path), strings.Join(gone, "\n- "))
	}
	return nil
}
