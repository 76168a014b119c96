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
	clock = regexp.MustCompile(`(?i)(?:^| at |[ T_:])(\d{1,2})` +
		`(?::(\d\d)(?::(\d\d)(?:[.,](\d{1,9}))?)?(?: ?([ap])\.?m\b\.?)?| ?([ap])\.?m\b\.?)(Z|[+-][\d:]+)?(?:[ ,\[]|$)`)
	ordinal = regexp.MustCompile(`^(\d{1,2})(?:st|nd|rd|th)$`)
	// These are suffixes to ignore. Go adds the first to the times that it prints, and
	// JavaScript the second.
	remark = regexp.MustCompile(` m=[+-][\d.]+$| \([^()]* [^()]*\)$`)

	errNoTime = errors.New(`want a time such as 2024-01-31, "2024-01-31 15:04" or 2024-01-31T15:04:05Z`)
)

// ParseTime reads a date, a time of day or both, in the spellings of ISO 8601, mail,
// web servers, date(1) and everyday English; "now"; or Unix seconds after an
// "@". Unless s names a zone, it is in the zone of now.
func ParseTime(s string, now time.Time) (time.Time, error) {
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
	midnight, err := date(words, now.In(z.location(now.Location())))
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

// date returns the midnight, in UTC, of the day that words name.
func date(words []string, today time.Time) (time.Time, error) {
	y, m, d := today.Date()
	switch strings.Join(words, " ") {
	case "", "today":
		return time.Date(y, m, d, 0, 0, 0, 0, time.UTC), nil
	case "yesterday":
		return time.Date(y, m, d-1, 0, 0, 0, 0, time.UTC), nil
	}
	var numbers []string
	month := 0
	for _, word := range words {
		word = ordinal.ReplaceAllString(word, "$1")
		if i := nameIndex(months, word); i >= 0 && month == 0 {
			month = i + 1
		} else if len(word) <= 4 && strings.Trim(word, "0123456789") == "" {
			numbers = append(numbers, word)
		} else if nameIndex(weekdays, word) < 0 {
			return time.Time{}, errNoTime
		}
	}
	if n := len(numbers); (month == 0 && n != 3) || (month != 0 && n != 1 && n != 2) {
		return time.Time{}, errNoTime
	}
	yearAt := slices.IndexFunc(numbers, func(n string) bool { return len(n) == 4 })
	if yearAt < 0 {
		return time.Time{}, errors.New("the year is missing or short: write it first and in full, as in 2024-01-31")
	}
	y = number(numbers[yearAt])
	switch {
	case month != 0 && len(numbers) == 2:
		return calendarDay(y, month, number(numbers[1-yearAt]))
	case month == 0 && yearAt == 0:
		return calendarDay(y, number(numbers[1]), number(numbers[2]))
	case month == 0 && yearAt == 2:
		return eitherOrder(y, number(numbers[0]), number(numbers[1]))
	}
	return time.Time{}, errNoTime
}

// eitherOrder reads a day and a month that only their values can tell apart.
func eitherOrder(year, a, b int) (time.Time, error) {
	monthFirst, err1 := calendarDay(year, a, b)
	dayFirst, err2 := calendarDay(year, b, a)
	switch {
	case err1 != nil:
		return dayFirst, err2
	case err2 != nil || a == b:
		return monthFirst, nil
	}
	const both = "2006-01-02 for 2 January"
	return time.Time{}, fmt.Errorf("the date is ambiguous: write %s, or %s", monthFirst.Format(both), dayFirst.Format(both))
}

func calendarDay(year, month, day int) (time.Time, error) {
	t := time.Date(year, time.Month(month), day, 0, 0, 0, 0, time.UTC)
	if t.Month() != time.Month(month) || t.Day() != day {
		return time.Time{}, errors.New("there is no such date")
	}
	return t, nil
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
