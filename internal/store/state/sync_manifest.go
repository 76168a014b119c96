package state

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

const witnessName = "SYNCED"

// witness keeps a file that says how much of Pebble's logs and manifests is
// durable, and what those bytes hash to.
//
// Pebble takes damage anywhere in a manifest, or in the last 32 KiB of a log, for
// a torn tail. It opens without what follows, and deletes the tables that it no
// longer knows. The witness tells the two apart before Pebble looks.
//
// It costs a commit no second sync. The file is rewritten after each sync and
// claims only what is durable already, so whichever version survives a crash is
// true, if perhaps behind. It is synced only before a file that it names goes
// away, and at Open and Close. One that fails its own checksum is ignored, and
// removing it is how to accept a loss that it reports.
//
//	file   xxhash of the rest, 8 | length of the entries, 4 | entries | stale bytes
//	entry  size, 8 | xxhash, 8 | length of the name, 1 | name
type witness struct {
	fs  vfs.FS
	dir string

	// turn is a lock on the rest. It is held across disk calls, and a channel lets
	// testing/synctest see that its waiters are blocked.
	turn   chan struct{}
	file   vfs.File // nil when read-only
	claims map[string]syncedPrefix
	buf    []byte
}

// syncedPrefix describes the start of a file.
type syncedPrefix struct {
	size int64
	sum  uint64
}

const (
	witnessHeaderBytes = 8 + 4
	witnessEntryBytes  = 8 + 8 + 1
)

// isWitnessed includes the empty files that mark the format and the manifest in
// use. Tables need no witness: the manifest names them, and they have checksums.
func isWitnessed(name string) bool {
	return isPebbleLog(name) || strings.HasPrefix(name, "MANIFEST-") || strings.HasPrefix(name, "marker.")
}

// openWitness gives [wire.ErrCorrupt] if dir has lost something that was synced.
func openWitness(fsys vfs.FS, dir string, readOnly bool) (*witness, error) {
	path := filepath.Join(dir, witnessName)
	saved, err := vfs.ReadFile(fsys, path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	w := &witness{fs: fsys, dir: dir, turn: make(chan struct{}, 1), claims: decodeClaims(saved)}
	if err := w.verify(); err != nil {
		return nil, err
	}
	if readOnly {
		return w, nil
	}
	if w.file, err = fsys.OpenFile(path, os.O_RDWR|os.O_CREATE); err != nil {
		return nil, err
	}
	// What was read may not be on the disk, where an older version could still
	// name a file that is about to be removed.
	if err := w.sync(); err != nil {
		return nil, errors.Join(err, w.close())
	}
	return w, nil
}

func (w *witness) lock()   { w.turn <- struct{}{} }
func (w *witness) unlock() { <-w.turn }

func (w *witness) close() error {
	if w.file == nil {
		return nil
	}
	return w.file.Close()
}

func (w *witness) note(name string, p syncedPrefix) error {
	w.lock()
	defer w.unlock()
	w.claims[name] = p
	return w.save(false)
}

// forget must come before a file is removed or rewritten.
func (w *witness) forget(name string) error {
	w.lock()
	defer w.unlock()
	if _, ok := w.claims[name]; !ok {
		return nil
	}
	delete(w.claims, name)
	return w.save(true)
}

func (w *witness) sync() error {
	if w.file == nil {
		return nil
	}
	w.lock()
	defer w.unlock()
	return w.save(true)
}

func (w *witness) save(durably bool) error {
	b := append(w.buf[:0], make([]byte, witnessHeaderBytes)...)
	for _, name := range slices.Sorted(maps.Keys(w.claims)) {
		b = binary.LittleEndian.AppendUint64(b, uint64(w.claims[name].size))
		b = binary.LittleEndian.AppendUint64(b, w.claims[name].sum)
		b = append(append(b, byte(len(name))), name...)
	}
	binary.LittleEndian.PutUint32(b[8:], uint32(len(b)-witnessHeaderBytes))
	binary.LittleEndian.PutUint64(b, xxhash.Sum64(b[8:]))
	w.buf = b
	if _, err := w.file.WriteAt(b, 0); err != nil || !durably {
		return err
	}
	return w.file.Sync()
}

func decodeClaims(b []byte) map[string]syncedPrefix {
	claims := map[string]syncedPrefix{}
	if len(b) < witnessHeaderBytes {
		return claims
	}
	end := witnessHeaderBytes + int64(binary.LittleEndian.Uint32(b[8:]))
	if end > int64(len(b)) || xxhash.Sum64(b[8:end]) != binary.LittleEndian.Uint64(b) {
		return claims
	}
	for b = b[witnessHeaderBytes:end]; len(b) >= witnessEntryBytes; {
		next := min(len(b), witnessEntryBytes+int(b[witnessEntryBytes-1]))
		if name := string(b[witnessEntryBytes:next]); isWitnessed(name) && name == filepath.Base(name) {
			claims[name] = syncedPrefix{size: int64(binary.LittleEndian.Uint64(b)), sum: binary.LittleEndian.Uint64(b[8:])}
		}
		b = b[next:]
	}
	return claims
}

// verify checks every claim against the disk.
func (w *witness) verify() error {
	w.lock()
	defer w.unlock()
	for _, name := range slices.Sorted(maps.Keys(w.claims)) {
		if err := w.claims[name].verify(w.fs, filepath.Join(w.dir, name)); err != nil {
			return err
		}
	}
	return nil
}

func (p syncedPrefix) verify(fsys vfs.FS, path string) error {
	f, err := fsys.OpenFile(path, os.O_RDONLY)
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: %q is missing", wire.ErrCorrupt, path)
	}
	if err != nil {
		return err
	}
	digest := xxhash.New()
	n, err := io.Copy(digest, io.NewSectionReader(f, 0, p.size))
	switch err = errors.Join(err, f.Close()); {
	case err != nil:
		return err
	case n < p.size:
		return fmt.Errorf("%w: %q has %d bytes, but %d were synced", wire.ErrCorrupt, path, n, p.size)
	case digest.Sum64() != p.sum:
		return fmt.Errorf("%w: the first %d bytes of %q are not those that were synced", wire.ErrCorrupt, p.size, path)
	}
	return nil
}
