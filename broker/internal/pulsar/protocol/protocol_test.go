package protocol

import (
	"bytes"
	"encoding/hex"
	"errors"
	"reflect"
	"testing"

	"github.com/klauspost/compress/s2"
	"github.com/klauspost/compress/zlib"
	"github.com/pierrec/lz4/v4"

	"github.com/reel/reel/wire"
)

func unhex(t testing.TB, s string) []byte {
	t.Helper()
	p, err := hex.DecodeString(s)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

// framed puts a command's size before it.
func framed(command []byte) []byte {
	p := append(make([]byte, 4), command...)
	putSize(p)
	return p
}

func TestCommandsHaveTheirRequiredFieldsEvenWhenZero(t *testing.T) {
	for want, cmd := range map[string]Command{
		"0812920100":                                 &Ping{},
		"080d6a020800":                               &Success{},
		"080e7206080010001a00":                       &Error{Failure: &Failure{}},
		"08118a01080800120018002200":                 &ProducerReply{},
		"08094a110800120d080010ffffffffffffffffff01": &Message{ID: MessageID{Entry: -1}},
	} {
		var c Coder
		if got := c.AppendCommand(nil, cmd); !bytes.Equal(got, framed(framed(unhex(t, want)))) {
			t.Errorf("%T is %x, want %s after the two sizes", cmd, got, want)
		}
	}
}

// populate sets every exported field below v to something other than zero.
func populate(v reflect.Value, n *int64) {
	*n++
	switch v.Kind() {
	case reflect.Bool:
		v.SetBool(true)
	case reflect.Int32, reflect.Int64:
		v.SetInt(-*n)
	case reflect.Uint8, reflect.Uint32, reflect.Uint64:
		v.SetUint(uint64(*n))
	case reflect.String:
		v.SetString(string(bytes.Repeat([]byte{'a'}, 50+int(*n)))) // so that some lengths take two bytes
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		populate(v.Elem(), n)
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 2, 2))
		populate(v.Index(0), n)
		populate(v.Index(1), n)
	default:
		for i := range v.NumField() {
			if v.Field(i).CanSet() {
				populate(v.Field(i), n)
			}
		}
	}
}

func TestEveryFieldSurvivesAFrame(t *testing.T) {
	var c Coder
	var meta, gotMeta Metadata
	populate(reflect.ValueOf(&meta).Elem(), new(int64))
	for kind := range commands {
		cmd := newCommand(kind)
		populate(reflect.ValueOf(cmd).Elem(), new(int64))
		frame := c.AppendEntry(nil, cmd, &Stamp{Time: 1}, &meta, []byte("payload"))
		got, rest, err := c.Command(frame[4:])
		if err != nil || !reflect.DeepEqual(got, cmd) {
			t.Fatalf("got %+v, %v; want %+v", got, err, cmd)
		}
		payload, err := c.Entry(rest, &gotMeta)
		if err != nil || string(payload) != "payload" || !reflect.DeepEqual(gotMeta, meta) {
			t.Fatalf("got %+v, %q, %v; want %+v", gotMeta, payload, err, meta)
		}
	}
}

func TestDecodingAcceptsOtherEncodersChoices(t *testing.T) {
	// The body before the type, a packed ack set, and a field from the future.
	ack := unhex(t, "5213"+"0807"+"1000"+"1a08080010092a020506"+"9a06020000"+"080a")
	got, _, err := new(Coder).Command(framed(ack))
	want := &Ack{Consumer: 7, IDs: []MessageID{{Entry: 9, AckSet: AckSet{5, 6}}}}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v, %v; want %+v", got, err, want)
	}
}

