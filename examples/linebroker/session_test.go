package main

import (
	"bufio"
	"fmt"
	"net"
	"strings"
	"testing"
)

// runScript runs a script against a new broker. Each line names a client, and has what
// it says (>), what it must hear next (<), or that it hangs up (.).
func runScript(t *testing.T, script string) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	dir, ended := t.TempDir(), make(chan error)
	go func() { ended <- serve(t.Context(), dir, l) }()
	t.Cleanup(func() {
		if err := <-ended; err != nil {
			t.Error(err)
		}
	})
	conns, readers := make(map[byte]net.Conn), make(map[byte]*bufio.Scanner)
	for line := range strings.Lines(strings.TrimSpace(script)) {
		line = strings.TrimSpace(line)
		who, text := line[0], strings.TrimSpace(line[2:])
		if conns[who] == nil {
			conns[who], err = net.Dial("tcp", l.Addr().String())
			if err != nil {
				t.Fatal(err)
			}
			readers[who] = bufio.NewScanner(conns[who])
		}
		switch r := readers[who]; line[1] {
		case '>':
			_, err = fmt.Fprintln(conns[who], text)
		case '.':
			err = conns[who].Close()
		default:
			if !r.Scan() || r.Text() != text {
				err = fmt.Errorf("heard %q", r.Text())
			}
		}
		if err != nil {
			t.Fatalf("%s: %v", line, err)
		}
	}
}

func TestSeekReplaysAndRefusesOldAcks(t *testing.T) {
	runScript(t, `
		p> PUB orders green tea
		p< STORED 0
		a> SUB orders billing
		a< SUBSCRIBED
		a< MSG 1 0 "green tea"
		a> SEEK earliest
		a< RESET 2 0
		a< MSG 2 0 "green tea"
		a> CONFIRM 2
		a< SOUGHT 2
		a> ACK 1 0
		a< ERROR "stale epoch: 1, and the subscription is in epoch 2"`)
}

func TestWhatALostClientHeldGoesToTheNext(t *testing.T) {
	runScript(t, `
		a> SUB orders billing
		a< SUBSCRIBED
		p> PUB orders tea
		p> PUB orders cake
		a< MSG 1 0 "tea"
		a< MSG 1 1 "cake"
		a> ACK 1 0
		a.
		b> SUB orders billing
		b< SUBSCRIBED
		b< MSG 1 1 "cake"`)
}

func TestBadLinesGetErrorsAndTheConnectionStays(t *testing.T) {
	runScript(t, `
		a> ACK 1 0
		a< ERROR "want PUB, or one SUB and then ACK, SEEK or CONFIRM"
		a> SUB orders billing
		a< SUBSCRIBED
		a> ACK one
		a< ERROR "expected integer"
		a> PUB other tea
		a< STORED 0`)
}
