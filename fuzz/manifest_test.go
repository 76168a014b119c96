package fuzz_test

import (
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"testing"
	"unicode"

	"github.com/reel/reel/engine"
	"github.com/reel/reel/internal/env"
	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/internal/vfs/memfs"
)

// FuzzManifest checks that Open takes only a directory of a format that it knows,
// and leaves any other untouched.
func FuzzManifest(f *testing.F) {
	for _, text := range []string{`{"format":1}`, `{"format":1,"copy":true}`, `{"format":2}`, `{"format":1,"features":["\u001b"]}`, `[`} {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, manifest []byte) {
		disk := memfs.New()
		if err := vfs.WriteFile(disk, "/REEL", manifest); err != nil {
			t.Fatal(err)
		}
		var o engine.Options
		env.Set(&o, env.Env{FS: disk})
		e, err := engine.Open("/", o)
		if err == nil {
			var m struct{ Format int }
			if err := errors.Join(e.Close(), json.Unmarshal(manifest, &m)); err != nil || m.Format != 1 {
				t.Fatalf("opened format %d: %v", m.Format, err)
			}
			return
		}
		if !refused(t, err) || strings.ContainsFunc(err.Error(), unicode.IsControl) {
			t.Fatalf("got the error %q", err)
		}
		if names, err := disk.List("/"); err != nil || !slices.Equal(names, []string{"REEL"}) {
			t.Fatalf("a refused directory now holds %q (%v)", names, err)
		}
	})
}
