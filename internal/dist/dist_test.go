package main

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "rewrite NOTICE")

const root = "../.."

func must[T any](v T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return v
	}
}

func TestNoticeCreditsWhatIsLinked(t *testing.T) {
	want := must(notice(must(linked(platforms))(t)))(t)
	if *update {
		if err := os.WriteFile(root+"/NOTICE", want, 0o666); err != nil {
			t.Fatal(err)
		}
	}
	if got := must(os.ReadFile(root + "/NOTICE"))(t); !bytes.Equal(got, want) {
		t.Errorf("NOTICE is out of date. Run make lock, to have it say:\n%s", want)
	}
}

func TestAnUnknownOrMissingLicenceIsRefused(t *testing.T) {
	for _, path := range []string{"/LICENSE", "/NOTICE"} {
		if _, err := notice([]dependency{{"example.com/m", map[string][]byte{path: []byte("All rights reserved.")}}}); err == nil {
			t.Errorf("a module with only %s was credited", path)
		}
	}
}

// With either, go install refuses a module that is named with a version.
func TestTheModuleHasNoReplaceOrExclude(t *testing.T) {
	for line := range strings.Lines(string(must(os.ReadFile(root + "/go.mod"))(t))) {
		if strings.HasPrefix(line, "replace") || strings.HasPrefix(line, "exclude") {
			t.Errorf("go.mod has %q", line)
		}
	}
}

func TestArchivesHoldTheProgramAndItsPapers(t *testing.T) {
	files := append(must(accompanyingFiles(root, platforms[:1]))(t), file{"reel", 0o755, []byte("program")})
	for _, words := range []string{"github.com/cockroachdb/pebble/v2: LICENSE", "prometheus/common: NOTICE", "The Go Authors"} {
		if !bytes.Contains(files[0].data, []byte(words)) {
			t.Errorf("%s lacks %q", files[0].name, words)
		}
	}
	for platform, want := range map[string]string{"darwin/arm64": "reel_v1.2.3_darwin_arm64.tar.gz", "windows/amd64": "reel_v1.2.3_windows_amd64.zip"} {
		name, data, err := archive{version: "v1.2.3", platform: platform, files: files}.pack()
		if err != nil || name != want {
			t.Fatalf("got %q, %v; want %q", name, err, want)
		}
		dir := strings.TrimSuffix(strings.TrimSuffix(name, ".zip"), ".tar.gz") + "/"
		got := list(t, name, data)
		for _, f := range files {
			if entry := fmt.Sprint(dir+f.name, f.mode, len(f.data)); !slices.Contains(got, entry) {
				t.Errorf("%s lacks %q: it has %q", name, entry, got)
			}
		}
	}
}

// list gives the name, the mode and the size of each file in an archive.
func list(t *testing.T, name string, data []byte) (entries []string) {
	if strings.HasSuffix(name, ".zip") {
		for _, f := range must(zip.NewReader(bytes.NewReader(data), int64(len(data))))(t).File {
			entries = append(entries, fmt.Sprint(f.Name, f.Mode(), f.UncompressedSize64))
		}
		return entries
	}
	for r := tar.NewReader(must(gzip.NewReader(bytes.NewReader(data)))(t)); ; {
		h, err := r.Next()
		if errors.Is(err, io.EOF) {
			return entries
		}
		entries = append(entries, fmt.Sprint(must(h, err)(t).Name, h.FileInfo().Mode(), h.Size))
	}
}
