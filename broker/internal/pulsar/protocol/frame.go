package protocol

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/reel/reel/wire"
)

// A frame is a command and, for SEND and MESSAGE, an entry. Integers are
// big-endian, and structures are Protocol Buffers.
//
//	size u32                                 of the rest of the frame
//	size u32 | command
//	0x0e02 u16 | size u32 | Stamp            optional, and only in MESSAGE
//	0x0e01 u16 | CRC-32C u32                 of all that follows; optional in SEND
//	size u32 | Metadata | payload
const (
	magicChecksum = 0x0e01
	magicStamp    = 0x0e02

	// FramePadding is how far a frame may exceed the limit on a message's size.
	FramePadding = 10 << 10
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// ErrChecksum means that an entry was damaged on its way.
var ErrChecksum = fmt.Errorf("%w: an entry fails its checksum", wire.ErrCorrupt)

// Command is a pointer to one of this package's command structures.
type Command interface {
	structure
	kind() protowire.Number
}

// envelope is a command's type, and its body in the field of that number.
type envelope struct {
	kind int32
	body Command
}

func (e *envelope) fields(c *Coder) {
	num(c, 1, always, &e.kind)
	if e.body != nil {
		c.nested(protowire.Number(e.kind), e.body)
	}
}

// ReadSize reads the start of a frame, and returns the size of the rest of it.
func ReadSize(r io.Reader, limit int) (int, error) {
	var p [4]byte
	if _, err := io.ReadFull(r, p[:]); err != nil {
		return 0, err
	}
	n := binary.BigEndian.Uint32(p[:])
	if uint64(n) > uint64(limit) {
		return 0, fmt.Errorf("%w: frame of %d bytes is over the limit of %d", wire.ErrTooLarge, n, limit)
	}
	return int(n), nil
}

// Command decodes a frame that is given without its size. What follows the
// command is for [Coder.Entry].
func (c *Coder) Command(frame []byte) (cmd Command, rest []byte, err error) {
	head, rest, ok := cutSized(frame)
	if !ok {
		return nil, nil, malformed("the size of a command")
	}
	// The type may come after the body, so it takes a pass of its own.
	var e envelope
	if err := c.decode(head, &e); err != nil {
		return nil, nil, err
	}
	kind := e.kind
	e.body = newCommand(protowire.Number(kind))
	if e.body == nil {
		return nil, nil, fmt.Errorf("%w command of type %d", wire.ErrUnsupported, kind)
	}
	if err := c.decode(head, &e); err != nil {
		return nil, nil, err
	}
	return e.body, rest, nil
}

// Entry checks and decodes what follows a SEND or a MESSAGE.
func (c *Coder) Entry(p []byte, m *Metadata) (payload []byte, err error) {
	if hasMagic(p, magicStamp) {
		_, p, _ = cutSized(p[2:])
	}
	if hasMagic(p, magicChecksum) {
		if crc32.Checksum(p[6:], castagnoli) != binary.BigEndian.Uint32(p[2:]) {
			return nil, ErrChecksum
		}
		p = p[6:]
	}
	head, payload, ok := cutSized(p)
	if !ok {
		return nil, malformed("the size of an entry's metadata")
	}
	return payload, c.Metadata(head, m)
}

func hasMagic(p []byte, magic uint16) bool { return len(p) >= 6 && binary.BigEndian.Uint16(p) == magic }

// AppendCommand appends a frame that has no entry.
func (c *Coder) AppendCommand(dst []byte, cmd Command) []byte {
	start := len(dst)
	dst = c.appendSized(append(dst, 0, 0, 0, 0), &envelope{int32(cmd.kind()), cmd})
	putSize(dst[start:])
	return dst
}

// Stamp is Pulsar's broker entry metadata: what a broker adds to an entry, for
// clients that ask.
type Stamp struct {
	Time int64
	// Index is the running number of the entry's last message.
	Index Optional[uint64]
}

func (m *Stamp) fields(c *Coder) {
	num(c, 1, always, &m.Time)
	optionalNum(c, 2, &m.Index)
}

// AppendEntry appends a frame that has an entry. The stamp may be nil.
func (c *Coder) AppendEntry(dst []byte, cmd Command, stamp *Stamp, m *Metadata, payload []byte) []byte {
	start := len(dst)
	dst = c.AppendCommand(dst, cmd)
	if stamp != nil {
		dst = c.appendSized(binary.BigEndian.AppendUint16(dst, magicStamp), stamp)
	}
	dst = append(binary.BigEndian.AppendUint16(dst, magicChecksum), 0, 0, 0, 0)
	checked := len(dst)
	dst = append(c.appendSized(dst, m), payload...)
	binary.BigEndian.PutUint32(dst[checked-4:], crc32.Checksum(dst[checked:], castagnoli))
	putSize(dst[start:])
	return dst
}
