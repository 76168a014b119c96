//go:build unix

package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/reel/reel/cmd/reel/internal/transcript"
)

// Any page is run that has a "console" block: see package transcript.
func TestTheManualsSessionsGoAsShown(t *testing.T) {
	t.Parallel()
	pages, err := filepath.Glob("../../docs/*.md")
	must(t, err)
	readme, err := filepath.Glob("../../README.md")
	must(t, err)
	for _, page := range append(pages, readme...) {
		text, err := os.ReadFile(page)
		if must(t, err); strings.Contains(string(text), "```console") {
			t.Run(filepath.Base(page), func(t *testing.T) {
				t.Parallel()
				transcript.Run(t, page)
			})
		}
	}
}

func eachCommand(cmd *cobra.Command, f func(*cobra.Command)) {
	f(cmd)
	for _, sub := range cmd.Commands() {
		eachCommand(sub, f)
	}
}

func TestTheManualNamesEveryCommandAndFlag(t *testing.T) {
	pages, err := filepath.Glob("../../docs/*.md")
	must(t, err)
	var manual string
	for _, page := range pages {
		text, err := os.ReadFile(page)
		must(t, err)
		manual += string(text)
	}
	eachCommand(new(app).rootCommand(), func(cmd *cobra.Command) {
		if !strings.Contains(manual, cmd.CommandPath()) {
			t.Errorf("no page names %q", cmd.CommandPath())
		}
		cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
			if !strings.Contains(manual, "--"+f.Name) {
				t.Errorf("no page names --%s of %q", f.Name, cmd.CommandPath())
			}
		})
	})
}

// The examples name servers and paths that are not the test's, so they go only
// as far as the checks of their usage.
func TestTheHelpsExamplesAreGoodUsage(t *testing.T) {
	var examples string
	eachCommand(new(app).rootCommand(), func(cmd *cobra.Command) {
		if examples += cmd.Example + "\n"; cmd.Example == "" && !cmd.HasSubCommands() {
			t.Errorf("%q has no example", cmd.CommandPath())
		}
	})
	split := exec.Command("sh", "-c", `exec 3>&1; reel() { (IFS='|'; echo "$*" >&3); }`+"\n"+examples)
	split.Dir = t.TempDir()
	calls, err := split.Output()
	must(t, err)
	for call := range strings.Lines(string(calls)) {
		a := new(app)
		root := a.rootCommand()
		eachCommand(root, func(cmd *cobra.Command) { cmd.RunE = func(*cobra.Command, []string) error { return nil } })
		a.finish(root)
		root.SetArgs(strings.Split(strings.TrimSpace(call), "|"))
		if err := root.Execute(); err != nil {
			t.Errorf("%s: %v", call, err)
		}
	}
}
