package engine

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/reel/reel/internal/store/state"
	"github.com/reel/reel/internal/vfs"
)

// The entries of an engine's directory.
const (
	manifestFile = "REEL"
	lockFile     = "LOCK"
	stateDir     = "state"
	topicsDir    = "topics"
	damagedDir   = "damaged"
)

// litter is what volumes, file browsers and version control leave in a directory
// that its owner takes for empty.
var litter = []string{"lost+found", ".DS_Store", "desktop.ini", ".gitignore", ".gitkeep", ".keep"}

// formatVersion is that of the directory, and only ever moves forward.
const formatVersion = 1

// knownFeatures are the additions to the format that this release can open.
var knownFeatures = []string{featureReplication}

// manifest says what it takes to open a directory.
type manifest struct {
	Format   int      `json:"format"`
	Features []string `json:"features,omitempty"`
	// Copy marks a backup that has not been opened yet.
	Copy bool `json:"copy,omitzero"`
}

// directory is an engine's place on a disk.
type directory struct {
	fs   vfs.FS
	path string
}

func (d directory) join(name string) string { return filepath.Join(d.path, name) }

func topicName(id state.TopicID) string { return fmt.Sprintf("%016x", uint64(id)) }

func (d directory) topic(id state.TopicID) string {
	return filepath.Join(d.path, topicsDir, topicName(id))
}

// lock locks the directory and reads its manifest, having made both if create is
// set. A directory that it refuses is left untouched.
func (d directory) lock(create bool) (io.Closer, manifest, error) {
	if d.path == "" {
		return nil, manifest{}, fmt.Errorf("%w directory: the path is empty", ErrInvalid)
	}
	if _, err := d.readManifest(); errors.Is(err, ErrNotFound) && create {
		if err := vfs.MkdirAll(d.fs, d.path); err != nil {
			return nil, manifest{}, err
		}
	} else if err != nil {
		return nil, manifest{}, err
	}
	lock, err := d.fs.Lock(d.join(lockFile))
	if err != nil {
		return nil, manifest{}, err
	}
	m, err := d.readManifest() // again, now that nobody else can be writing it
	if errors.Is(err, ErrNotFound) && create {
		m = manifest{Format: formatVersion}
		err = d.writeManifest(m)
	}
	if err != nil {
		return nil, m, errors.Join(err, lock.Close())
	}
	return lock, m, nil
}

// list leaves out litter, and takes a missing directory for an empty one.
func (d directory) list() ([]string, error) {
	names, err := d.fs.List(d.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return slices.DeleteFunc(names, func(name string) bool { return slices.Contains(litter, name) }), err
}

// manages reports whether path is in a part of d whose files the engine adds and removes.
func (d directory) manages(path string) bool {
	if d.fs == vfs.OS() {
		path, _ = filepath.Abs(path) // if that fails, so will every use of path
	}
	return slices.ContainsFunc([]string{stateDir, topicsDir}, func(part string) bool {
		within, err := filepath.Rel(d.join(part), path)
		return err == nil && filepath.IsLocal(within)
	})
}

// readManifest gives ErrNotFound if the directory is missing or as good as empty.
func (d directory) readManifest() (m manifest, _ error) {
	names, err := d.list()
	if err != nil {
		return m, err
	}
	if !slices.Contains(names, manifestFile) {
		for _, name := range names {
			if name != lockFile && name != manifestFile+vfs.TempSuffix {
				return m, fmt.Errorf("%w directory: it is not Reel's, and not empty (it holds %q)", ErrInvalid, name)
			}
		}
		return m, fmt.Errorf("%w: no Reel data is there", ErrNotFound)
	}
	data, err := vfs.ReadFile(d.fs, d.join(manifestFile))
	if err != nil {
		return m, err
	}
	if err := json.Unmarshal(data, &m); err != nil || m.Format < 1 {
		return m, fmt.Errorf("%w: file %s does not give a format version", ErrCorrupt, manifestFile)
	}
	if m.Format > formatVersion {
		return m, fmt.Errorf("%w format version %d: this release reads up to %d", ErrUnsupported, m.Format, formatVersion)
	}
	for _, feature := range m.Features {
		if !slices.Contains(knownFeatures, feature) {
			return m, fmt.Errorf("%w feature %q: the directory needs a release that has it", ErrUnsupported, feature)
		}
	}
	return m, nil
}

func (d directory) writeManifest(m manifest) error {
	data, err := json.Marshal(m)
	if err != nil {
		return err
	}
	return vfs.WriteFile(d.fs, d.join(manifestFile), append(data, '\n'))
}

// checkLogs refuses logs that the saved state has never heard of. It must have
// been lost or replaced, and a new topic would take over an old one's files.
func (d directory) checkLogs(next state.TopicID) error {
	names, err := d.fs.List(d.join(topicsDir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, name := range names {
		if id, err := strconv.ParseUint(name, 16, 64); err == nil && name == topicName(state.TopicID(id)) && state.TopicID(id) >= next {
			return fmt.Errorf("%w: %s is older than the log in %s, or lost; restore a backup",
				ErrCorrupt, stateDir, filepath.Join(topicsDir, name))
		}
	}
	return nil
}
