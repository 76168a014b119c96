package wire

import (
	"encoding/binary"
	"time"
)

// scanner takes values off the front of a buffer. Its failure is sticky and it
// then yields zeros, so that a decoder checks once, at the end.
type scanner struct {
	p   []byte
	bad bool
}

func (s *scanner) fail() { s.p, s.bad = nil, true }

func (s *scanner) uvarint() uint64 {
	if p := s.p; len(p) > 0 && p[0] < 0x80 {
		s.p = p[1:]
		return uint64(p[0])
	}
	v, n := binary.Uvarint(s.p)
	if n <= 0 {
		s.fail()
		return 0
	}
	s.p = s.p[n:]
	return v
}

func (s *scanner) varint() int64 {
	u := s.uvarint()
	return int64(u>>1) ^ -int64(u&1)
}

// take returns the next n bytes, capped so that appending to them is harmless.
func (s *scanner) take(n uint64) []byte {
	if n > uint64(len(s.p)) {
		s.fail()
		return nil
	}
	p := s.p[:n:n]
	s.p = s.p[n:]
	return p
}

func (s *scanner) bytes() []byte { return s.take(s.uvarint()) }

func (s *scanner) time() time.Time {
	sec, nsec := s.varint(), s.uvarint()
	if nsec >= uint64(time.Second) {
		s.fail()
		return time.Time{}
	}
	return time.Unix(sec, int64(nsec))
}

func appendBytes[T string | []byte](dst []byte, p T) []byte {
	return append(binary.AppendUvarint(dst, uint64(len(p))), p...)
}

func appendTime(dst []byte, t time.Time) []byte {
	return binary.AppendUvarint(binary.AppendVarint(dst, t.Unix()), uint64(t.Nanosecond()))
}

func uvarintLen(v int) int {
	n := 1
	for ; v >= 0x80; v >>= 7 {
		n++
	}
	return n
}
