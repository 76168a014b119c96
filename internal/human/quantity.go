// Package human reads positions, times, durations and counts as people write them,
// for the command line and for HTTP alike. What could mean two things is refused,
// with a way to say each.
package human

import (
	"cmp"
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const day = 24 * time.Hour

var (
	durationTerm = regexp.MustCompile(`^(\d+(?:\.\d*)?|\.\d+) ?([A-Za-zµμ]+)(?:, | and | )?`)
	isoDuration  = regexp.MustCompile(`^P((?:[\d.]+[WD])*)(?:T((?:[\d.]+[HMS])+))?$`)
	grouped      = regexp.MustCompile(`^(?:\d+|\d{1,3}(?:,\d{3})+|\d+(?:_\d+)+)$`)

	errNoDuration = errors.New("want a duration such as 500ms, 15m, 1h30m or 7d")
)

// ParseDuration reads a length of time such as "1h30m", "7d", "90 seconds" or "PT15M".
// A day is 24 hours.
func ParseDuration(s string) (time.Duration, error) {
	s = collapseSpace(s)
	if m := isoDuration.FindStringSubmatch(s); m != nil {
		s = strings.ToLower(m[1] + m[2])
	}
	switch {
	case s == "0":
		return 0, nil
	case s == "":
		return 0, errNoDuration
	case grouped.MatchString(s):
		return 0, fmt.Errorf("it has no unit: write %[1]sms, %[1]ss, %[1]sm, %[1]sh or %[1]sd", s)
	}
	sum := new(big.Rat)
	for s != "" {
		m := durationTerm.FindStringSubmatch(s)
		if m == nil {
			return 0, errNoDuration
		}
		unit, err := durationUnit(m[2])
		if err != nil {
			return 0, err
		}
		n, _ := new(big.Rat).SetString(m[1]) // the pattern admits only decimals
		sum.Add(sum, n.Mul(n, big.NewRat(int64(unit), 1)))
		s = s[len(m[0]):]
	}
	ns := new(big.Int).Quo(sum.Num(), sum.Denom())
	if !ns.IsInt64() {
		return 0, errors.New("it is over the limit of 292 years")
	}
	return time.Duration(ns.Int64()), nil
}

func durationUnit(name string) (time.Duration, error) {
	if name == "M" {
		return 0, errors.New("the unit M could be minutes or months: write m for minutes, or give days, as in 30d")
	}
	switch strings.ToLower(name) {
	case "ns":
		return time.Nanosecond, nil
	case "us", "µs", "μs":
		return time.Microsecond, nil
	case "ms", "msec", "millisecond", "milliseconds":
		return time.Millisecond, nil
	case "s", "sec", "secs", "second", "seconds":
		return time.Second, nil
	case "m", "min", "mins", "minute", "minutes":
		return time.Minute, nil
	case "h", "hr", "hrs", "hour", "hours":
		return time.Hour, nil
	case "d", "day", "days":
		return day, nil
	case "w", "wk", "week", "weeks":
		return 7 * day, nil
	case "mo", "month", "months", "y", "yr", "year", "years":
		return 0, errors.New("months and years vary in length: give days, as in 30d or 365d")
	}
	return 0, errNoDuration
}

// FormatDuration writes d exactly and briefly, in a way that [ParseDuration] reads.
func FormatDuration(d time.Duration) string {
	var s string
	for _, unit := range []struct {
		length time.Duration
		name   string
	}{{day, "d"}, {time.Hour, "h"}, {time.Minute, "m"}} {
		if d >= unit.length {
			s += strconv.FormatInt(int64(d/unit.length), 10) + unit.name
			d %= unit.length
		}
	}
	if d != 0 {
		s += d.String()
	}
	return cmp.Or(s, "0s")
}

// ParseCount reads a whole number in decimal, such as "1000", "1,000" or "1_000".
func ParseCount(s string) (uint64, error) {
	s = collapseSpace(s)
	if !grouped.MatchString(s) {
		return 0, errors.New("want a whole number, 0 or more")
	}
	n, err := strconv.ParseUint(strings.NewReplacer(",", "", "_", "").Replace(s), 10, 64)
	if err != nil {
		return 0, errors.New("the number is too large")
	}
	return n, nil
}

// collapseSpace turns each run of white space into one plain space. Pasted times often
// hold no-break spaces.
func collapseSpace(s string) string { return strings.Join(strings.Fields(s), " ") }
