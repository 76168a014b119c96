package fuzz_test

import (
	"errors"
	"strings"
	"testing"
	"unicode"

	"github.com/reel/reel/wire"
)

func FuzzPositionText(f *testing.F) {
	for _, text := range []string{
		"earliest", "latest", "18446744073709551615", "2024-02-29T23:59:59.123456789+05:30", "0000-01-01T00:00:00+01:00", "-1",
	} {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		var p, again wire.Position
		if err := p.UnmarshalText(text); err != nil {
			if !errors.Is(err, wire.ErrInvalid) || strings.ContainsFunc(err.Error(), unicode.IsControl) {
				t.Fatalf("%q gave the error %q", text, err)
			}
			return
		}
		// A zone can put a time outside the years that the form has, and it is then held to them.
		at, _ := p.Time()
		exact := at.Year() >= 0 && at.Year() <= 9999
		if err := again.UnmarshalText([]byte(p.String())); err != nil || again.String() != p.String() || exact && again != p {
			t.Fatalf("%q reads as %v, and that as %v (%v)", text, p, again, err)
		}
	})
}
