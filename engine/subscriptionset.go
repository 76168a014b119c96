package engine

import (
	"maps"
	"slices"
	"strings"
	"sync"
)

// subscriptionSet is a topic's subscriptions. A topic may have thousands, so adding,
// finding or removing one does not touch the others. It is safe for concurrent use.
type subscriptionSet struct {
	mu     sync.Mutex
	byName map[string]*loadedSubscription
	sorted []*loadedSubscription // nil after a change, until all is next called
}

func (set *subscriptionSet) add(s *loadedSubscription) {
	set.mu.Lock()
	defer set.mu.Unlock()
	if set.byName == nil {
		set.byName = make(map[string]*loadedSubscription)
	}
	set.byName[s.name], set.sorted = s, nil
}

func (set *subscriptionSet) remove(name string) {
	set.mu.Lock()
	defer set.mu.Unlock()
	delete(set.byName, name)
	set.sorted = nil
}

// find returns the subscription with this name, or nil.
func (set *subscriptionSet) find(name string) *loadedSubscription {
	set.mu.Lock()
	defer set.mu.Unlock()
	return set.byName[name]
}

func (set *subscriptionSet) len() int {
	set.mu.Lock()
	defer set.mu.Unlock()
	return len(set.byName)
}

// all returns the subscriptions in order of name. The slice is shared, and never changes.
func (set *subscriptionSet) all() []*loadedSubscription {
	set.mu.Lock()
	defer set.mu.Unlock()
	if set.sorted == nil && len(set.byName) > 0 {
		set.sorted = slices.SortedFunc(maps.Values(set.byName), compareNames)
	}
	return set.sorted
}

func compareNames(a, b *loadedSubscription) int { return strings.Compare(a.name, b.name) }

// unsavedList is the subscriptions that have changed since the last save, so that a
// save need not visit the others. It is safe for concurrent use.
type unsavedList struct {
	mu   sync.Mutex
	subs []*loadedSubscription
}

func (l *unsavedList) add(s *loadedSubscription) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.subs = append(l.subs, s)
}

// take empties the list. It returns the subscriptions in order of name, so that what a
// save writes does not depend on how goroutines were scheduled.
func (l *unsavedList) take() []*loadedSubscription {
	l.mu.Lock()
	subs := l.subs
	l.subs = nil
	l.mu.Unlock()
	slices.SortFunc(subs, compareNames)
	return slices.DeleteFunc(subs, (*loadedSubscription).isDeleted)
}
