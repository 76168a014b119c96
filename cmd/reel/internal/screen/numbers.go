package screen

import (
	"time"

	"github.com/dustin/go-humanize"
)

// Number returns n with commas between its thousands.
func Number[T ~int | ~int64 | ~uint64](n T) string { return humanize.Comma(int64(n)) }

// Count returns "1 message" or "2,000 messages".
func Count[T ~int | ~int64 | ~uint64](n T, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return Number(n) + " " + noun
}

// Bytes returns a rounded size, such as "1.5 MiB".
func Bytes(n int64) string { return humanize.IBytes(uint64(n)) }

// Rate returns how many of n there were in each second of d.
func Rate[T ~int | ~int64 | ~uint64](n T, d time.Duration) int64 {
	return int64(float64(n) / max(d, time.Microsecond).Seconds())
}

// Elapsed returns d to three digits.
func Elapsed(d time.Duration) string {
	unit := time.Duration(1)
	for d/unit >= 1000 {
		unit *= 10
	}
	return d.Round(unit).String()
}

// Time returns t in the local zone, with its offset, as a position can be written.
func Time(t time.Time) string { return t.Local().Format("2006-01-02T15:04:05.999Z07:00") }