func TestBadFramesAreNamed(t *testing.T) {
	var c Coder
	crowd := c.AppendCommand(nil, &Ack{IDs: make([]MessageID, maxElements+1)})[4:]
	for name, test := range map[string]struct {
		frame []byte
		want  error
	}{
		"no size":            {[]byte{0}, wire.ErrCorrupt},
		"size past the end":  {[]byte{0, 0, 0, 9, 1}, wire.ErrCorrupt},
		"unknown type":       {framed(unhex(t, "087f")), wire.ErrUnsupported},
		"text for a number":  {framed(unhex(t, "080d6a020a00")), wire.ErrCorrupt},
		"body cut short":     {framed(unhex(t, "080d6a05")), wire.ErrCorrupt},
		"too many in a list": {crowd, wire.ErrTooLarge},
	} {
		if _, _, err := c.Command(test.frame); !errors.Is(err, test.want) {
			t.Errorf("%s: got %v, want %v", name, err, test.want)
		}
	}
	frame := c.AppendEntry(nil, &Send{}, nil, &Metadata{}, []byte("payload"))
	frame[len(frame)-1]++
	_, rest, _ := c.Command(frame[4:])
	if _, err := c.Entry(rest, new(Metadata)); !errors.Is(err, ErrChecksum) {
		t.Errorf("a changed payload gave %v", err)
	}
}

func compressed(t testing.TB, plain []byte) map[Compression][]byte {
	block := make([]byte, lz4.CompressBlockBound(len(plain)))
	n, lz4Err := new(lz4.Compressor).CompressBlock(plain, block)
	zstd, zstdErr := AppendZstd(nil, plain)
	var unended bytes.Buffer // as the Java client leaves it
	w := zlib.NewWriter(&unended)
	_, zlibErr := w.Write(plain)
	if err := errors.Join(lz4Err, zstdErr, zlibErr, w.Flush()); err != nil {
		t.Fatal(err)
	}
	return map[Compression][]byte{LZ4: block[:n], Zlib: unended.Bytes(), Zstd: zstd, Snappy: s2.EncodeSnappy(nil, plain)}
}

func TestDecompressionKeepsToTheStatedSize(t *testing.T) {
	plain := bytes.Repeat([]byte("reel"), 1000)
	for codec, packed := range compressed(t, plain) {
		if got, err := codec.Decompress(nil, packed, 4000); err != nil || !bytes.Equal(got, plain) {
			t.Errorf("codec %d gave %d bytes, %v", codec, len(got), err)
		}
		for _, size := range []uint32{3999, 4001} {
			if _, err := codec.Decompress(make([]byte, 8000), packed, size); !errors.Is(err, wire.ErrCorrupt) {
				t.Errorf("codec %d, said to hold %d bytes, gave %v", codec, size, err)
			}
		}
		if _, err := codec.Decompress(nil, packed, wire.MaxBatchBytes+1); !errors.Is(err, wire.ErrTooLarge) {
			t.Errorf("codec %d, over the limit, gave %v", codec, err)
		}
	}
}

// FuzzFrame checks that what decodes at all is stable from then on.
func FuzzFrame(f *testing.F) {
	for kind := range commands {
		cmd := newCommand(kind)
		populate(reflect.ValueOf(cmd).Elem(), new(int64))
		f.Add(new(Coder).AppendCommand(nil, cmd)[4:])
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		var c Coder
		cmd, _, err := c.Command(frame)
		if err != nil {
			return
		}
		once := c.AppendCommand(nil, cmd)
		again, _, err := c.Command(once[4:])
		if err != nil || !bytes.Equal(c.AppendCommand(nil, again), once) {
			t.Fatalf("%+v came back as %+v, %v", cmd, again, err)
		}
	})
}

func FuzzDecompress(f *testing.F) {
	for codec, packed := range compressed(f, bytes.Repeat([]byte("reel"), 100)) {
		f.Add(int32(codec), packed, uint16(400))
	}
	f.Fuzz(func(t *testing.T, codec int32, packed []byte, size uint16) {
		if got, err := Compression(codec).Decompress(nil, packed, uint32(size)); err == nil && len(got) != int(size) {
			t.Fatalf("got %d bytes, want %d", len(got), size)
		}
	})
}
