package human

import (
	"strings"
	"testing"
	"time"
	_ "time/tzdata" // as the command does

	"pgregory.net/rapid"

	"github.com/reel/reel/wire"
)

// chicago returns noon on 10 July 2024, there.
func chicago(t testing.TB) time.Time {
	loc, err := time.LoadLocation("America/Chicago")
	if err != nil {
		t.Fatal(err)
	}
	return time.Date(2024, 7, 10, 12, 0, 0, 0, loc)
}

func TestPositionsTakeTheUsualSpellings(t *testing.T) {
	for want, spellings := range map[string][]string{
		"earliest":             {"earliest", " Earliest "},
		"latest":               {"latest", "LATEST"},
		"1234567":              {"1234567", "1,234,567", "1_234_567", "01234567"},
		"20240131":             {"20240131"},
		"2024-07-10T17:00:00Z": {"now", "12:00", "12pm", "today 12:00", "17:00Z", "17:00 utc", "0s"},
		"2024-07-10T16:45:00Z": {"15m", "now-15m", "now - 15m", "NOW-15m", "15m ago", "-15m", "15 minutes ago", "PT15M", "0.25h"},
		"2024-07-09T05:00:00Z": {"yesterday", "yesterday at 12am", "1d12h"},
		"2024-01-31T06:00:00Z": {
			"2024-01-31", "2024/1/31", "2024.01.31", "31/01/2024", "1/31/2024", "31.01.2024", "31 Jan 2024", "31-JAN-2024",
			"January 31st, 2024", "Wed, Jan. 31, 2024", "2024-Jan-31",
		},
		"2023-12-27T16:00:00Z": {"Dec 27 10:00:00", "27 Dec 10:00", "Dec 27, 2023 @ 10:00:00.000"},
		"2024-07-10T15:00:00Z": {"Jul 10 10:00:00"},
		"2024-02-29T06:00:00Z": {"Feb 29"},
		"2024-02-02T06:00:00Z": {"02/02/2024"},
		"2024-10-05T05:00:00Z": {"SAT 5 OCT 2024"},
		"2024-01-31T21:04:05Z": {
			"2024-01-31T21:04:05Z", "2024-01-31t21:04:05z", "2024-01-31 15:04:05", "2024-01-31T22:04:05+01:00", "2024-01-31 22:04:05+01",
			"2024-02-01 02:34:05 +0530", "20240131T210405Z", "@1706735045", "Wed, 31 Jan 2024 21:04:05 GMT",
			"Wed Jan 31 15:04:05 CST 2024", "Wed Jan 31 03:04:05 PM CST 2024", "31/Jan/2024:14:04:05 -0700",
			"Jan 31, 2024, 3:04:05\u202fPM", "January 31, 2024 at 3:04:05 p.m.", "2024-01-31 22:04:05 Europe/Berlin", "2024-01-31 22:04:05 CET",
			"2024-02-01 05:04:05 +0800 CST m=+0.0001", "2024-01-31 23:04:05 UTC+2", "2024-01-31T22:04:05+01:00[Europe/Paris]",
			"Wed Jan 31 2024 22:04:05 GMT+0100 (Central European Standard Time)",
		},
		"2024-01-31T21:04:05.25Z": {"2024-01-31 15:04:05,250", "2024-01-31T21:04:05.250000000Z", "@1706735045.25"},
		"2024-11-03T06:30:00Z":    {"2024-11-03 01:30 CDT"},
		"2024-11-03T07:30:00Z":    {"2024-11-03 01:30 CST"},
	} {
		for _, s := range spellings {
			if got, err := ParsePosition(s, chicago(t)); err != nil || got.String() != want {
				t.Errorf("ParsePosition(%q) = %v, %v; want %s", s, got, err, want)
			}
		}
	}
}

