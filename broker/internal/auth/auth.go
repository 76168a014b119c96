// Package auth decides who may do what on a broker: tokens, each with rights on
// the topics that match its patterns.
//
// [Load] reads a token file into [Tokens]. When a client connects, its protocol passes
// its secret to [Tokens.Authenticate], and keeps the [Principal] that it gets. For each
// request, package catalog looks up the [Right] that the operation needs, and calls
// [Principal.Check]. This package knows nothing of operations.
//
// Only the digests of secrets are kept, and no error shows a secret. Nothing changes
// once it is loaded, so there are no locks.
package auth

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"fmt"
	"slices"
	"strings"

	"github.com/reel/reel/internal/names"
	"github.com/reel/reel/wire"
)

// Right is a set of things that a token may do to a topic.
type Right uint8

const (
	// Produce allows appends, and creating a plain topic by first use.
	Produce Right = 1 << iota
	// Consume allows reading, attaching, seeking and statistics, and creating a
	// plain topic or a subscription by first use.
	Consume
	// Admin allows everything.
	Admin
)

var rightNames = []string{"produce", "consume", "admin"}

// String names the rights, as in "produce or consume".
func (r Right) String() string {
	var names []string
	for i, name := range rightNames {
		if r&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	return strings.Join(names, " or ")
}

// Tokens is the contents of a token file. It never changes. A nil *Tokens
// stands for a broker that asks for no token.
type Tokens struct{ tokens []token }

type token struct {
	digest    [sha256.Size]byte
	principal *Principal
}

// Authenticate returns the holder of secret, or [wire.ErrDenied]. The time that
// it takes says nothing of any stored secret.
func (t *Tokens) Authenticate(secret string) (*Principal, error) {
	if t == nil {
		return Anyone(), nil
	}
	if secret == "" {
		return nil, fmt.Errorf("%w: this broker needs a token", wire.ErrDenied)
	}
	digest, found := sha256.Sum256([]byte(secret)), -1
	for i := range t.tokens {
		found = subtle.ConstantTimeSelect(subtle.ConstantTimeCompare(digest[:], t.tokens[i].digest[:]), i, found)
	}
	if found < 0 {
		return nil, fmt.Errorf("%w: unknown token", wire.ErrDenied)
	}
	return t.tokens[found].principal, nil
}

// StrangerProduces reports whether some token may produce to topic, and has no right on home.
func (t *Tokens) StrangerProduces(home, topic string) bool {
	return t != nil && slices.ContainsFunc(t.tokens, func(other token) bool {
		return other.principal.May(Produce, topic) && !other.principal.May(Produce|Consume, home)
	})
}

// Principal is the holder of a token. It never changes.
type Principal struct {
	name   string
	grants []grant
}

type grant struct {
	rights  Right
	pattern pattern
}

func (g grant) gives(r Right) bool { return g.rights&(r|Admin) != 0 }

var anyone = &Principal{name: "anonymous", grants: []grant{{Admin, compile("*")}}}

// Anyone returns a principal with every right.
func Anyone() *Principal { return anyone }

// Name returns the token's name, which is no secret.
func (p *Principal) Name() string { return p.name }

// May reports whether p has any of the rights in r on a topic. Rights are on a
// whole topic, so pass its own name and never a partition's.
func (p *Principal) May(r Right, topic string) bool {
	for _, g := range p.grants {
		if g.gives(r) && g.pattern.matches(topic) {
			return true
		}
	}
	return false
}

// Check is like May, but returns a [wire.ErrDenied] that names the missing right.
func (p *Principal) Check(r Right, topic string) error {
	if p.May(r, topic) {
		return nil
	}
	return fmt.Errorf("%w: token %q lacks the %v right on topic %q", wire.ErrDenied, p.name, r, topic)
}

// CheckAll is Check for what concerns the whole broker: p needs one of the rights
// in r on the pattern "*".
func (p *Principal) CheckAll(r Right) error {
	for _, g := range p.grants {
		if g.gives(r) && g.pattern.matchesAll() {
			return nil
		}
	}
	return fmt.Errorf("%w: token %q lacks the %v right on all topics", wire.ErrDenied, p.name, r)
}

// CheckDeadLetter keeps a consumer from writing to a topic by naming it as its
// dead-letter topic: any but the default needs [Produce].
func (p *Principal) CheckDeadLetter(topic, subscription string, o wire.SubscriptionOptions) error {
	if o.DeadLetter == "" || o.DeadLetter == names.DeadLetter(topic, subscription) {
		return nil
	}
	return p.Check(Produce, o.DeadLetter)
}

type contextKey struct{}

// NewContext returns a context that carries p.
func NewContext(ctx context.Context, p *Principal) context.Context {
	return context.WithValue(ctx, contextKey{}, p)
}

// FromContext returns the principal that ctx carries, or else one with no rights.
func FromContext(ctx context.Context) *Principal {
	if p, ok := ctx.Value(contextKey{}).(*Principal); ok {
		return p
	}
	return &Principal{name: "nobody"}
}

// pattern is the literal text around the stars of a topic pattern.
type pattern []string

func compile(text string) pattern { return strings.Split(text, "*") }

func (p pattern) matchesAll() bool { return len(p) > 1 && strings.Join(p, "") == "" }

func (p pattern) matches(name string) bool {
	name, ok := strings.CutPrefix(name, p[0])
	if !ok || len(p) == 1 {
		return ok && name == ""
	}
	for _, part := range p[1 : len(p)-1] {
		_, name, ok = strings.Cut(name, part)
		if !ok {
			return false
		}
	}
	return strings.HasSuffix(name, p[len(p)-1])
}
