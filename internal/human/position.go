package human

import (
	"errors"
	"regexp"
	"strings"
	"time"

	"github.com/reel/reel/wire"
)

// beforeNow matches what may come before an age.
var beforeNow = regexp.MustCompile(`(?i)^(?:now ?)?-`)

// ParsePosition reads "earliest", "latest", an offset, an age such as "15m", "now-15m" or
// "2 days ago", or whatever [ParseTime] does. A date with no year, as syslog writes it, is
// the latest such day up to today.
func ParsePosition(s string, now time.Time) (wire.Position, error) {
	s = collapseSpace(s)
	switch {
	case strings.EqualFold(s, "earliest"):
		return wire.Earliest(), nil
	case strings.EqualFold(s, "latest"):
		return wire.Latest(), nil
	case grouped.MatchString(s):
		n, err := ParseCount(s)
		return wire.AtOffset(wire.Offset(n)), err
	case strings.HasPrefix(s, "-") && grouped.MatchString(s[1:]):
		return wire.Position{}, errors.New("an offset cannot be negative: write latest for the end, or an age such as 15m")
	}
	age, err := ParseDuration(beforeNow.ReplaceAllString(strings.TrimSuffix(s, " ago"), ""))
	if err == nil {
		return wire.AtTime(now.Add(-age)), nil
	} else if !errors.Is(err, errNoDuration) {
		return wire.Position{}, err
	}
	t, err := parseTime(s, now, true)
	if errors.Is(err, errNoTime) {
		err = errors.New(`want earliest, latest, an offset, an age such as 15m, or a time such as "2024-01-31 15:04"`)
	}
	return wire.AtTime(t), err
}

// ParseRange reads one offset, or the first and the last of several, as in "100-499".
// That is how errors and reports print a range.
func ParseRange(s string) (wire.Range, error) {
	from, to, several := strings.Cut(s, "-")
	if !several {
		to = from
	}
	first, err1 := ParseCount(from)
	last, err2 := ParseCount(to)
	if err1 != nil || err2 != nil || last < first || wire.Offset(last) == wire.UnknownOffset {
		return wire.Range{}, errors.New("want an offset, or the first and the last of several, as in 100-499")
	}
	return wire.Range{First: wire.Offset(first), End: wire.Offset(last + 1)}, nil
}