func TestUnclearPositionsAreRefusedWithTheFix(t *testing.T) {
	for s, want := range map[string]string{
		"01/02/2024":                     "write 2024-01-02 for 2 January, or 2024-02-01 for 1 February",
		"01.02.2024 10:00":               "ambiguous",
		"31/01/24":                       "year is missing or short",
		"31 Jan 24":                      "year is missing or short",
		"Feb 30 10:00":                   "no such date",
		"now-":                           "want earliest",
		"2024-01-31 10:00 IST":           "several meanings",
		"2024-07-01 10:00 CST":           "several meanings",
		"2024-11-03 01:30":               "write 2024-11-03T01:30:00-05:00 or 2024-11-03T01:30:00-06:00",
		"2024-03-10 02:30":               "skipped that time",
		"2024-10-27 02:30 Europe/Berlin": "twice",
		"2024-01-31 10:00 Mars/Olympus":  "no zone called",
		"2024-01-31 10:00 +25":           "no zone is",
		"2023-02-29":                     "no such date",
		"2024-13-01":                     "no such date",
		"25:00":                          "no such time",
		"13:00 pm":                       "no such time",
		"@1706735045123":                 "write @1706735045.123",
		"15M":                            "minutes or months",
		"1 month ago":                    "give days",
		"-1":                             "cannot be negative",
		"99999999999999999999":           "too large",
		"":                               "want earliest",
		"erliest":                        "want earliest",
		"1.5":                            "want earliest",
		"monday":                         "want earliest",
		"UTC":                            "want earliest",
		"2024-01":                        "want earliest",
		"2024-01-31 10:00 11:00":         "want earliest",
	} {
		if got, err := ParsePosition(s, chicago(t)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("ParsePosition(%q) = %v, %v; want an error with %q", s, got, err, want)
		}
	}
}

// Such a time may be meant for the future, as when a message is to be delayed.
func TestOnlyAPositionMayLeaveOutTheYear(t *testing.T) {
	if got, err := ParseTime("Jan 31 10:00", chicago(t)); err == nil || !strings.Contains(err.Error(), "year is missing") {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestDurations(t *testing.T) {
	for s, want := range map[string]time.Duration{
		"0": 0, "250ms": 250 * time.Millisecond, "1.5h": 90 * time.Minute, "1h 30m": 90 * time.Minute, "100µs": 100 * time.Microsecond,
		"1 hour and 30 minutes": 90 * time.Minute, "7d": 7 * day, "2 Weeks": 14 * day, "P1DT2H": 26 * time.Hour, "1H": time.Hour,
	} {
		if got, err := ParseDuration(s); err != nil || got != want {
			t.Errorf("ParseDuration(%q) = %v, %v; want %v", s, got, err, want)
		}
	}
	for _, s := range []string{"", "5", "-5s", "1,5h", "1y", "P1M", "P", "h", "5x", "1h30", "200000d"} {
		if got, err := ParseDuration(s); err == nil {
			t.Errorf("ParseDuration(%q) = %v; want an error", s, got)
		}
	}
}

func TestWhatIsPrintedReadsBack(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		d := time.Duration(rapid.Int64Min(0).Draw(t, "duration"))
		if got, err := ParseDuration(FormatDuration(d)); err != nil || got != d {
			t.Errorf("ParseDuration(%q) = %d, %v; want %d", FormatDuration(d), got, err, d)
		}
		n := rapid.Int64Range(0, 1<<12).Draw(t, "offset") << rapid.IntRange(0, 40).Draw(t, "shift")
		r := wire.Range{First: wire.Offset(n), End: wire.Offset(n) + 1 + wire.Offset(d%3)}
		if got, err := ParseRange(r.String()); err != nil || got != r {
			t.Errorf("ParseRange(%q) = %v, %v", r, got, err)
		}
	})
}

func FuzzPosition(f *testing.F) {
	for _, s := range []string{"15m ago", "Wed Jan 31 03:04:05 PM CST 2024", "2024-01-31T22:04:05+01:00[Europe/Paris]", "@-1.5"} {
		f.Add(s)
	}
	now := chicago(f)
	f.Fuzz(func(t *testing.T, s string) {
		p, err := ParsePosition(s, now)
		if err != nil {
			return
		}
		if again, err := ParsePosition(p.String(), now); err != nil || again.String() != p.String() {
			t.Errorf("%q is printed as %v, which reads as %v, %v", s, p, again, err)
		}
	})
}
