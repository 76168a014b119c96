package dispatch

import (
	"slices"
	"sort"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/wire"
)

// flight is messages of one word that one consumer holds on the same terms.
type flight struct {
	cursor.Word
	terms
}

type terms struct {
	lane     *lane
	deadline Instant
	pass     wire.Pass
	size     int32 // bytes for each message
	seen     bool  // handed over to the application
}

// flights is what a consumer holds, in order of Base. Settling a message clears
// a bit, so that acks in any order split nothing.
type flights struct {
	buf  []flight
	head int // buf is empty before this, so that acks in order move nothing
}

func (fs *flights) all() []flight { return fs.buf[fs.head:] }

// search returns the place in buf of the first flight that is not wholly below o.
func (fs *flights) search(o wire.Offset) int {
	all, base := fs.all(), cursor.WordOf(o).Base
	if len(all) == 0 || all[0].Base >= base {
		return fs.head
	}
	return fs.head + sort.Search(len(all), func(i int) bool { return all[i].Base >= base })
}

func (fs *flights) add(f flight) {
	if len(fs.buf) == cap(fs.buf) && fs.head > len(fs.buf)/2 {
		fs.buf, fs.head = fs.buf[:copy(fs.buf, fs.all())], 0
	}
	i := len(fs.buf)
	if i > fs.head && fs.buf[i-1].Base > f.Base {
		i = fs.search(f.Base + 64)
	}
	for j := i - 1; j >= fs.head && fs.buf[j].Base == f.Base; j-- {
		if fs.buf[j].terms == f.terms {
			fs.buf[j].Bits |= f.Bits
			return
		}
	}
	fs.buf = slices.Insert(fs.buf, i, f)
}

// extract removes the messages in r of which pick returns the bits, and appends
// them to dst.
func (fs *flights) extract(dst []flight, r wire.Range, pick func(*flight) uint64) []flight {
	from := fs.search(r.First)
	to, emptied := from, false
	for ; to < len(fs.buf) && fs.buf[to].Base < r.End; to++ {
		f := &fs.buf[to]
		if w := f.Within(r).And(pick(f)); w.Bits != 0 {
			dst = append(dst, flight{w, f.terms})
			f.Bits &^= w.Bits
			emptied = emptied || f.Bits == 0
		}
	}
	if emptied {
		fs.compact(from, to)
	}
	return dst
}

// compact drops the empty flights in buf[from:to], moving the shorter side.
func (fs *flights) compact(from, to int) {
	kept := from + len(slices.DeleteFunc(fs.buf[from:to], func(f flight) bool { return f.Bits == 0 }))
	if n := to - kept; kept-fs.head < len(fs.buf)-to {
		copy(fs.buf[fs.head+n:], fs.buf[fs.head:kept])
		fs.head += n
	} else {
		fs.buf = append(fs.buf[:kept], fs.buf[to:]...)
	}
}

// inPass returns a pick for the deliveries of pass p.
func inPass(p wire.Pass) func(*flight) uint64 {
	return func(f *flight) uint64 { return bitsIf(p == wire.AnyPass || f.pass == p) }
}

func bitsIf(all bool) uint64 {
	if all {
		return ^uint64(0)
	}
	return 0
}
