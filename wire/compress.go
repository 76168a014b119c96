package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/klauspost/compress/s2"
	"github.com/klauspost/compress/zstd"
)

// Compression is a way to compress the records of a batch. Compressed records
// are their plain length as a uvarint, then one Zstandard frame or one S2 block.
type Compression uint8

const (
	// Uncompressed is the default.
	Uncompressed Compression = iota
	// Zstd gives the smaller batches.
	Zstd
	// S2 is the faster.
	S2
)

var compressionNames = []string{"none", "zstd", "s2"}

// String returns what MarshalText does.
func (c Compression) String() string { return enumName(compressionNames, c) }

// MarshalText returns "none", "zstd" or "s2".
func (c Compression) MarshalText() ([]byte, error) { return []byte(c.String()), nil }

// UnmarshalText reads what MarshalText writes.
func (c *Compression) UnmarshalText(text []byte) error {
	return parseEnum(c, "compression", compressionNames, text)
}

// Neither the decoder nor an encoder starts a goroutine. Making one can fail only
// for a bad option, which would be a bug here.
//
// DecodeAll and EncodeAll both use a channel, and one that is made inside a
// testing/synctest bubble kills the process when it is used outside. So the
// decoder, which is cheap, is made up front, and encoders are used as streams.
var (
	zstdDecoder = must(zstd.NewReader(nil, zstd.WithDecoderConcurrency(0),
		zstd.WithDecoderMaxMemory(MaxBatchBytes), zstd.WithDecodeAllCapLimit(true)))
	zstdEncoders = sync.Pool{New: func() any {
		return &zstdEncoder{stream: must(zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1),
			zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false)))}
	}}
)

type zstdEncoder struct {
	stream *zstd.Encoder
	out    bytes.Buffer
}

func appendZstd(dst, records []byte) []byte {
	e := zstdEncoders.Get().(*zstdEncoder)
	defer zstdEncoders.Put(e)
	e.out.Reset()
	e.stream.ResetContentSize(&e.out, int64(len(records)))
	_, err := e.stream.Write(records)
	must(e.stream, errors.Join(err, e.stream.Close())) // a Buffer takes every write
	return append(dst, e.out.Bytes()...)
}

func must[T *zstd.Encoder | *zstd.Decoder](coder T, err error) T {
	if err != nil {
		panic(err)
	}
	return coder
}

// Compression returns how b's records are compressed.
func (b Batch) Compression() Compression {
	switch flags := b.Flags(); {
	case flags&FlagZstd != 0:
		return Zstd
	case flags&FlagS2 != 0:
		return S2
	}
	return Uncompressed
}

func (c Compression) flag() Flags { return bit(c == Zstd, FlagZstd) | bit(c == S2, FlagS2) }

func (c Compression) compress(dst, records []byte) []byte {
	dst = binary.AppendUvarint(dst, uint64(len(records)))
	if c == Zstd {
		return appendZstd(dst, records)
	}
	dst = slices.Grow(dst, s2.MaxEncodedLen(len(records)))
	return dst[:len(dst)+len(s2.Encode(dst[len(dst):cap(dst)], records))]
}

// decompress reuses buf, and spends no more memory than the stated length,
// which may be at most limit.
func decompress(buf, packed []byte, flags Flags, limit int) ([]byte, error) {
	in := scanner{p: packed}
	size := in.uvarint()
	if size > uint64(limit) {
		return buf, fmt.Errorf("%w: batch would decompress to over the limit of %d bytes", ErrTooLarge, MaxBatchBytes)
	}
	buf = slices.Grow(buf[:0], int(size))
	var out []byte
	var err error
	switch flags & compressedFlags {
	case FlagZstd:
		out, err = zstdDecoder.DecodeAll(in.p, buf)
	case FlagS2:
		if n, lenErr := s2.DecodedLen(in.p); lenErr != nil || uint64(n) != size {
			return buf, corrupt("compressed records have the wrong length")
		}
		out, err = s2.Decode(buf, in.p)
	default:
		return buf, corrupt("batch names two compressions")
	}
	if err != nil {
		return buf, corrupt("records do not decompress: " + err.Error())
	}
	if in.bad || uint64(len(out)) != size {
		return buf, corrupt("compressed records have the wrong length")
	}
	return out, nil
}
