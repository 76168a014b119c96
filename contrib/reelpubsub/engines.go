package reelpubsub

import (
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/reel/reel/engine"
)

// A directory can be open only once, but package pubsub opens each topic and
// subscription by itself. So the process counts the users of each engine.
var engines enginePool

type enginePool struct {
	// mu guards open and each engine's users. It is held while an engine opens or
	// closes, so that nobody finds a directory locked by an engine that is not listed.
	mu   sync.Mutex
	open []*sharedEngine
}

type sharedEngine struct {
	*engine.Engine
	dir   os.FileInfo // identifies the directory, however its path is spelled
	users int
}

// acquire returns the engine of dir, which it opens if nobody has.
func (p *enginePool) acquire(dir string) (*sharedEngine, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	// If Stat fails, Open either creates the directory or explains why it cannot.
	if info, err := os.Stat(dir); err == nil {
		for _, e := range p.open {
			if os.SameFile(e.dir, info) {
				e.users++
				return e, nil
			}
		}
	}
	opened, err := engine.Open(dir, engine.Options{})
	if err != nil {
		return nil, err
	}
	info, err := os.Stat(dir)
	if err != nil {
		_ = opened.Close() // nothing has been written
		return nil, err
	}
	e := &sharedEngine{Engine: opened, dir: info, users: 1}
	p.open = append(p.open, e)
	return e, nil
}

// release undoes one acquire, and closes the engine after its last user.
func (p *enginePool) release(e *sharedEngine) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	e.users--
	if e.users > 0 {
		return nil
	}
	p.open = slices.DeleteFunc(p.open, func(other *sharedEngine) bool { return other == e })
	return e.Close()
}
