package wire_test

import (
	"bytes"
	"encoding/hex"
	"errors"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/reel/reel/wire"
)

const (
	firstMetaHex   = "0880d095ffbc3112036170701a03692d31"
	retryMetaHex   = "0880d095ffbc3112036170701a03692d3120022888f795ffbc31"
	envelopeHex    = "0a1a0880d095ffbc3112036170701a03692d3120022888f795ffbc31120568656c6c6f"
	extremeMetaHex = "08ffffffffffffffffff0120ac02"
)

var (
	firstMeta = wire.Metadata{EventTime: time.UnixMilli(1700000000000), App: "app", Instance: "i-1"}
	retryMeta = wire.Metadata{
		EventTime: firstMeta.EventTime, App: "app", Instance: "i-1", Retries: 2, NotBefore: time.UnixMilli(1700000005000),
	}
)

func fromHex(s string) []byte {
	b, err := hex.DecodeString(s)
	if err != nil {
		panic(err)
	}
	return b
}

func dtMeta(s string) wire.Header { return wire.Header{Key: "dt_meta", Value: fromHex(s)} }

func formMark(form string) wire.Header { return wire.Header{Key: "reel.dt.form", Value: []byte(form)} }

func lifted(t *testing.T, r wire.Record, want wire.Form) wire.Record {
	t.Helper()
	if form, err := wire.LiftDecaton(&r); err != nil || form != want {
		t.Fatalf("lifting gave %v, %v, want %v", form, err, want)
	}
	return r
}

func lowered(r wire.Record, attempt int, f wire.Form) wire.Record {
	m := wire.Message{Record: r, Attempt: attempt}
	wire.LowerDecaton(&m, f)
	return m.Record
}

func sameTask(t *testing.T, got, want wire.Record) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got  %+v\nwant %+v", got, want)
	}
}

func TestDecatonVectorsDecodeAndEncodeExactly(t *testing.T) {
	hello := []byte("hello")
	for encoded, meta := range map[string]wire.Metadata{
		firstMetaHex: firstMeta, retryMetaHex: retryMeta, extremeMetaHex: {EventTime: time.UnixMilli(-1), Retries: 300},
	} {
		in := wire.Record{Value: hello, Headers: []wire.Header{dtMeta(encoded)}}
		r := lifted(t, in, wire.FormHeader)
		sameTask(t, r, wire.Record{Value: hello, Meta: meta})
		sameTask(t, lowered(r, 1, wire.FormHeader), in)
	}
	r := lifted(t, wire.Record{Value: fromHex(envelopeHex)}, wire.FormEnvelope)
	sameTask(t, r, wire.Record{Value: hello, Meta: retryMeta})
	sameTask(t, lowered(r, 1, wire.FormEnvelope), wire.Record{Value: fromHex(envelopeHex), Headers: []wire.Header{formMark("envelope")}})
	sameTask(t, lowered(r, 5, wire.FormNative), r)
}

func TestABareValueThatLooksLikeAnEnvelopeIsNeverUnwrapped(t *testing.T) {
	value := fromHex(envelopeHex)
	wrapped := append([]byte{0x12, byte(len(value))}, value...)
	for name, tc := range map[string]struct {
		in   wire.Record
		form wire.Form
	}{
		"metadata":           {wire.Record{Value: value, Meta: firstMeta}, wire.FormNative},
		"only a lane":        {wire.Record{Value: value, Meta: wire.Metadata{Lane: "canary"}}, wire.FormNative},
		"only a delay":       {wire.Record{Value: value, Meta: wire.Metadata{NotBefore: retryMeta.NotBefore}}, wire.FormNative},
		"an empty header":    {wire.Record{Value: value, Headers: []wire.Header{dtMeta("")}}, wire.FormHeader},
		"a stale form":       {wire.Record{Value: value, Headers: []wire.Header{formMark("envelope"), dtMeta("")}}, wire.FormHeader},
		"an empty envelope":  {wire.Record{Value: wrapped}, wire.FormEnvelope},
		"an envelope's lane": {wire.Record{Value: wrapped, Headers: []wire.Header{formMark("envelope")}, Meta: wire.Metadata{Lane: "c"}}, wire.FormEnvelope},
	} {
		t.Run(name, func(t *testing.T) {
			r := lifted(t, tc.in, tc.form)
			if !bytes.Equal(r.Value, value) {
				t.Fatalf("the value became %x", r.Value)
			}
			sameTask(t, lifted(t, r, wire.FormNative), r)
		})
	}
}

