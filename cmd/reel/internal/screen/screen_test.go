package screen

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestTextCannotCommandATerminal(t *testing.T) {
	for text, want := range map[string]string{
		"plain\té 日本 \ufffd":   "plain\té 日本 \ufffd",
		"\x1b]0;title\a":       `\x1b]0;title\a`,
		"a\r\nb\x7f":           `a\r\nb\x7f`,
		"\u009b2J \x9b2J \xe6": `\u009b2J \x9b2J \xe6`,
		"\u202egnp.exe":        `\u202egnp.exe`,
	} {
		if got := Escape(text); got != want {
			t.Errorf("Escape(%q) = %q; want %q", text, got, want)
		}
	}
}

func TestLinesAndJSONKeepTheirLineEnds(t *testing.T) {
	if got := string(Lines("a\x1b\n\nb")); got != "a\\x1b\n\nb\n" {
		t.Errorf("Lines gave %q", got)
	}
	if got := string(JSON([]byte("\"é\x7f\u009b\"\n"))); got != `"é\u007f\u009b"`+"\n" {
		t.Errorf("JSON gave %q", got)
	}
}

func TestTableDropsUnusedColumns(t *testing.T) {
	table := NewTable("NAME", "LANE", "NOTE")
	if got := table.String(); got != "" {
		t.Errorf("an empty table is %q", got)
	}
	table.Add("a\tlong one", "", "x\n")
	table.Add("é", "", "")
	const want = "NAME         NOTE\na\\tlong one  x\\n\né            -\n"
	if got := table.String(); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

func TestProgressShowsOnlyForSlowWorkAndIsErased(t *testing.T) {
	for work, want := range map[time.Duration]string{
		progressInterval / 2:     "",
		progressInterval * 5 / 2: eraseLine + "busy" + eraseLine + "busy" + eraseLine,
	} {
		synctest.Test(t, func(t *testing.T) {
			var out strings.Builder
			stop := ShowProgress(&out, func() string { return "busy" })
			time.Sleep(work)
			stop()
			if out.String() != want {
				t.Errorf("after %v: got %q; want %q", work, &out, want)
			}
		})
	}
}
