package dispatch

import (
	"cmp"
	"slices"
)

// consumerList is consumers in the order in which they were added. Closing the gap at
// each removal would make it take quadratic time for all to leave, so removals are only
// noted, and carried out together when the list is next read.
type consumerList struct {
	items   []*Consumer
	removed map[*Consumer]struct{}
}

func (l *consumerList) len() int { return len(l.items) - len(l.removed) }

func (l *consumerList) add(c *Consumer) {
	if _, back := l.removed[c]; back {
		l.compact()
	}
	l.items = append(l.items, c)
}

// remove removes c, which is in the list.
func (l *consumerList) remove(c *Consumer) {
	if last := len(l.items) - 1; l.items[last] == c {
		l.items = slices.Delete(l.items, last, last+1)
		return
	}
	if l.removed == nil {
		l.removed = make(map[*Consumer]struct{})
	}
	l.removed[c] = struct{}{}
	if len(l.removed) > l.len() {
		l.compact()
	}
}

// all returns the consumers. The slice is valid until the next change of the list.
func (l *consumerList) all() []*Consumer {
	if len(l.removed) > 0 {
		l.compact()
	}
	return l.items
}

func (l *consumerList) compact() {
	l.items = slices.DeleteFunc(l.items, func(c *Consumer) bool {
		_, gone := l.removed[c]
		return gone
	})
	l.removed = nil
}

// withPriority returns a new slice of the consumers with a priority, in order of name.
func (l *consumerList) withPriority(priority int) []*Consumer {
	some := slices.DeleteFunc(slices.Clone(l.all()), func(c *Consumer) bool { return c.config.Priority != priority })
	slices.SortStableFunc(some, func(a, b *Consumer) int { return cmp.Compare(a.Name(), b.Name()) })
	return some
}
