package wire

import "encoding/binary"

// Repack appends to dst batches that hold the messages of spans, which rise.
// A loaded batch is copied as it is if most of it is wanted and it has none of
// the flags in avoid. Of any other, the wanted records are copied, uncompressed,
// to a new batch. If they are not consecutive that batch is sparse: a uvarint
// before each record counts the offsets left out before it.
func (u *Unpacker) Repack(dst []byte, spans []Span, avoid Flags) ([]byte, error) {
	for b := range Batches(u.run) {
		var here []Span
		here, spans = spansIn(b.Offsets(), spans)
		switch wanted := countIn(b.Offsets(), here); {
		case wanted == 0:
		case passes(b, wanted, avoid):
			dst = append(dst, b.b...)
		default:
			var err error
			if dst, err = u.appendSelection(dst, b, here); err != nil {
				return dst, err
			}
		}
		if len(spans) == 0 {
			break
		}
	}
	return dst, nil
}

// Verbatim returns the stretch of the loaded batches that Repack would copy, if
// it would do no more than that.
func (u *Unpacker) Verbatim(spans []Span, avoid Flags) ([]byte, bool) {
	from, to := 0, 0
	for b := range Batches(u.run) {
		var here []Span
		here, spans = spansIn(b.Offsets(), spans)
		wanted := countIn(b.Offsets(), here)
		if wanted == 0 && from == to {
			from += len(b.b)
		} else if wanted == 0 || !passes(b, wanted, avoid) {
			return nil, false
		}
		if to += len(b.b); len(spans) == 0 {
			break
		}
	}
	return u.run[from:to], true
}

// Covering returns the stretch of the loaded batches from the one that holds the
// first message of spans to the one that holds the last.
func (u *Unpacker) Covering(spans []Span) []byte {
	from, to := 0, 0
	for b := range Batches(u.run) {
		if b.Offsets().First >= spans[len(spans)-1].End {
			break
		}
		if to += len(b.b); b.Offsets().End <= spans[0].First {
			from = to
		}
	}
	return u.run[from:to]
}

// passes reports whether b is sent as it is.
func passes(b Batch, wanted int, avoid Flags) bool {
	return 2*wanted > b.Count() && b.Flags()&avoid == 0
}

// spansIn returns the spans that touch r, and those that reach past it.
func spansIn(r Range, spans []Span) (here, rest []Span) {
	n := 0
	for n < len(spans) && spans[n].First < r.End {
		n++
	}
	if n > 0 && spans[n-1].End > r.End {
		return spans[:n], spans[n-1:]
	}
	return spans[:n], spans[n:]
}

func countIn(r Range, spans []Span) int {
	n := 0
	for _, s := range spans {
		n += int(s.within(r).Len())
	}
	return n
}

func (r Range) within(outer Range) Range {
	return Range{max(r.First, outer.First), min(r.End, outer.End)}
}

func (u *Unpacker) appendSelection(dst []byte, b Batch, spans []Span) ([]byte, error) {
	_, records, err := b.split()
	if err != nil {
		return dst, err
	}
	start, stamp := len(dst), b.Stamp()
	dst = append(dst, b.b[:len(b.b)-len(records)]...) // the header and extensions
	stamp.First = max(stamp.First, spans[0].First)
	next, flags := stamp.First, b.Flags()&^compressedFlags
	if len(spans) > 1 {
		flags |= flagSparse
	}
	for _, s := range spans {
		r := s.within(b.Offsets())
		for o := r.First; o < r.End; o++ {
			if err := u.seek(o); err != nil {
				return dst, err
			}
			before := u.decoder.in.p
			if err := u.decoder.Skip(); err != nil {
				return dst, err
			}
			if flags&flagSparse != 0 {
				dst = binary.AppendUvarint(dst, uint64(o-next))
			}
			dst, next = append(dst, before[:len(before)-len(u.decoder.in.p)]...), o+1
		}
	}
	if len(dst)-start > MaxBatchBytes {
		// Only the gaps can have made it so large. Halves have fewer.
		half := len(spans) / 2
		if dst, err = u.appendSelection(dst[:start], b, spans[:half]); err != nil {
			return dst, err
		}
		return u.appendSelection(dst, b, spans[half:])
	}
	describe(dst[start:], KindData, flags, int(next-stamp.First)).stamped(stamp)
	return dst, nil
}
