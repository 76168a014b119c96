// Package size reads and writes numbers of bytes as people do. It is apart from
// package human so that a broker does not link the library that it uses.
package size

import (
	"errors"
	"math"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/reel/reel/internal/human"
)

// Parse reads a number of bytes such as "4096", "64MiB" or "1.5 GB". K, M, G and
// T are powers of 1,000, and Ki, Mi, Gi and Ti of 1,024.
func Parse(s string) (int64, error) {
	s = strings.Join(strings.Fields(s), " ")
	number := strings.TrimRightFunc(s, func(r rune) bool { return r < '0' || r > '9' })
	if _, err := human.ParseCount(s); err != nil && strings.Contains(number, ",") {
		return 0, errors.New("the comma could mark thousands or a fraction: write 1500MB or 1.5GB")
	}
	n, err := humanize.ParseBytes(s)
	if err != nil || n > math.MaxInt64 || (number == s && strings.Contains(s, ".")) {
		return 0, errors.New("want a size such as 4096, 500MB or 2GiB")
	}
	return int64(n), nil
}

// Format writes n exactly and briefly, in a way that [Parse] reads.
func Format(n int64) string {
	for _, unit := range []struct {
		bytes int64
		name  string
	}{
		{1 << 40, "TiB"}, {1e12, "TB"}, {1 << 30, "GiB"}, {1e9, "GB"},
		{1 << 20, "MiB"}, {1e6, "MB"}, {1 << 10, "KiB"}, {1e3, "kB"},
	} {
		if n != 0 && n%unit.bytes == 0 {
			return strconv.FormatInt(n/unit.bytes, 10) + unit.name
		}
	}
	return strconv.FormatInt(n, 10) + "B"
}