func TestSetMetadataOverridesDecatons(t *testing.T) {
	own := wire.Metadata{App: "mine", Lane: "canary", NotBefore: time.UnixMilli(5)}
	r := lifted(t, wire.Record{Headers: []wire.Header{dtMeta(extremeMetaHex), dtMeta(retryMetaHex)}, Meta: own}, wire.FormHeader)
	own.EventTime, own.Instance, own.Retries = retryMeta.EventTime, "i-1", 2
	sameTask(t, r, wire.Record{Meta: own})
}

func TestRetriesKeepEverythingThroughEitherForm(t *testing.T) {
	// Field 9 of the metadata and field 7 of the envelope are unknown.
	envelope := fromHex("0a13" + firstMetaHex + "4807" + "120568656c6c6f" + "3a0178")
	r := lifted(t, wire.Record{Key: []byte("k"), Value: envelope, Headers: []wire.Header{{Key: "trace"}}}, wire.FormEnvelope)
	r.Meta.Lane = "canary"
	want := r
	for _, form := range []wire.Form{wire.FormEnvelope, wire.FormHeader, wire.FormHeader, wire.FormEnvelope, wire.FormEnvelope} {
		r = lifted(t, lowered(r, 3, form), form)
		want.Meta.Retries += 2
		sameTask(t, r, want)
	}
	r.Meta.Retries = 0
	if got := lowered(r, 0, wire.FormEnvelope).Value; !bytes.Equal(got, envelope) {
		t.Fatalf("the envelope came back as %x", got)
	}
}

func TestLoweringNeverMakesATaskEarlyOrUnreadable(t *testing.T) {
	r := wire.Record{
		Value:   []byte("task"),
		Meta:    wire.Metadata{App: "a\xff", NotBefore: time.Unix(1, 1)},
		Headers: []wire.Header{{Key: "reel.dt.envelope", Value: fromHex("120178ff")}, {Key: "reel.dt.meta", Value: fromHex("2005")}},
	}
	want := wire.Record{Value: r.Value, Meta: wire.Metadata{App: "a\uFFFD", NotBefore: time.UnixMilli(1001)}}
	sameTask(t, lifted(t, lowered(r, 1, wire.FormEnvelope), wire.FormEnvelope), want)

	unlifted := wire.Record{Value: []byte("hello"), Headers: []wire.Header{dtMeta(retryMetaHex)}}
	if got := lowered(unlifted, 1, wire.FormEnvelope).Value; !bytes.Equal(got, fromHex(envelopeHex)) {
		t.Fatalf("a record stored in header form became %x", got)
	}
}

func TestDecatonLeavesTheCallersMemoryAlone(t *testing.T) {
	array := []wire.Header{dtMeta("4807"), {Key: "a"}, {Key: "spare"}, {Key: "spare"}}
	before := slices.Clone(array)
	lifted(t, wire.Record{Headers: array[:2]}, wire.FormHeader)
	lifted(t, wire.Record{Headers: array[1:2]}, wire.FormEnvelope)
	lowered(wire.Record{Headers: array[1:2]}, 1, wire.FormHeader)
	if !reflect.DeepEqual(array, before) {
		t.Fatalf("the headers became %v", array)
	}
}

func TestAMalformedTaskIsRefusedWithItsCause(t *testing.T) {
	for want, in := range map[string]wire.Record{
		"envelope: at byte 28: unexpected EOF":      {Value: fromHex(envelopeHex[:len(envelopeHex)-2])},
		"envelope: at byte 0":                       {Value: []byte(`{"json": true}`)},
		"in its metadata, at byte 0: the string is": {Value: fromHex("0a031201ff")},
		"is not a field number":                     {Value: fromHex("808080801000")},
		"header: at byte 2":                         {Headers: []wire.Header{dtMeta("080100")}},
		`reel.dt.form header "header"`:              {Headers: []wire.Header{formMark("header")}},
	} {
		r := in
		if _, err := wire.LiftDecaton(&r); !errors.Is(err, wire.ErrInvalid) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
		sameTask(t, r, in)
	}
}
