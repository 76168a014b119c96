package state

import (
	"bytes"
	"errors"
	"testing"

	"github.com/reel/reel/wire"
)

const encodedChange = "\x01\x01k\x02vv" + "\x02\x01d" + "\x03\x00\x01z"

func TestChangeEncodingIsStable(t *testing.T) {
	var c Change
	c.set([]byte("k"), []byte("vv"))
	c.delete([]byte("d"))
	c.deleteRange(nil, []byte("z"))
	if string(c.Bytes()) != encodedChange {
		t.Fatalf("got %q", c.Bytes())
	}
	c.Reset()
	if !c.Empty() {
		t.Fatal("Reset left mutations")
	}
}

func TestAChangeParsesOnlyAtTheEndOfAMutation(t *testing.T) {
	for n := range len(encodedChange) + 1 {
		err := new(Change).Append([]byte(encodedChange[:n]))
		if whole := n == 0 || n == 6 || n == 9 || n == 13; whole != (err == nil) {
			t.Errorf("%d bytes gave %v", n, err)
		}
	}
}

func FuzzChange(f *testing.F) {
	f.Add([]byte(encodedChange))
	f.Add([]byte("\x01\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"))
	f.Add([]byte("\x04\x00"))
	f.Fuzz(func(t *testing.T, b []byte) {
		var c Change
		if err := c.Append(b); err != nil {
			if !errors.Is(err, wire.ErrCorrupt) {
				t.Fatal(err)
			}
			return
		}
		if _, err := c.toBatch([]byte("p")); err != nil || !bytes.Equal(c.Bytes(), b) {
			t.Fatalf("a parsed change encodes as %q and applies with %v", c.Bytes(), err)
		}
	})
}
