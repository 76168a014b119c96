package commitlog

import (
	"encoding/binary"
	"errors"
	"io"
	"os"
	"sort"

	"github.com/cespare/xxhash/v2"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

// Batches vary in size, so finding one means walking from a known position. A sparse
// index keeps that walk short. It is only a hint: an entry is used only if the batch's
// own header agrees with it, and what is missing is rebuilt from the segment.
//
// An index file is entries laid end to end. Integers are little-endian.
//
//	 0  first offset u64
//	 8  append time i64
//	16  position u32 | checksum u32    from xxhash64 of bytes 0-19, the salt and the entry's number
//
// An entry is saved only once its batch is durable, so it also tells recovery
// where it may begin.
const (
	entryBytes      = 24
	atEntryChecksum = 20

	indexInterval = 32 << 10 // bytes of batches for each entry

	// The active segment's index is written, and synced, after this many bytes of
	// batches. That bounds what recovery reads after a kill, and after a power cut.
	checkpointInterval     = 256 << 10
	checkpointSyncInterval = 16 << 20
)

var le = binary.LittleEndian

// indexEntry locates one batch.
type indexEntry struct {
	boundary
	time int64
}

// index holds an entry for about every indexInterval bytes of a segment, after
// the first batch, which needs none. It is only ever appended to, so a copy of
// the slice is a snapshot.
type index []indexEntry

// maybeAdd adds an entry for the batch at a boundary, if that lies at least
// indexInterval past the last entry.
func (x *index) maybeAdd(at boundary, time int64) {
	last := 0
	if n := len(*x); n > 0 {
		last = (*x)[n-1].pos
	}
	if at.pos-last >= indexInterval {
		*x = append(*x, indexEntry{at, time})
	}
}

// before returns the entries whose batches begin before pos.
func (x index) before(pos int) index {
	return x[:sort.Search(len(x), func(i int) bool { return x[i].pos >= pos })]
}

// entryChecksum covers the salt and the entry's number too, so an entry from another
// file or another place in this one fails it.
func entryChecksum(encoded []byte, salt uint64, number int) uint32 {
	var b [atEntryChecksum + 16]byte
	copy(b[:], encoded[:atEntryChecksum])
	le.PutUint64(b[atEntryChecksum:], salt)
	le.PutUint64(b[atEntryChecksum+8:], uint64(number))
	return uint32(xxhash.Sum64(b[:]))
}

// loadIndex returns the entries of s's index file, up to the first that is invalid, and
// whether those are all that the file holds. A file that cannot be read gives none.
func (p *Pool) loadIndex(s *segment) (x index, whole bool) {
	var encoded []byte
	err := p.withOpen(s.path(indexSuffix), os.O_RDONLY, func(f vfs.File) error {
		size, err := f.Size()
		if err != nil {
			return err
		}
		encoded = make([]byte, min(size, maxFileBytes/indexInterval*entryBytes))
		n, err := f.ReadAt(encoded, 0)
		encoded = encoded[:n]
		if errors.Is(err, io.EOF) {
			return nil
		}
		return err
	})
	if err != nil {
		return nil, errors.Is(err, os.ErrNotExist)
	}
	x = make(index, 0, len(encoded)/entryBytes)
	for ; len(encoded) >= entryBytes; encoded = encoded[entryBytes:] {
		pos := le.Uint32(encoded[16:])
		if le.Uint32(encoded[atEntryChecksum:]) != entryChecksum(encoded, s.salt, len(x)) || pos > maxFileBytes {
			break
		}
		x = append(x, indexEntry{boundary{int(pos), wire.Offset(le.Uint64(encoded))}, int64(le.Uint64(encoded[8:]))})
	}
	return x, len(encoded) == 0
}

// saveIndex writes the entries of x from the given one on. Writing from the
// first replaces the file's contents.
func (p *Pool) saveIndex(s *segment, x index, from int, sync bool) error {
	encoded := make([]byte, (len(x)-from)*entryBytes)
	for i, e := range x[from:] {
		b := encoded[i*entryBytes:]
		le.PutUint64(b, uint64(e.offset))
		le.PutUint64(b[8:], uint64(e.time))
		le.PutUint32(b[16:], uint32(e.pos))
		le.PutUint32(b[atEntryChecksum:], entryChecksum(b, s.salt, from+i))
	}
	return p.withOpen(s.path(indexSuffix), os.O_RDWR|os.O_CREATE, func(f vfs.File) error {
		_, err := f.WriteAt(encoded, int64(from*entryBytes))
		if err == nil && from == 0 {
			err = f.Truncate(int64(len(encoded)))
		}
		if err == nil && sync {
			err = f.Sync()
		}
		return err
	})
}

// checkpoint counts the entries of the active index that are written to its file, and
// those that are synced.
type checkpoint struct{ written, synced int }

// lag returns how many bytes of batches the entries after the first n stand for.
func (x index) lag(n int) int {
	switch {
	case n >= len(x):
		return 0
	case n == 0:
		return x[len(x)-1].pos
	}
	return x[len(x)-1].pos - x[n-1].pos
}

// saveIndex saves the new entries of the index, if they stand for at least interval
// bytes of batches, and updates saved. It does I/O, so once the log is open it is called
// without mu, on a copy. A failure costs only time later, since an index can be rebuilt.
func (a *activeSegment) saveIndex(s *shared, interval int) {
	if a.index.lag(a.saved.written) < interval {
		return
	}
	sync := a.index.lag(a.saved.synced) >= checkpointSyncInterval
	err := s.pool.saveIndex(a.segment, a.index, a.saved.written, sync)
	if err == nil && sync && a.saved.synced == 0 {
		err = s.pool.syncDir(s.dir)
	}
	if err != nil {
		s.logger.Debug("cannot save an index", "file", a.path(indexSuffix), "error", err)
		a.saved = checkpoint{} // after a failed sync, every entry has to be written again
		return
	}
	a.saved.written = len(a.index)
	if sync {
		a.saved.synced = len(a.index)
	}
}

// seekIndexed moves the walker to the last entry of x that agrees with its batch's
// header, or else to the first batch. It returns the entries up to there.
func (w *walker) seekIndexed(x index) (index, error) {
	for x = x.before(len(w.data)); len(x) > 0; x = x[:len(x)-1] {
		e := x[len(x)-1]
		if err := w.prefault(e.pos, e.pos+wire.HeaderBytes); err != nil {
			if _, err := w.asDamage(err); err != nil {
				return nil, err
			}
			continue
		}
		if h, _, err := w.header(e.pos); err == nil && h.Stamp().First == e.offset && h.Stamp().Time == e.time {
			w.at = e.boundary
			return x, nil
		}
	}
	w.at = w.segment.first()
	return x, nil
}
