package main

import (
	"encoding"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/reel/reel/cmd/reel/internal/size"
	"github.com/reel/reel/internal/human"
	"github.com/reel/reel/wire"
)

// flagValue is a flag of type T. What format returns, parse reads back exactly.
type flagValue[T comparable] struct {
	v      *T
	kind   string
	parse  func(string) (T, error)
	format func(T) string
}

func (f flagValue[T]) Type() string { return f.kind }

// String is empty for the zero value, which keeps that default out of the help.
func (f flagValue[T]) String() string {
	if *f.v == *new(T) {
		return ""
	}
	return f.format(*f.v)
}

func (f flagValue[T]) Set(s string) (err error) {
	*f.v, err = f.parse(s)
	return err
}

func durationFlag(v *time.Duration) pflag.Value {
	return flagValue[time.Duration]{v, "DURATION", human.ParseDuration, human.FormatDuration}
}

func sizeFlag(v *int64) pflag.Value {
	return flagValue[int64]{v, "SIZE", size.Parse, size.Format}
}

// rateFlag is a size for each second, which may be written with "/s".
func rateFlag(v *int64) pflag.Value {
	parse := func(s string) (int64, error) { return size.Parse(strings.TrimSuffix(s, "/s")) }
	return flagValue[int64]{v, "SIZE", parse, size.Format}
}

func positionFlag(v *wire.Position) pflag.Value {
	return flagValue[wire.Position]{v, "POSITION", parsePosition, wire.Position.String}
}

func parsePosition(s string) (wire.Position, error) { return human.ParsePosition(s, time.Now()) }

func timeFlag(v *time.Time) pflag.Value {
	parse := func(s string) (time.Time, error) { return human.ParseTime(s, time.Now()) }
	return flagValue[time.Time]{v, "TIME", parse, func(t time.Time) string { return t.Format(time.RFC3339Nano) }}
}

// countFlag is a whole number of at least least. Unlike pflag's, 010 is ten.
func countFlag[T ~int | ~uint64](v *T, least uint64) pflag.Value {
	parse := func(s string) (T, error) {
		n, err := human.ParseCount(s)
		if err == nil && n < least {
			err = fmt.Errorf("want %d or more", least)
		} else if n > math.MaxInt {
			err = errors.New("the number is too large")
		}
		return T(n), err
	}
	return flagValue[T]{v, "N", parse, func(n T) string { return strconv.FormatUint(uint64(n), 10) }}
}

// nameFlag is the name of a kind of thing, such as a lane, or empty.
func nameFlag(v *string, kind string) pflag.Value {
	parse := func(s string) (string, error) {
		if s == "" {
			return "", nil
		}
		return s, wire.CheckName(kind, s)
	}
	return flagValue[string]{v, "NAME", parse, func(s string) string { return s }}
}

func filterFlag(v *string) pflag.Value {
	parse := func(s string) (string, error) {
		if s == "" {
			return "", nil
		}
		_, err := wire.ParseFilter(s)
		return s, err
	}
	return flagValue[string]{v, "FILTER", parse, func(s string) string { return s }}
}

// choiceValue is a flag that takes one of a few words, which a shell can complete.
type choiceValue struct {
	pflag.Value
	choices []string
}

func choiceFlag[T comparable](v *T, choices []string, parse func(string) (T, error)) pflag.Value {
	return choiceValue{choices: choices, Value: flagValue[T]{
		v: v, kind: "WORD", format: func(v T) string { return fmt.Sprint(v) },
		parse: func(s string) (T, error) {
			s = strings.ToLower(s)
			if !slices.Contains(choices, s) {
				return *v, fmt.Errorf("choose from %s", strings.Join(choices, ", "))
			}
			return parse(s)
		},
	}}
}

func wordFlag[T ~string](v *T, choices ...string) pflag.Value {
	return choiceFlag(v, choices, func(s string) (T, error) { return T(s), nil })
}

// enumFlag is one of wire's enumerations. The word "default" is its zero value.
func enumFlag[T comparable, P interface {
	*T
	encoding.TextUnmarshaler
}](v P, choices ...string) pflag.Value {
	return choiceFlag(v, choices, func(s string) (parsed T, err error) {
		if s != "default" {
			err = P(&parsed).UnmarshalText([]byte(s))
		}
		return parsed, err
	})
}

// partitionFlag narrows a command to one partition, if it is given.
type partitionFlag struct {
	n   int
	set bool
}

func (p *partitionFlag) Type() string   { return "N" }
func (p *partitionFlag) String() string { return countFlag(&p.n, 0).String() }

func (p *partitionFlag) Set(s string) error {
	p.set = true
	return countFlag(&p.n, 0).Set(s)
}

// narrow applies p to a topic or a subscription.
func narrow[H interface{ Partition(int) H }](handle H, p partitionFlag) H {
	if p.set {
		return handle.Partition(p.n)
	}
	return handle
}
