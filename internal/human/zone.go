package human

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"
	"time"
)

var (
	zoneOffset       = regexp.MustCompile(`(?i)^(?:UTC|GMT)?([+-])(\d{1,2})(?::?([0-5]\d))?$`)
	zoneName         = regexp.MustCompile(`^[A-Z][A-Za-z]{1,}/[A-Za-z][\w/+-]+$`)
	zoneAbbreviation = regexp.MustCompile(`^[A-Z]{2,4}T$`)
)

// unambiguousZones has the hours east of UTC for abbreviations with one meaning. Those
// with several, such as BST, CST, IST and PST, are left out on purpose.
var unambiguousZones = map[string]int{
	"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3,
	"SAST": 2, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AWST": 8, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13,
	"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PDT": -7, "AKST": -9, "AKDT": -8, "HST": -10,
}

// zone is what a text says of its time zone. An offset outranks a name, which
// outranks an abbreviation, since programs print several together.
type zone struct {
	offset, named *time.Location
	abbreviation  string
}

// read takes in word if it names a zone, and reports whether it does.
func (z *zone) read(word string) (bool, error) {
	word = strings.Trim(word, "()[],")
	_, plain := unambiguousZones[strings.ToUpper(word)]
	switch m := zoneOffset.FindStringSubmatch(word); {
	case m != nil:
		if number(m[2]) > 14 {
			return false, fmt.Errorf("no zone is %s from UTC", word)
		}
		z.offset = time.FixedZone("", number(m[1]+"1")*(number(m[2])*60+number(m[3]))*60)
	case zoneName.MatchString(word):
		loc, err := time.LoadLocation(word)
		if err != nil {
			return false, fmt.Errorf("there is no zone called %s", word)
		}
		z.named = loc
	case plain:
		z.abbreviation = strings.ToUpper(word)
	case zoneAbbreviation.MatchString(word) && nameIndex(months, strings.ToLower(word)) < 0 && word != "SAT":
		z.abbreviation = word
	default:
		return false, nil
	}
	return true, nil
}

func (z *zone) location(local *time.Location) *time.Location {
	if hours, ok := unambiguousZones[z.abbreviation]; ok {
		local = time.FixedZone(z.abbreviation, hours*3600)
	}
	return cmp.Or(z.offset, z.named, local)
}

// instant returns the moment at which the zone's clocks show the date and time
// that wall has in UTC.
func (z *zone) instant(wall time.Time, local *time.Location) (time.Time, error) {
	loc := z.location(local)
	under := func(rulesAt time.Time) (t time.Time, shown bool) {
		name, east := rulesAt.In(loc).Zone()
		t = wall.Add(-time.Duration(east) * time.Second).In(time.FixedZone(name, east))
		_, actual := t.In(loc).Zone()
		// An abbreviation with several meanings is clear if it is the zone's own.
		return t, actual == east && (z.offset != nil || z.abbreviation == "" || z.abbreviation == name)
	}
	before, shownBefore := under(wall.Add(-day))
	after, shownAfter := under(wall.Add(day))
	const exact = "2006-01-02T15:04:05.999999999Z07:00"
	switch {
	case shownBefore && shownAfter && !before.Equal(after):
		return time.Time{}, fmt.Errorf("the clocks went back, and showed that time twice: write %s or %s", before.Format(exact), after.Format(exact))
	case shownBefore:
		return before, nil
	case shownAfter:
		return after, nil
	case z.abbreviation != "":
		return time.Time{}, fmt.Errorf("the zone %s is unknown or has several meanings: give an offset such as -06:00, or a name such as America/Chicago", z.abbreviation)
	}
	return time.Time{}, fmt.Errorf("the clocks went forward, and skipped that time: write %s or %s", before.Format(exact), after.Format(exact))
}
