package store

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

// The entries of a data directory.
const (
	manifestFile = "REEL"
	lockFile     = "LOCK"
	stateDir     = "state"
	topicsDir    = "topics"
	damagedDir   = "damaged"
)

// ignoredNames are what volumes, file browsers and version control leave in a directory
// that its owner takes for empty.
var ignoredNames = []string{"lost+found", ".DS_Store", "desktop.ini", ".gitignore", ".gitkeep", ".keep"}

// layout knows where each file of a data directory is. docs/disk-format.md draws it.
type layout struct {
	fs   vfs.FS
	path string
}

func (l layout) join(name string) string { return filepath.Join(l.path, name) }

func topicDirName(id TopicID) string { return fmt.Sprintf("%016x", uint64(id)) }

func (l layout) topic(id TopicID) string {
	return filepath.Join(l.path, topicsDir, topicDirName(id))
}

// lock locks the directory and reads its manifest, having made both if create is
// set. A directory that it refuses is left untouched.
func (l layout) lock(create bool) (io.Closer, manifest, error) {
	if l.path == "" {
		return nil, manifest{}, fmt.Errorf("%w directory: the path is empty", wire.ErrInvalid)
	}
	if _, err := l.readManifest(); errors.Is(err, wire.ErrNotFound) && create {
		if err := vfs.MkdirAll(l.fs, l.path); err != nil {
			return nil, manifest{}, err
		}
	} else if err != nil {
		return nil, manifest{}, err
	}
	lock, err := l.fs.Lock(l.join(lockFile))
	if err != nil {
		return nil, manifest{}, err
	}
	m, err := l.readManifest() // again, now that nobody else can be writing it
	if errors.Is(err, wire.ErrNotFound) && create {
		m = manifest{Format: formatVersion}
		err = l.writeManifest(m)
	}
	if err != nil {
		return nil, m, errors.Join(err, lock.Close())
	}
	return lock, m, nil
}

// list returns the directory's entries, less ignoredNames. It takes a missing
// directory for an empty one.
func (l layout) list() ([]string, error) {
	names, err := l.fs.List(l.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return slices.DeleteFunc(names, func(name string) bool { return slices.Contains(ignoredNames, name) }), err
}

// manages reports whether path is in a part of the directory whose files the engine adds and removes.
func (l layout) manages(path string) bool {
	if l.fs == vfs.OS() {
		path, _ = filepath.Abs(path) // if that fails, so will every use of path
	}
	return slices.ContainsFunc([]string{stateDir, topicsDir}, func(part string) bool {
		within, err := filepath.Rel(l.join(part), path)
		return err == nil && filepath.IsLocal(within)
	})
}

// checkLogs refuses a log whose id the saved state has not given out yet. The saved
// state must then have been lost or replaced, and a new topic would take over an old
// one's files.
func (l layout) checkLogs(next TopicID) error {
	names, err := l.fs.List(l.join(topicsDir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, name := range names {
		if id, err := strconv.ParseUint(name, 16, 64); err == nil && name == topicDirName(TopicID(id)) && TopicID(id) >= next {
			return fmt.Errorf("%w: %s is older than the log in %s, or lost; restore a backup",
				wire.ErrCorrupt, stateDir, filepath.Join(topicsDir, name))
		}
	}
	return nil
}
