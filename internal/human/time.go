package human

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

var (
	unixTime = regexp.MustCompile(`^@(-?\d{1,18})(?:\.(\d{1,9}))?$`)
	basicISO = regexp.MustCompile(`^(\d{4})(\d\d)(\d\d)[Tt](\d\d)(\d\d)(\d\d)`)
	// The groups are hour, minute, second, fraction, half of the day, and a zone
	// that touches the time.
	clock = regexp.MustCompile(`(?i)(?:^| at | @ |[ T_:])(\d{1,2})` +
		`(?::(\d\d)(?::(\d\d)(?:[.,](\d{1,9}))?)?(?: ?([ap])\.?m\b\.?)?| ?([ap])\.?m\b\.?)(Z|[+-][\d:]+)?(?:[ ,\[]|$)`)
	ordinal = regexp.MustCompile(`^(\d{1,2})(?:st|nd|rd|th)$`)
	// These are suffixes to ignore. Go adds the first to the times that it prints, and
	// JavaScript the second.
	remark = regexp.MustCompile(` m=[+-][\d.]+$| \([^()]* [^()]*\)$`)

	errNoSuchDate = errors.New("there is no such date")
	errNoTime     = errors.New(`want a time such as 2024-01-31, "2024-01-31 15:04" or 2024-01-31T15:04:05Z`)
)

// ParseTime reads a date, a time of day or both, in the spellings of ISO 8601, mail,
// web servers, date(1) and everyday English; "now"; or Unix seconds after an
// "@". Unless s names a zone, it is in the zone of now.
func ParseTime(s string, now time.Time) (time.Time, error) { return parseTime(s, now, false) }

// parseTime is ParseTime. If the time is known to be in the past, it needs no year.
func parseTime(s string, now time.Time, past bool) (time.Time, error) {
	s = remark.ReplaceAllString(collapseSpace(s), "")
	if strings.EqualFold(s, "now") {
		return now, nil
	}
	if m := unixTime.FindStringSubmatch(s); m != nil {
		return fromUnix(m[1], m[2])
	}
	s = basicISO.ReplaceAllString(s, "$1-$2-${3}T$4:$5:$6")

	var sinceMidnight time.Duration
	m := clock.FindStringSubmatch(s)
	if m != nil {
		var err error
		sinceMidnight, err = timeOfDay(m[1], m[2], m[3], m[4], m[5]+m[6])
		if err != nil {
			return time.Time{}, err
		}
		s = strings.Replace(s, m[0], " "+m[7]+" ", 1)
	}
	var z zone
	var words []string
	for _, word := range strings.Fields(s) {
		if isZone, err := z.read(word); err != nil {
			return time.Time{}, err
		} else if !isZone {
			words = append(words, strings.FieldsFunc(strings.ToLower(word), isDateSeparator)...)
		}
	}
	if len(words) == 0 && m == nil {
		return time.Time{}, errNoTime
	}
	midnight, err := date(words, now.In(z.location(now.Location())), past)
	if err != nil {
		return time.Time{}, err
	}
	return z.instant(midnight.Add(sinceMidnight), now.Location())
}

func isDateSeparator(r rune) bool { return strings.ContainsRune("-/.,", r) }

func fromUnix(seconds, fraction string) (time.Time, error) {
	if fraction == "" && len(seconds) > 11 {
		cut := min(10, len(seconds)-3)
		return time.Time{}, fmt.Errorf("@ takes seconds, and this looks like a smaller unit: write @%s.%s", seconds[:cut], seconds[cut:])
	}
	ns := nanoseconds(fraction)
	if seconds[0] == '-' {
		ns = -ns
	}
	n, err := strconv.ParseInt(seconds, 10, 64)
	return time.Unix(n, int64(ns)), err
}

func timeOfDay(hour, minute, second, fraction, half string) (time.Duration, error) {
	h, m, s := number(hour), number(minute), number(second)
	if h > 23 || m > 59 || s > 59 || (half != "" && (h == 0 || h > 12)) {
		return 0, errors.New("there is no such time of day")
	}
	if half != "" {
		h %= 12
		if strings.EqualFold(half, "p") {
			h += 12
		}
	}
	return time.Duration((h*60+m)*60+s)*time.Second + nanoseconds(fraction), nil
}

// dateLayouts are the orders in which a date may be written, once its words have been
// separated by single spaces, its weekday dropped and its month cut to three letters.
var dateLayouts = []string{
	"2006 1 2", "1 2 2006", "2 1 2006",
	"2006 Jan 2", "2006 2 Jan", "Jan 2 2006", "2 Jan 2006", "Jan 2006 2", "2 2006 Jan",
}

// date returns the midnight, in UTC, of the day that words name. A day in the past
// that has no year is the latest such day up to today.
func date(words []string, now time.Time, past bool) (time.Time, error) {
	today := time.Date(now.Year(), now.Month(), now.Day(), 0, 0, 0, 0, time.UTC)
	switch strings.Join(words, " ") {
	case "", "today":
		return today, nil
	case "yesterday":
		return today.AddDate(0, 0, -1), nil
	}
	var parts []string
	var hasYear, namesMonth bool
	for _, word := range words {
		word = ordinal.ReplaceAllString(word, "$1")
		if nameIndex(months, word) >= 0 && !namesMonth {
			parts, namesMonth = append(parts, word[:3]), true
		} else if len(word) <= 4 && strings.Trim(word, "0123456789") == "" {
			parts, hasYear = append(parts, word), hasYear || len(word) == 4
		} else if nameIndex(weekdays, word) < 0 {
			return time.Time{}, errNoTime
		}
	}
	text, dayAndMonth := strings.Join(parts, " "), len(parts) == 2 && namesMonth && !hasYear
	switch {
	case len(parts) == 3 && hasYear:
		return calendarDay(text)
	case dayAndMonth && past:
		const longestWait = 8 // years, for a 29 February
		for back := range longestWait + 1 {
			if t, err := calendarDay(text + " " + strconv.Itoa(today.Year()-back)); err == nil && !t.After(today) {
				return t, nil
			}
		}
		return time.Time{}, errNoSuchDate
	case dayAndMonth || len(parts) == 3:
		return time.Time{}, errors.New("the year is missing or short: write it first and in full, as in 2024-01-31")
	}
	return time.Time{}, errNoTime
}

// calendarDay reads text by every layout, and refuses it if they disagree.
func calendarDay(text string) (time.Time, error) {
	var days []time.Time
	for _, layout := range dateLayouts {
		if t, err := time.Parse(layout, text); err == nil && !slices.ContainsFunc(days, t.Equal) {
			days = append(days, t)
		}
	}
	switch len(days) {
	case 0:
		return time.Time{}, errNoSuchDate
	case 1:
		return days[0], nil
	}
	const both = "2006-01-02 for 2 January"
	return time.Time{}, fmt.Errorf("the date is ambiguous: write %s, or %s", days[0].Format(both), days[1].Format(both))
}

var (
	months   = strings.Fields("january february march april may june july august september october november december")
	weekdays = strings.Fields("monday tuesday wednesday thursday friday saturday sunday")
)

// nameIndex finds a name by three or more of its first letters.
func nameIndex(names []string, word string) int {
	return slices.IndexFunc(names, func(name string) bool { return len(word) >= 3 && strings.HasPrefix(name, word) })
}

// number reads a few digits that a pattern has matched. None is zero.
func number(digits string) int {
	n, _ := strconv.Atoi(cmp.Or(digits, "0"))
	return n
}

func nanoseconds(fraction string) time.Duration {
	return time.Duration(number((fraction + "000000000")[:9]))
}
