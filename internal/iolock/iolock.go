// Package iolock has the lock to use when it is held across a call to the disk.
//
// Tests make a disk hang on the fake clock of testing/synctest. That clock stands still while
// a goroutine waits for a [sync.Mutex], so the hang would never end. It does move while one
// waits on a [sync.Cond], which is how this lock waits.
package iolock

import "sync"

// Mutex is held by one writer, or by any number of readers. A writer that is waiting does not
// keep new readers out. The zero Mutex is unlocked.
type Mutex struct {
	mu       sync.Mutex // guards the rest
	released sync.Cond
	writing  bool
	readers  int
}

// wait waits for a release. The caller holds mu.
func (m *Mutex) wait() {
	if m.released.L == nil {
		m.released.L = &m.mu
	}
	m.released.Wait()
}

// Lock waits until nobody holds m, and takes it for writing.
func (m *Mutex) Lock() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for m.writing || m.readers > 0 {
		m.wait()
	}
	m.writing = true
}

// Unlock undoes Lock.
func (m *Mutex) Unlock() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.writing = false
	m.released.Broadcast()
}

// RLock waits until no writer holds m, and takes it for reading.
func (m *Mutex) RLock() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for m.writing {
		m.wait()
	}
	m.readers++
}

// TryRLock takes m for reading unless a writer holds it, and reports whether it did.
func (m *Mutex) TryRLock() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.writing {
		m.readers++
	}
	return !m.writing
}

// RUnlock undoes RLock, or a TryRLock that succeeded.
func (m *Mutex) RUnlock() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.readers--
	if m.readers == 0 {
		m.released.Broadcast()
	}
}
