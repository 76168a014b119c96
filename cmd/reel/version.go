package main

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/reel/reel/cmd/reel/internal/screen"
	"github.com/reel/reel/wire"
)

// version can be set with -ldflags "-X main.version=v1.2.3". By default it is the
// one that the go command records.
var version string

type versionInfo struct {
	Version  string          `json:"version"`
	Commit   string          `json:"commit,omitzero"`
	Go       string          `json:"go"`
	Platform string          `json:"platform"`
	Features wire.FeatureSet `json:"features"`
}

func buildVersion() versionInfo {
	v := versionInfo{Version: version, Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH, Features: wire.Features()}
	if build, ok := debug.ReadBuildInfo(); ok {
		v.Version = cmp.Or(v.Version, build.Main.Version)
		for _, setting := range build.Settings {
			if setting.Key == "vcs.revision" {
				v.Commit = setting.Value
			}
		}
	}
	v.Version = cmp.Or(v.Version, "(devel)")
	return v
}

func (v versionInfo) String() string {
	return fmt.Sprintf("%s (%s%s, %s)", v.Version, screen.If(v.Commit != "", fmt.Sprintf("commit %.12s, ", v.Commit)), v.Go, v.Platform)
}

func (a *app) versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print the version, and with --json the protocol's features",
		Example: "reel version --json",
		RunE: func(*cobra.Command, []string) error {
			v := buildVersion()
			return show(a, "reel version "+v.String(), v)
		},
	}
}
