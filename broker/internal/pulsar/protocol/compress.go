package protocol

import (
	"bytes"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/klauspost/compress/s2"
	"github.com/klauspost/compress/zlib"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"

	"github.com/reel/reel/wire"
)

// Compression is how the payload of an entry is compressed.
type Compression int32

// The codecs. LZ4 and Snappy are raw blocks, not streams.
const (
	Uncompressed Compression = iota
	LZ4
	Zlib
	Zstd
	Snappy
)

// Both coders are safe for concurrent use, and start no goroutine when used
// through EncodeAll and DecodeAll.
var (
	zstdEncoder = sync.OnceValues(func() (*zstd.Encoder, error) { return zstd.NewWriter(nil) })
	zstdDecoder = sync.OnceValues(func() (*zstd.Decoder, error) {
		return zstd.NewReader(nil, zstd.WithDecoderConcurrency(0),
			zstd.WithDecoderMaxMemory(wire.MaxBatchBytes), zstd.WithDecodeAllCapLimit(true))
	})
)

// AppendZstd appends p, compressed with [Zstd].
func AppendZstd(dst, p []byte) ([]byte, error) {
	encoder, err := zstdEncoder()
	if err != nil {
		return dst, err
	}
	return encoder.EncodeAll(p, dst), nil
}

// Decompress returns the size bytes that packed stands for. It reuses buf, and
// spends no more memory than size, which may be at most [wire.MaxBatchBytes].
func (c Compression) Decompress(buf, packed []byte, size uint32) ([]byte, error) {
	if c < LZ4 || c > Snappy {
		return buf, fmt.Errorf("%w compression %d", wire.ErrUnsupported, c)
	}
	if size > wire.MaxBatchBytes {
		return buf, fmt.Errorf("%w: entry would decompress to %d bytes, over the limit of %d",
			wire.ErrTooLarge, size, wire.MaxBatchBytes)
	}
	buf = slices.Grow(buf[:0], int(size))[:size]
	if size == 0 {
		return buf, nil // clients differ on how nothing is compressed
	}
	n, err := c.fill(buf, packed)
	if err != nil {
		return buf, fmt.Errorf("%w: entry does not decompress: %w", wire.ErrCorrupt, err)
	}
	if n != len(buf) {
		return buf, fmt.Errorf("%w: entry decompresses to %d bytes, not the stated %d", wire.ErrCorrupt, n, size)
	}
	return buf, nil
}

// fill decompresses into buf, and returns the size of the plain bytes.
func (c Compression) fill(buf, packed []byte) (int, error) {
	switch c {
	case LZ4:
		return lz4.UncompressBlock(packed, buf)
	case Zlib:
		r, err := zlib.NewReader(bytes.NewReader(packed))
		if err != nil {
			return 0, err
		}
		n, err := io.ReadFull(r, buf)
		// The Java client flushes its stream and never ends it, so only more bytes are wrong.
		extra, _ := r.Read(make([]byte, 1))
		return n + extra, err
	case Zstd:
		decoder, err := zstdDecoder()
		if err != nil {
			return 0, err
		}
		out, err := decoder.DecodeAll(packed, buf[:0:len(buf)])
		copy(buf, out) // in case it has moved
		return len(out), err
	default:
		n, err := s2.DecodedLen(packed)
		if err == nil && n == len(buf) {
			_, err = s2.Decode(buf, packed)
		}
		return n, err
	}
}
