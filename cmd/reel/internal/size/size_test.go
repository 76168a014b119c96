package size

import (
	"testing"

	"pgregory.net/rapid"
)

func TestSizes(t *testing.T) {
	for s, want := range map[string]int64{
		"0": 0, "4096": 4096, "1,048,576": 1 << 20, "64MiB": 64 << 20, "64mi": 64 << 20, "1.5 GB": 15e8, "10k": 1e4, "100B": 100,
	} {
		if got, err := Parse(s); err != nil || got != want {
			t.Errorf("Parse(%q) = %v, %v; want %v", s, got, err, want)
		}
	}
	for _, s := range []string{"", "1,5GB", "1,500GB", "1.000", "-1", "MB", "1 parsec", "9EiB"} {
		if got, err := Parse(s); err == nil {
			t.Errorf("Parse(%q) = %v; want an error", s, got)
		}
	}
}

func TestWhatIsPrintedReadsBack(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		n := rapid.Int64Range(0, 1<<12).Draw(t, "size") << rapid.IntRange(0, 40).Draw(t, "shift")
		if got, err := Parse(Format(n)); err != nil || got != n {
			t.Errorf("Parse(%q) = %d, %v; want %d", Format(n), got, err, n)
		}
	})
}
