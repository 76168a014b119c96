package wire

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	maxFilterBytes = 4096
	maxFilterDepth = 32
)

// Filter selects messages by their headers. It never changes, and is safe for
// concurrent use. A nil Filter selects every message.
type Filter struct {
	op       filterOp
	operands []*Filter // of and, or, not
	name     string    // of has, in
	values   []string  // of in
}

type filterOp uint8

const (
	filterAnd filterOp = iota
	filterOr
	filterNot
	filterHas
	filterIn
)

// ParseFilter compiles a filter such as
//
//	region in (eu, "us east") and not (tier = free or has test)
//
// The tests are:
//
//	NAME = VALUE            some header called NAME has that value
//	NAME != VALUE           none has, which is also so when there is no such header
//	NAME in (A, B)          some header called NAME has one of the values
//	NAME not in (A, B)      none has
//	has NAME                there is a header called NAME, even an empty one
//
// They combine with not, and, or, which bind in that order, and with parentheses.
// Keywords may be in either case, and ==, !, && and || are understood too.
//
// Names and values are compared byte for byte. Letters, digits and _ - . / : @ +
// need no quotes, except in a name that is a keyword. Double quotes take Go's
// escapes, and single quotes none.
//
// Blank text gives a nil Filter. Text that is malformed, longer than 4,096 bytes
// or nested more than 32 deep gives [ErrInvalid], with the column and the cause.
func ParseFilter(text string) (*Filter, error) {
	if len(text) > maxFilterBytes {
		return nil, fmt.Errorf("%w filter: %w", ErrInvalid, tooLarge("text", len(text), maxFilterBytes))
	}
	p := filterParser{text: text}
	p.advance()
	if p.kind == tokenEnd {
		return nil, p.err
	}
	f := p.or(0)
	if p.kind != tokenEnd {
		p.expected(`"and", "or" or the end`)
	}
	if p.err != nil {
		return nil, p.err
	}
	return f, nil
}

// Match reports whether f selects a message with these headers. It does not allocate.
func (f *Filter) Match(hs []Header) bool {
	if f == nil {
		return true
	}
	switch f.op {
	case filterNot:
		return !f.operands[0].Match(hs)
	case filterHas, filterIn:
		for _, h := range hs {
			if h.Key == f.name && (f.op == filterHas || f.lists(h.Value)) {
				return true
			}
		}
		return false
	default:
		// One operand that is true decides an or, and one that is false an and.
		decisive := f.op == filterOr
		for _, operand := range f.operands {
			if operand.Match(hs) == decisive {
				return decisive
			}
		}
		return !decisive
	}
}

func (f *Filter) lists(value []byte) bool {
	return slices.ContainsFunc(f.values, func(v string) bool { return v == string(value) })
}

func negate(f *Filter) *Filter { return &Filter{op: filterNot, operands: []*Filter{f}} }

type tokenKind uint8

const (
	tokenEnd tokenKind = iota
	tokenWord
	tokenQuoted
	tokenSymbol
)

// filterParser descends recursively with one token of look-ahead. After an error
// every token is the end, so the descent unwinds with no further checks.
type filterParser struct {
	text string
	err  error

	kind       tokenKind
	token      string // with its quotes removed
	start, end int    // of the token in text
}

func (p *filterParser) or(depth int) *Filter {
	return p.chain(filterOr, "or", "||", func() *Filter { return p.and(depth) })
}

func (p *filterParser) and(depth int) *Filter {
	return p.chain(filterAnd, "and", "&&", func() *Filter { return p.term(depth) })
}

func (p *filterParser) chain(op filterOp, word, symbol string, operand func() *Filter) *Filter {
	operands := []*Filter{operand()}
	for p.accept(word, symbol) {
		operands = append(operands, operand())
	}
	if len(operands) == 1 {
		return operands[0]
	}
	return &Filter{op: op, operands: operands}
}

