package promise

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	. "github.com/reel/reel/internal/testing/brokertest"
)

const baselines = "../../../api/"

func TestOnlyAdditionsPass(t *testing.T) {
	path := filepath.Join(t.TempDir(), "baseline")
	Is(t, Check(path, []string{"a"}), os.ErrNotExist)
	for baseline, passes := range map[string]bool{"a\nb\n": true, "b\r\na\r\n": true, "b\n": true, "a\nc\n": false, "a b\n": false, "": false} {
		OK(t, os.WriteFile(path, []byte(baseline), 0o600))
		Equal(t, strings.TrimSpace(baseline)+" passes", Check(path, []string{"a", "b"}) == nil, passes)
	}
}
