package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// onTerminal starts a command on a new terminal, whose other end it returns.
// Standard input is stdin, or the terminal if that is nil.
func onTerminal(t *testing.T, stdin io.Reader, args ...string) (*exec.Cmd, *bufio.ReadWriter) {
	t.Helper()
	user, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		t.Skip("there are no terminals here:", err)
	}
	t.Cleanup(func() { must(t, user.Close()) })
	n, err := unix.IoctlGetInt(int(user.Fd()), unix.TIOCGPTN)
	must(t, errors.Join(err, unix.IoctlSetPointerInt(int(user.Fd()), unix.TIOCSPTLCK, 0)))
	terminal, err := os.OpenFile(fmt.Sprint("/dev/pts/", n), os.O_RDWR|unix.O_NOCTTY, 0)
	must(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), waitTimeout)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, "reel", args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, terminal, terminal
	if stdin == nil {
		cmd.Stdin = terminal
	}
	must(t, errors.Join(cmd.Start(), terminal.Close()))
	return cmd, bufio.NewReadWriter(bufio.NewReader(user), bufio.NewWriter(user))
}

func awaitText(t *testing.T, screen io.ByteReader, want string) {
	t.Helper()
	var shown strings.Builder
	for !strings.HasSuffix(shown.String(), want) {
		c, err := screen.ReadByte()
		shown.WriteByte(c)
		if err != nil {
			t.Fatalf("the terminal shows %q, want %q", &shown, want)
		}
	}
}

func TestATerminalGetsProgressEscapesAndQuestions(t *testing.T) {
	t.Parallel()
	target := "--dir=" + t.TempDir()
	r, w := io.Pipe()
	pub, screen := onTerminal(t, r, "pub", "t", target)
	_, err := io.WriteString(w, "\x1b]0;title\a\xff\n")
	must(t, err)
	awaitText(t, screen, "1 stored, ")
	must(t, errors.Join(w.Close(), pub.Wait()))
	awaitText(t, screen, "\r\x1b[Kstored 1 message")

	for _, args := range [][]string{{"read", "t", target}, {"sub", "t", "s", "--count", "1", target}} {
		cmd, screen := onTerminal(t, nil, args...)
		awaitText(t, screen, `\x1b]0;title\a\xff`+"\r\n")
		must(t, cmd.Wait())
	}

	for _, answer := range []string{"", "y"} {
		cmd, screen := onTerminal(t, nil, "topic", "delete", "t", target)
		awaitText(t, screen, "[y/N] ")
		fmt.Fprintln(screen, answer)
		must(t, screen.Flush())
		err, deleted := cmd.Wait(), reel(t, "", "topic", "list", target) == ""
		if agreed := answer == "y"; (err == nil) != agreed || deleted != agreed {
			t.Errorf("the answer %q gave %v, and deleted is %v", answer, err, deleted)
		}
	}
}

func TestARecoveryShowsWhatMayBeLostBeforeItAsks(t *testing.T) {
	t.Parallel()
	_, server := loseHalfOfAPair(t)
	for _, answer := range []string{"", "y"} {
		cmd, screen := onTerminal(t, nil, "cluster", "recover", "--from", "a", server)
		awaitText(t, screen, "may be lost: messages from offset 3 on")
		awaitText(t, screen, "[y/N] ")
		fmt.Fprintln(screen, answer)
		must(t, screen.Flush())
		if answer == "y" {
			awaitText(t, screen, `recovered 1 partition from node "a"`)
			must(t, cmd.Wait())
		} else if cmd.Wait() == nil {
			t.Error("it succeeded without a yes")
		}
	}
	expectText(t, "the log", reel(t, "", "read", "t", server), numbered(0, 3))
}