func (p *filterParser) term(depth int) *Filter {
	switch {
	case depth > maxFilterDepth:
		p.fail(fmt.Sprintf("it is nested more than %d deep", maxFilterDepth))
		return nil
	case p.accept("not", "!"):
		return negate(p.term(depth + 1))
	case p.accept("("):
		f := p.or(depth + 1)
		p.require(")")
		return f
	case p.accept("has"):
		return &Filter{op: filterHas, name: p.name()}
	}
	f := &Filter{op: filterIn, name: p.name()}
	switch {
	case p.accept("=", "=="):
		f.values = []string{p.literal("a value")}
	case p.accept("!="):
		f.values = []string{p.literal("a value")}
		return negate(f)
	case p.accept("in"):
		f.values = p.list()
	case p.accept("not"):
		p.require("in")
		f.values = p.list()
		return negate(f)
	default:
		p.expected(`"=", "!=", "in" or "not in"`)
	}
	return f
}

func (p *filterParser) list() []string {
	p.require("(")
	values := []string{p.literal("a value")}
	for p.accept(",") {
		values = append(values, p.literal("a value"))
	}
	p.require(")")
	return values
}

func (p *filterParser) name() string {
	if p.is("and", "or", "not", "in", "has") {
		p.expected("a header's name")
	}
	return p.literal("a header's name")
}

func (p *filterParser) literal(what string) string {
	if p.kind != tokenWord && p.kind != tokenQuoted {
		p.expected(what)
	}
	s := p.token
	p.advance()
	return s
}

// is reports whether the token is one of these keywords or symbols.
func (p *filterParser) is(spellings ...string) bool {
	return p.kind != tokenQuoted && slices.Contains(spellings, strings.ToLower(p.token))
}

func (p *filterParser) accept(spellings ...string) bool {
	ok := p.is(spellings...)
	if ok {
		p.advance()
	}
	return ok
}

func (p *filterParser) require(spelling string) {
	if !p.accept(spelling) {
		p.expected(strconv.Quote(spelling))
	}
}

func (p *filterParser) expected(what string) {
	found := "the end"
	if p.kind != tokenEnd {
		found = strconv.Quote(p.token)
	}
	p.fail("expected " + what + ", found " + found)
}

func (p *filterParser) fail(cause string) {
	if p.err == nil {
		p.err = fmt.Errorf("%w filter at column %d: %s", ErrInvalid, 1+utf8.RuneCountInString(p.text[:p.start]), cause)
	}
	p.kind, p.token, p.end = tokenEnd, "", len(p.text)
}

var filterSymbols = []string{"==", "!=", "&&", "||", "=", "!", "(", ")", ","}

func inFilterWord(r rune) bool {
	return unicode.In(r, unicode.Letter, unicode.Mark, unicode.Digit) || strings.ContainsRune("_-./:@+", r)
}

// advance reads the next token.
func (p *filterParser) advance() {
	rest := strings.TrimLeftFunc(p.text[p.end:], unicode.IsSpace)
	p.start = len(p.text) - len(rest)
	take := func(kind tokenKind, token string, length int) { p.kind, p.token, p.end = kind, token, p.start+length }

	word := len(rest) - len(strings.TrimLeftFunc(rest, inFilterWord))
	symbol := slices.IndexFunc(filterSymbols, func(s string) bool { return strings.HasPrefix(rest, s) })
	switch {
	case rest == "":
		take(tokenEnd, "", 0)
	case word > 0:
		take(tokenWord, rest[:word], word)
	case symbol >= 0:
		take(tokenSymbol, filterSymbols[symbol], len(filterSymbols[symbol]))
	case rest[0] == '\'':
		if s, _, closed := strings.Cut(rest[1:], "'"); closed {
			take(tokenQuoted, s, len(s)+2)
		} else {
			p.fail("the quote is not closed")
		}
	case rest[0] == '"':
		quoted, _ := strconv.QuotedPrefix(rest) // empty on error, which Unquote refuses
		s, err := strconv.Unquote(quoted)
		switch {
		case err != nil:
			p.fail("the quote is not closed, or holds a bad escape")
		case !utf8.ValidString(quoted):
			p.fail(`the quoted text is not UTF-8: write such a byte as \xff`)
		default:
			take(tokenQuoted, s, len(quoted))
		}
	default:
		_, n := utf8.DecodeRuneInString(rest)
		p.fail(fmt.Sprintf("%q is allowed only in quotes", rest[:n]))
	}
}
