package wire_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/reel/reel/wire"
)

func TestFiltersSelectByHeaders(t *testing.T) {
	headers := []wire.Header{
		{Key: "region", Value: []byte("eu")},
		{Key: "tag", Value: []byte("a")},
		{Key: "tag", Value: []byte("b c")},
		{Key: "empty"},
		{Key: "not", Value: []byte("and")},
		{Key: "größe", Value: []byte("\xff\"")},
		{Key: "x-trace.id", Value: []byte("v1.2/a:b@c+d, and longer than a small buffer")},
	}
	for text, want := range map[string]bool{
		``: true, " \n": true,
		`region = eu`: true, `region==eu`: true, `region = EU`: false, `region = e`: false,
		`region != eu`: false, `region != us`: true, `missing != eu`: true,
		`tag = a and tag = 'b c'`: true, `tag != a`: false,
		`tag in (z, "b c")`: true, `tag IN (z)`: false, `tag not in (z, a)`: false, `missing not in (a)`: true,
		`has empty`: true, `empty = ""`: true, `has missing`: false, `missing = ""`: false,
		`"not" = and`: true, `größe = "\xff\""`: true,
		`x-trace.id != v1.2/a:b@c+d`:        true,
		`has tag or has no and has no`:      true,
		`(has tag or has no) and has no`:    false,
		`not has no and has no`:             false,
		`not not region = eu`:               true,
		`!(has no || has none) && has tag`:  true,
		`has no OR has none OR NOT has tag`: false,
	} {
		f, err := wire.ParseFilter(text)
		if err != nil {
			t.Errorf("%s: %v", text, err)
			continue
		}
		var got bool
		if allocs := testing.AllocsPerRun(10, func() { got = f.Match(headers) }); got != want || allocs != 0 {
			t.Errorf("%s gave %v with %v allocations, want %v", text, got, allocs, want)
		}
	}
}

func TestABadFilterIsRefusedWithItsPlaceAndCause(t *testing.T) {
	for text, want := range map[string]string{
		`region`:                             `column 7: expected "=", "!=", "in" or "not in", found the end`,
		`région = `:                          `column 10: expected a value, found the end`,
		`a = b c`:                            `column 7: expected "and", "or" or the end, found "c"`,
		`a = b and`:                          `column 10: expected a header's name, found the end`,
		`or = b`:                             `column 1: expected a header's name, found "or"`,
		`(a = b`:                             `column 7: expected ")"`,
		`a = b)`:                             `column 6: expected "and"`,
		`a in ()`:                            `column 7: expected a value, found ")"`,
		`a in b`:                             `column 6: expected "("`,
		`a not b`:                            `column 7: expected "in"`,
		`a = eu*`:                            `column 7: "*" is allowed only in quotes`,
		"\x1b":                               `column 1: "\x1b" is allowed only in quotes`,
		`a = 'b`:                             `column 5: the quote is not closed`,
		`a = "\q"`:                           `column 5: the quote is not closed, or holds a bad escape`,
		"a = \"\xff\"":                       `column 5: the quoted text is not UTF-8`,
		strings.Repeat("(", 4000):            `column 34: it is nested more than 32 deep`,
		strings.Repeat("not ", 33) + "has a": `nested more than 32 deep`,
		"a = " + strings.Repeat("b", 4093):   `over the limit of 4096`,
	} {
		f, err := wire.ParseFilter(text)
		if f != nil || !errors.Is(err, wire.ErrInvalid) || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q gave %v, want %s", text, err, want)
		}
	}
}
