package commitlog

import (
	"container/list"
	"errors"
	"io/fs"
	"os"
	"sync/atomic"

	"github.com/reel/reel/internal/vfs"
)

// Readers are handed bytes of a mapping without a copy, so a mapping must outlive its
// last reader, whether its segment is trimmed, its log is closed or the pool needs the
// room. Each read-only mapping therefore counts its pins, and the last release unmaps
// it.

// view is a read-only mapping of a segment. The pool pins it while it is the
// segment's current one, and the last release unmaps it. A view is never
// reused, so a stale pointer to one can only fail to pin it.
type view struct {
	pins atomic.Int32
	used atomic.Bool // pinned by a reader since evictViews last looked at it

	mapping vfs.Mapping // nil if there is nothing to map
	bytes   []byte
	covers  int                   // how much of the segment it stands for; more than len(bytes) if the file is short
	missing bool                  // the file does not exist
	index   atomic.Pointer[index] // of a sealed segment, once it has been searched

	segment *segment
	element *list.Element // in Pool.views; guarded by Pool.mu
}

// pin adds a pin, unless the last one is gone and the view is closed.
func (v *view) pin() bool {
	for {
		n := v.pins.Load()
		if n <= 0 {
			return false
		}
		if v.pins.CompareAndSwap(n, n+1) {
			return true
		}
	}
}

func (v *view) release() {
	pins := v.pins.Add(-1)
	if pins == 0 && v.mapping != nil {
		_ = v.mapping.Close() // read-only, so nothing is at stake
		v.index.Store(nil)
	}
}

// mappingSize is how much to map of an active segment of which need bytes are
// wanted. Mappings never move under their users, so a file that outgrows one
// gets another, and they grow fast to make that rare.
func mappingSize(need, segmentBytes int) int {
	const minBytes, factor = 64 << 10, 8
	return max(need, int(min(max(int64(need)*factor, minBytes), int64(segmentBytes))))
}

// view returns a pinned view that covers the first need bytes of s. If it has to
// make one, it maps want bytes.
func (p *Pool) view(s *segment, need, want int) (*view, error) {
	if v := s.view.Load(); v != nil && v.covers >= need && v.pin() {
		if !v.used.Load() {
			v.used.Store(true)
		}
		return v, nil
	}
	patches := s.patches.Load()
	v, err := p.mapSegment(s, need, want)
	if err != nil {
		return nil, err
	}
	p.changeViews(func() *view {
		if s.retired || s.patches.Load() != patches {
			return nil
		}
		old := p.detach(s)
		v.pins.Add(1)
		v.element = p.views.PushBack(v)
		s.view.Store(v)
		return old
	})
	return v, nil
}

// mapSegment returns a new view, which is pinned and which the pool does not keep.
func (p *Pool) mapSegment(s *segment, need, want int) (*view, error) {
	v := &view{segment: s, covers: want}
	err := p.withOpen(s.path(logSuffix), os.O_RDONLY, func(f vfs.File) error {
		size, err := f.Size()
		if err != nil {
			return err
		}
		if size < int64(need) || need == 0 {
			v.covers, want = need, int(min(size, int64(need)))
		}
		if want == 0 {
			return nil
		}
		v.mapping, err = f.Map(want, false)
		if err == nil {
			v.bytes = v.mapping.Bytes()
			v.covers = max(need, len(v.bytes)) // Windows maps no more than the file has
		}
		return err
	})
	if errors.Is(err, fs.ErrNotExist) {
		v.covers, v.missing = need, true
	} else if err != nil {
		return nil, err
	}
	v.pins.Store(1)
	return v, nil
}

// changeViews runs change under p.mu, and then releases the view that it
// returns, if any, and those that no longer fit under the cap.
func (p *Pool) changeViews(change func() *view) {
	p.mu.Lock()
	old := change()
	evicted := p.evictViews()
	p.mu.Unlock()
	if old != nil {
		old.release()
	}
	for _, v := range evicted {
		v.release()
	}
}

// evictViews detaches views until the mappings fit under the cap. The oldest
// goes first, but one that was used lately gets a second chance: that comes
// close to LRU, and costs readers no lock.
func (p *Pool) evictViews() (evicted []*view) {
	chances := p.views.Len()
	for p.views.Len() > 0 && p.views.Len()+p.writers > p.MaxMappings {
		v := p.views.Front().Value.(*view)
		inUse := chances > 0 && (v.used.Swap(false) || v.pins.Load() > 1)
		if inUse {
			chances--
			p.views.MoveToBack(v.element)
			continue
		}
		evicted = append(evicted, p.detach(v.segment))
	}
	return evicted
}

// detach takes away s's view, if any. The caller holds p.mu, and must release the view
// after unlocking.
func (p *Pool) detach(s *segment) *view {
	v := s.view.Swap(nil)
	if v != nil {
		p.views.Remove(v.element)
	}
	return v
}

// dropView drops s's view, so that the next reader looks at the file afresh.
func (p *Pool) dropView(s *segment) {
	p.changeViews(func() *view { return p.detach(s) })
}

// invalidate drops the view of a segment that has been patched. Nor does the pool keep a
// view that is being made meanwhile, which may show the file as it was.
func (p *Pool) invalidate(s *segment) {
	s.patches.Add(1)
	p.dropView(s)
}

// retire drops the view of a segment that is trimmed or closed. A reader that is still
// under way may map it again, but the pool does not keep that view.
func (p *Pool) retire(s *segment) {
	p.changeViews(func() *view {
		s.retired = true
		return p.detach(s)
	})
}

// addWriter counts a writable mapping, and reports whether there is room to keep it.
//
// The pool never evicts one. A mapping is what keeps the kernel from forgetting
// a failed write-back once the descriptor is closed, so it must outlive the
// sync of what was written through it. A log that finds no room syncs at once.
func (p *Pool) addWriter() (fits bool) {
	p.changeViews(func() *view {
		p.writers++
		fits = p.writers <= p.MaxMappings*3/4
		return nil
	})
	return fits
}

func (p *Pool) removeWriter() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.writers--
}

// crowded reports whether logs should give up writable mappings when they can.
func (p *Pool) mappingsScarce() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.writers > p.MaxMappings/2
}
