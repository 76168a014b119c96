package fuzz_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"unicode"

	"github.com/reel/reel/wire"
)

func FuzzFilter(f *testing.F) {
	f.Add(`region = eu`, "region", []byte("eu"))
	f.Add(`not (a in (b, 'c d') or has "e\n") && f != g`, "a", []byte("c d"))
	f.Add(`a not in ("\xff`, "", []byte{0xff})
	f.Fuzz(func(t *testing.T, text, name string, value []byte) {
		headers := []wire.Header{{Key: name, Value: value}}
		// Quoting makes any name and value expressible.
		if exact := fmt.Sprintf("%q = %q", name, value); len(exact) <= 4096 {
			if filter, err := wire.ParseFilter(exact); err != nil || !filter.Match(headers) || filter.Match(nil) {
				t.Fatalf("%s does not select just its own header: %v", exact, err)
			}
		}

		filter, err := wire.ParseFilter(text)
		if err != nil {
			if !errors.Is(err, wire.ErrInvalid) || strings.ContainsFunc(err.Error(), unicode.IsControl) {
				t.Fatalf("%q gave the error %q", text, err)
			}
			return
		}
		if filter == nil || len(text) > 4000 || strings.Count(strings.ToLower(text), "not")+strings.Count(text, "(")+strings.Count(text, "!") > 30 {
			return // its opposite would be blank or past a limit
		}
		opposite, err := wire.ParseFilter("not (" + text + ")")
		if err != nil || opposite.Match(headers) == filter.Match(headers) {
			t.Fatalf("%q has no opposite: %v", text, err)
		}
	})
}
