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

// An index file is a row of entries. Integers are little-endian.
//
//	 0  first offset u64
//	 8  append time i64
//	16  position u32 | checksum u32    from xxhash64 of bytes 0-19, the salt and the entry's number
//
// An entry is saved only once its batch is durable, so it also tells recovery
// where it may begin.
const (
	entryBytes = 24
	atEntrySum = 20

	indexInterval = 32 << 10 // bytes of batches for each entry

	// The active segment's index is written, and synced, after this many bytes of
	// batches. That bounds what recovery reads after a kill, and after a power cut.
	checkpointInterval     = 256 << 10
	checkpointSyncInterval = 16 << 20
)

var le = binary.LittleEndian

// entry locates one batch.
type entry struct {
	spot
	time int64
}

// index holds an entry for about every indexInterval bytes of a segment, after
// the first batch, which needs none. It is only ever appended to, so a copy of
// the slice is a snapshot.
type index []entry

// note adds an entry for the batch that follows the last one noted, if one is due.
func (x *index) note(at spot, time int64) {
	last := 0
	if n := len(*x); n > 0 {
		last = (*x)[n-1].pos
	}
	if at.pos-last >= indexInterval {
		*x = append(*x, entry{at, time})
	}
}

// before returns the entries whose batches begin before pos.
func (x index) before(pos int) index {
	return x[:sort.Search(len(x), func(i int) bool { return x[i].pos >= pos })]
}

func entrySum(encoded []byte, salt uint64, number int) uint32 {
	var b [atEntrySum + 16]byte
	copy(b[:], encoded[:atEntrySum])
	le.PutUint64(b[atEntrySum:], salt)
	le.PutUint64(b[atEntrySum+8:], uint64(number))
	return uint32(xxhash.Sum64(b[:]))
}

// loadIndex returns the sound entries at the start of s's index file, which are
// none if it cannot be read, and whether they are all that the file holds.
func (p *Pool) loadIndex(s *segment) (x index, whole bool) {
	var encoded []byte
	err := p.withOpen(s.path(indexSuffix), os.O_RDONLY, func(f vfs.File) error {
		size, err := f.Size()
		if err != nil {
			return err
		}
		encoded = make([]byte, min(size, maxFileBytes/indexInterval*entryBytes))
		n, err := f.ReadAt(encoded, 0)
		if encoded = encoded[:n]; errors.Is(err, io.EOF) {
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
		if le.Uint32(encoded[atEntrySum:]) != entrySum(encoded, s.salt, len(x)) || pos > maxFileBytes {
			break
		}
		x = append(x, entry{spot{int(pos), wire.Offset(le.Uint64(encoded))}, int64(le.Uint64(encoded[8:]))})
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
		le.PutUint32(b[atEntrySum:], entrySum(b, s.salt, from+i))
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

// checkpoint counts the entries of the active index that have been saved.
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

// saveCheckpoint saves what is new in x if that stands for at least interval
// bytes. A failure costs only time later, since an index can be rebuilt.
func (l *Log) saveCheckpoint(s *segment, x index, c checkpoint, interval int) checkpoint {
	if x.lag(c.written) < interval {
		return c
	}
	sync := x.lag(c.synced) >= checkpointSyncInterval
	err := l.pool.saveIndex(s, x, c.written, sync)
	if err == nil && sync && c.synced == 0 {
		err = l.pool.syncDir(l.dir)
	}
	if err != nil {
		l.logger.Debug("cannot save an index", "file", s.path(indexSuffix), "error", err)
		return checkpoint{} // after a failed sync, every entry has to be written again
	}
	if c.written = len(x); sync {
		c.synced = len(x)
	}
	return c
}

// jump moves the walker to the last entry of x that the segment bears out, or
// else to the first batch. It returns the entries up to there.
func (w *walker) jump(x index) (index, error) {
	for x = x.before(len(w.data)); len(x) > 0; x = x[:len(x)-1] {
		e := x[len(x)-1]
		if err := w.touch(e.pos, e.pos+wire.HeaderBytes); err != nil {
			return nil, err
		}
		if h, _, err := w.header(e.pos); err == nil && h.Stamp().First == e.offset && h.Stamp().Time == e.time {
			w.at = e.spot
			return x, nil
		}
	}
	w.at = w.segment.first()
	return x, nil
}

// sealedIndex returns the index of the walker's segment, which is sealed. It
// rebuilds whatever the file lacks.
func (l *Log) sealedIndex(w *walker) (index, error) {
	if len(w.data) <= indexInterval {
		return nil, nil
	}
	if x := w.view.index.Load(); x != nil {
		return *x, nil
	}
	loaded, whole := l.pool.loadIndex(w.segment)
	x, err := w.jump(loaded)
	if err != nil {
		return nil, err
	}
	whole = whole && len(x) == len(loaded)
	for w.more() {
		p, err := w.next()
		if err != nil {
			return nil, err
		}
		if p.fault == nil {
			x.note(p.from, p.stamp.Time)
		}
	}
	if (!whole || len(x) != len(loaded)) && w.segment.end() > l.Start() && !l.closed.Load() {
		if err := l.pool.saveIndex(w.segment, x, 0, false); err != nil {
			l.logger.Debug("cannot save an index", "file", w.segment.path(indexSuffix), "error", err)
		}
	}
	kept := x // so that x stays off the heap when it is cached already
	w.view.index.Store(&kept)
	return x, nil
}
