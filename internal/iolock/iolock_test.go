package iolock_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/reel/reel/internal/iolock"
)

func TestTheFakeClockMovesWhileALockIsAwaited(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var m iolock.Mutex
		began := time.Now()
		want := func(what string, d time.Duration) {
			if took := time.Since(began); took != d {
				t.Errorf("%s got the lock after %v, want %v", what, took, d)
			}
		}
		m.RLock()
		m.RLock()
		time.AfterFunc(time.Second, m.RUnlock)
		time.AfterFunc(2*time.Second, m.RUnlock)
		m.Lock()
		want("a writer", 2*time.Second)
		if m.TryRLock() {
			t.Error("a reader got it beside the writer")
		}
		time.AfterFunc(time.Second, m.Unlock)
		m.RLock()
		want("a reader", 3*time.Second)
	})
}
