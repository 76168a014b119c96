package engine

import (
	"context"
	"slices"
	"sync"

	"github.com/reel/reel/internal/store"
)

// timersInMemory is about how many of a timetable's timers are in memory at
// once: waiting to be saved, or having just rung.
const timersInMemory = 1 << 15

// timetable rings timers when they are due. They wait in Pebble, and are in
// memory only until the next save.
type timetable struct {
	topic *Topic
	alarm alarm

	// mu is its owner's lock. It guards unsaved, and is held for calls of due.
	mu      sync.Locker
	due     func([]store.Timer)
	unsaved timerHeap

	// Topic.saving guards these.
	list store.Timers
	next store.Timer   // no row before this is still to ring
	rung []store.Timer // rows to be deleted
}

func (tt *timetable) init(t *Topic, mu sync.Locker, due func([]store.Timer)) {
	tt.topic, tt.mu, tt.due = t, mu, due
	tt.alarm = alarm{tasks: &t.tasks, ring: tt.ring}
}

// reset turns to a list that is empty. Both locks are held.
func (tt *timetable) reset(list store.Timers) {
	tt.list, tt.next, tt.unsaved, tt.rung = list, store.Timer{Due: never}, nil, nil
}

// open turns to a list that was saved. Nothing rings until arm is called.
func (tt *timetable) open(ctx context.Context, list store.Timers) error {
	tt.reset(list)
	return tt.topic.storage.ScanTimers(ctx, list, store.Timer{}, func(first store.Timer) bool {
		tt.next = first
		return false
	})
}

func (tt *timetable) arm() { tt.alarm.setWall(tt.next.Due, tt.topic.engine.now()) }

// add takes new timers. tt.mu is held.
func (tt *timetable) add(timers []store.Timer) {
	for _, t := range timers {
		tt.unsaved.push(t)
	}
	tt.alarm.setWall(tt.unsaved[0].Due, tt.topic.engine.now())
	if len(tt.unsaved) >= timersInMemory/2 {
		tt.topic.saveSoon.set(0)
	}
}

// crowded reports whether new timers should wait for a save. tt.mu is held.
func (tt *timetable) crowded() bool { return len(tt.unsaved) >= timersInMemory }

// save moves what is in memory to c. Both locks are held.
func (tt *timetable) save(c *store.Change) {
	for _, t := range tt.rung {
		c.DeleteTimer(tt.list, t)
	}
	slices.SortFunc(tt.unsaved, store.Timer.Compare) // Pebble takes keys in order faster
	for _, t := range tt.unsaved {
		c.AddTimer(tt.list, t)
	}
	if len(tt.unsaved) > 0 && tt.unsaved[0].Compare(tt.next) < 0 {
		tt.next = tt.unsaved[0]
	}
	tt.unsaved, tt.rung = nil, nil
}

func (tt *timetable) ring() {
	t := tt.topic
	if t.enter(context.Background()) != nil {
		return
	}
	defer t.saving.release()
	now := t.engine.now()
	due, err := tt.readDue(now)
	if err != nil {
		_ = t.fail(err) // which every later call reports
		return
	}
	tt.rung = append(tt.rung, due...)

	tt.mu.Lock()
	for len(tt.unsaved) > 0 && tt.unsaved[0].Due <= now {
		due = append(due, tt.unsaved.pop())
	}
	if len(tt.unsaved) > 0 {
		tt.alarm.setWall(tt.unsaved[0].Due, now)
	}
	if len(due) > 0 {
		tt.due(due)
		t.touch()
	}
	tt.mu.Unlock()

	if len(tt.rung) < timersInMemory || t.save(nil) == nil {
		tt.arm()
	}
}

// readDue reads the saved timers that are due, or the first of them.
func (tt *timetable) readDue(now int64) (due []store.Timer, _ error) {
	if tt.next.Due > now {
		return nil, nil
	}
	from := tt.next
	tt.next = store.Timer{Due: never}
	err := tt.topic.storage.ScanTimers(tt.topic.life, tt.list, from, func(t store.Timer) bool {
		if t.Due > now || len(due) == timersInMemory {
			tt.next = t
			return false
		}
		due = append(due, t)
		return true
	})
	return due, err
}

// timerHeap has the earliest timer first. Package container/heap would allocate
// for each one.
type timerHeap []store.Timer

func (h *timerHeap) push(t store.Timer) {
	s := append(*h, t)
	for i := len(s) - 1; i > 0 && s[i].Due < s[(i-1)/2].Due; i = (i - 1) / 2 {
		s[i], s[(i-1)/2] = s[(i-1)/2], s[i]
	}
	*h = s
}

func (h *timerHeap) pop() store.Timer {
	s, first := *h, (*h)[0]
	s[0], s = s[len(s)-1], s[:len(s)-1]
	for i, child := 0, 1; child < len(s); i, child = child, 2*child+1 {
		if child+1 < len(s) && s[child+1].Due < s[child].Due {
			child++
		}
		if s[i].Due <= s[child].Due {
			break
		}
		s[i], s[child] = s[child], s[i]
	}
	*h = s
	return first
}
