package commitlog

import (
	"cmp"
	"math"
	"os"
	"path/filepath"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

const copyBufferBytes = 1 << 20

// survey is what a walk to the end of a segment finds.
type survey struct {
	end     spot      // of what is to be kept; a torn tail may follow
	damage  []piece   // before end
	durable int       // everything before this is known to have been synced
	times   timeRange // of the batches before end; first is after last if there are none
	index   index
}

// survey walks on to the end of the segment, and sorts its bad pieces into
// damage and a torn tail. A bad piece is damage if anything says that it was
// synced: w.least, or a later header. The first that nothing vouches for is
// where the tail tore, and all that follows it is unconfirmed too.
//
// The bytes before durable are known to be synced, and x is the index up to w.at.
func (w *walker) survey(x index, durable int) (survey, error) {
	s := survey{durable: durable, times: timeRange{math.MaxInt64, math.MinInt64}, index: x}
	var timesBefore []timeRange // for each bad piece
	for w.more() {
		p, err := w.nextChecked()
		if err != nil {
			return s, err
		}
		s.durable = max(s.durable, int(min(p.stamp.Synced, uint32(p.from.pos))))
		if p.fault != nil {
			s.damage, timesBefore = append(s.damage, p), append(timesBefore, s.times)
			continue
		}
		if p.from.offset < w.least {
			s.durable = p.to.pos
		}
		s.times = timeRange{min(s.times.first, p.stamp.Time), p.stamp.Time}
		s.index.note(p.from, p.stamp.Time)
	}
	s.end = w.at
	if w.segment.sealed() {
		return s, nil
	}
	for i, p := range s.damage {
		if p.from.pos >= s.durable && p.from.offset >= w.least {
			s.end, s.times, s.damage, s.index = p.from, timesBefore[i], s.damage[:i], s.index.before(p.from.pos)
			break
		}
	}
	return s, nil
}

// endsInDamage reports whether no sound batch follows the last damage.
func (s *survey) endsInDamage() bool {
	return len(s.damage) > 0 && s.damage[len(s.damage)-1].to == s.end
}

// recover sets a new Log's state from its directory.
func (l *Log) recover(m Mark) error {
	m.Synced = max(m.Synced, m.Start)
	found, err := l.pool.listSegments(l.dir, m.Start)
	if err != nil {
		return err
	}
	l.time = m.Time
	l.start.Store(uint64(m.Start))
	if len(found.segments) > 0 {
		l.segments.Store(&found.segments)
		err = l.recoverTail(m)
	} else {
		l.startEmpty(m)
	}
	if err != nil {
		return err
	}
	l.committed.set(l.tail.segment, l.tail.end)
	if l.replicated {
		l.Expose(m.Synced)
	}
	l.written.set(l.tail.segment, l.tail.end)
	l.announced.Store(uint64(l.tail.end.offset))
	if l.replicated {
		l.announced.Store(uint64(noEnd)) // its owner tells of commits, so there is never news
	}
	l.hotFrom.Store(l.written.position.Load())
	if err := l.recoverTime(); err != nil {
		return err
	}

	// Files below the start do no harm, so one that will not go is no reason to stay shut.
	err = l.pool.remove(found.leftovers...)
	if l.list()[0].base < m.Start {
		err = cmp.Or(err, l.Trim(m.Start))
	}
	if err != nil {
		l.logger.Warn("cannot finish a trim", "log", l.dir, "error", err)
	}
	return nil
}

// startEmpty starts a log that has no files.
func (l *Log) startEmpty(m Mark) {
	s := freshSegment(l.dir, m.Start, 0)
	l.segments.Store(&[]*segment{s})
	l.tail = tail{segment: s, end: s.first(), synced: s.first()}
	if m.Synced > m.Start {
		l.logger.Error("log has lost all of its files", "log", l.dir, "offsets", wire.Range{First: m.Start, End: m.Synced})
		l.startSegment(spot{gapBytes(m.Start, m.Synced), m.Synced})
	}
}

// recoverTail makes the last segment the active one, or seals it if it cannot go on.
func (l *Log) recoverTail(m Mark) error {
	s := l.list()[len(l.list())-1]
	w, err := l.pool.walkFile(s, m.Synced)
	if err != nil {
		return err
	}
	loaded, whole := l.pool.loadIndex(s)
	var found survey
	var sound int // entries of the index file
	err = w.guard(func() error {
		x, err := w.jump(loaded)
		if err == nil {
			sound = len(x)
			found, err = w.survey(x, w.at.pos)
		}
		return err
	})
	size := len(w.data)
	w.close()
	if err != nil {
		return err
	}
	for _, p := range found.damage {
		if damage := w.damage(&p); damage.Offsets.End > m.Start {
			l.logger.Error("log is damaged", "error", &damage)
		}
	}

	l.time = max(l.time, found.times.last)
	l.tail = tail{
		segment: s, file: &handle{path: s.path(logSuffix)}, end: found.end, synced: found.end,
		allocated: found.end.pos, index: found.index, saved: checkpoint{written: sound},
		unlisted: m.Synced <= s.base,
	}
	l.unsettled = true
	if !whole || len(loaded) > min(sound, len(found.index)) {
		// Entries past the cut must never come back to vouch for what is written there next.
		if err := l.pool.remove(s.path(indexSuffix)); err != nil {
			return err
		}
		l.tail.saved, l.tail.unlisted = checkpoint{}, true
		found.durable = min(found.durable, found.end.pos-1) // so that the directory is synced
	}
	if keep := min(found.end.pos, size); size > keep || found.durable < keep {
		if err := l.harden(max(found.durable, 0), keep); err != nil {
			return err
		}
	}
	l.tail.saved = l.saveCheckpoint(s, l.tail.index, l.tail.saved, checkpointInterval)

	// Nothing may be appended to damage whose extent is a guess, nor to a segment
	// that a trim was about to remove.
	end := found.end
	if found.endsInDamage() {
		lost := found.damage[len(found.damage)-1].from
		end.pos = max(end.pos, lost.pos+gapBytes(lost.offset, end.offset))
	} else if s.base >= m.Start || end.offset > m.Start {
		return nil
	}
	l.pool.closeFile(l.tail.file)
	l.startSegment(end)
	return nil
}

// harden cuts the active segment at end, and makes it durable from from on.
//
// A sync alone would not do. After one has failed, the kernel may go on showing
// bytes that it has given up on, and only writing them again brings them back.
func (l *Log) harden(from, end int) error {
	t := &l.tail
	err := l.pool.withOpen(t.file.path, os.O_RDWR, func(f vfs.File) error {
		if err := f.Truncate(int64(end)); err != nil {
			return err
		}
		buf := make([]byte, min(max(end-from, 0), copyBufferBytes))
		for pos := from; pos < end; pos += len(buf) {
			buf = buf[:min(len(buf), end-pos)]
			if n, err := f.ReadAt(buf, int64(pos)); n < len(buf) {
				return err
			}
			if err := writeForSync(f, buf, pos); err != nil {
				return err
			}
		}
		return f.Sync()
	})
	if err == nil && t.unlisted {
		err = cmp.Or(l.pool.syncDir(l.dir), l.pool.syncDir(filepath.Dir(l.dir)))
	}
	t.unlisted, l.unsettled = false, false
	return err
}

// recoverTime takes the latest append time from the segment before the active
// one, if that has no batch to give it.
func (l *Log) recoverTime() error {
	segments := l.list()
	if l.tail.end.pos > 0 || len(segments) < 2 {
		return nil
	}
	last, _, err := l.lastTime(segments[len(segments)-2])
	l.time = max(l.time, last)
	return err
}
