package client

import (
	"math"
	"slices"
	"sort"
)

// allOffsets is the range that has every offset.
var allOffsets = Range{End: math.MaxUint64}

// offsetSet is a set of offsets, kept as runs that are in order and do not touch. It
// suits what a consumer holds, which grows at one end and mostly shrinks at the other.
// The zero value is empty.
type offsetSet struct{ runs []Range }

func (s *offsetSet) empty() bool { return len(s.runs) == 0 }

// overlap returns i and j such that s.runs[i:j] are the runs that share an offset with r.
func (s *offsetSet) overlap(r Range) (i, j int) {
	i = sort.Search(len(s.runs), func(i int) bool { return s.runs[i].End > r.First })
	for j = i; j < len(s.runs) && max(s.runs[j].First, r.First) < r.End; {
		j++
	}
	return i, j
}

// add adds r, which is not empty.
func (s *offsetSet) add(r Range) {
	if n := len(s.runs); n > 0 && s.runs[n-1].End == r.First {
		s.runs[n-1].End = r.End
		return
	}
	i, j := s.overlap(Range{First: max(r.First, 1) - 1, End: r.End + 1}) // with the runs that touch r
	if i < j {
		r = Range{First: min(r.First, s.runs[i].First), End: max(r.End, s.runs[j-1].End)}
	}
	s.runs = slices.Replace(s.runs, i, j, r)
}

func (s *offsetSet) remove(r Range) {
	i, j := s.overlap(r)
	if i == j {
		return
	}
	left := make([]Range, 0, 2)
	if first := s.runs[i].First; first < r.First {
		left = append(left, Range{First: first, End: r.First})
	}
	if end := s.runs[j-1].End; end > r.End {
		left = append(left, Range{First: r.End, End: end})
	}
	// A short list is moved up, which keeps its memory. For a long one that would make
	// settling in order take quadratic time.
	const short = 1024
	if i == 0 && len(left) == 0 && len(s.runs)-j > short {
		s.runs = s.runs[j:]
	} else {
		s.runs = slices.Replace(s.runs, i, j, left...)
	}
}

// within returns a copy of the runs of s's offsets that are in r, or nil if there are none.
func (s *offsetSet) within(r Range) (runs []Range) {
	i, j := s.overlap(r)
	for _, run := range s.runs[i:j] {
		runs = append(runs, Range{First: max(run.First, r.First), End: min(run.End, r.End)})
	}
	return runs
}

// moveTo moves all of s's offsets to dst.
func (s *offsetSet) moveTo(dst *offsetSet) {
	for _, run := range s.runs {
		dst.add(run)
	}
	s.runs = s.runs[:0]
}
