package fuzz_test

import (
	"bytes"
	"errors"
	"reflect"
	"testing"

	"github.com/reel/reel/wire"
)

func FuzzDecaton(f *testing.F) {
	const meta = "\x08\x80\xd0\x95\xff\xbc\x31\x12\x03app\x1a\x03i-1\x20\x02\x48\x07"
	f.Add([]byte("\x0a\x15"+meta+"\x12\x05hello\x3b\x08\x01\x3c"), []byte{}, false)
	f.Add([]byte("hello"), []byte(meta), true)
	f.Add([]byte(meta), []byte{}, true)
	f.Fuzz(func(t *testing.T, value, header []byte, hasHeader bool) {
		r := wire.Record{Value: bytes.Clone(value)}
		if hasHeader {
			r.Headers = []wire.Header{{Key: "dt_meta", Value: header}}
		}
		given := r.Value
		_, err := wire.LiftDecaton(&r)
		if !bytes.Equal(given, value) || hasHeader && !bytes.Equal(r.Value, value) {
			t.Fatal("lifting changed a bare value or the caller's bytes")
		}
		if err != nil {
			if !errors.Is(err, wire.ErrInvalid) {
				t.Fatal(err)
			}
			return
		}
		for _, form := range []wire.Form{wire.FormNative, wire.FormEnvelope, wire.FormHeader} {
			m := wire.Message{Record: r, Attempt: 1}
			wire.LowerDecaton(&m, form)
			found, err := wire.LiftDecaton(&m.Record)
			sameMeta := m.Meta.EventTime.Equal(r.Meta.EventTime) && m.Meta.NotBefore.Equal(r.Meta.NotBefore) &&
				m.Meta.App == r.Meta.App && m.Meta.Instance == r.Meta.Instance && m.Meta.Retries == r.Meta.Retries
			if err != nil || found != form || !sameMeta || !bytes.Equal(m.Value, r.Value) || !reflect.DeepEqual(m.Headers, r.Headers) {
				t.Fatalf("%+v came back from %v as %v %+v, %v", r, form, found, m.Record, err)
			}
		}
	})
}
