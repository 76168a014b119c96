// Dist builds the reel command for each platform, without cgo, and packs it with
// its licences. Run it from the root of the repository, as make dist does:
//
//	go run ./internal/dist [-o DIR] [OS/ARCH...]
//
// The version is the one that the go command derives from git.
package main

import (
	"bytes"
	"crypto/sha256"
	"debug/buildinfo"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

var platforms = []string{"linux/amd64", "linux/arm64", "darwin/amd64", "darwin/arm64", "windows/amd64"}

const command = "github.com/reel/reel/cmd/reel"

func main() {
	out := flag.String("o", "dist", "the directory for the archives")
	flag.Parse()
	wanted := platforms
	if flag.NArg() > 0 {
		wanted = flag.Args()
	}
	if err := release(*out, wanted); err != nil {
		log.Fatal(err)
	}
}

func release(out string, wanted []string) error {
	legalFiles, err := accompanyingFiles(".", wanted)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(out, 0o777); err != nil {
		return err
	}
	var sums bytes.Buffer
	for _, platform := range wanted {
		a, err := build(platform)
		if err != nil {
			return err
		}
		a.files = append(a.files, legalFiles...)
		name, data, err := a.pack()
		if err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(out, name), data, 0o666); err != nil {
			return err
		}
		fmt.Fprintf(&sums, "%x  %s\n", sha256.Sum256(data), name)
		fmt.Println(filepath.Join(out, name))
	}
	return os.WriteFile(filepath.Join(out, "SHA256SUMS"), sums.Bytes(), 0o666)
}

// build returns an archive that holds only the program.
func build(platform string) (archive, error) {
	dir, err := os.MkdirTemp("", "reel-dist")
	if err != nil {
		return archive{}, err
	}
	defer os.RemoveAll(dir) //nolint:errcheck // it is only scratch
	a, name := archive{platform: platform, time: time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)}, "reel"
	if a.forWindows() {
		name += ".exe"
	}
	path := filepath.Join(dir, name)
	if _, err := goFor(platform, "build", "-trimpath", "-buildvcs=auto", "-ldflags=-s -w", "-o", path, command); err != nil {
		return a, err
	}
	program, err := os.ReadFile(path)
	if err != nil {
		return a, err
	}
	info, err := buildinfo.Read(bytes.NewReader(program))
	if err != nil {
		return a, err
	}
	a.version, a.files = strings.Trim(info.Main.Version, "()"), []file{{name, 0o755, program}}
	for _, setting := range info.Settings {
		if setting.Key == "vcs.time" {
			a.time, err = time.Parse(time.RFC3339, setting.Value)
		}
	}
	return a, err
}

// goFor runs the go command for a platform, and returns its output.
func goFor(platform string, args ...string) (string, error) {
	system, arch, _ := strings.Cut(platform, "/")
	cmd := exec.Command("go", args...)
	cmd.Env, cmd.Stderr = append(os.Environ(), "CGO_ENABLED=0", "GOOS="+system, "GOARCH="+arch), os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("go %s for %q: %w", args[0], platform, err)
	}
	return string(out), nil
}
