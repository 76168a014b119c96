package wire

// Form is one of the ways in which a record of a [Decaton] topic carries its metadata.
type Form uint8

const (
	// FormNative has a bare value, and the metadata in [Record.Meta].
	FormNative Form = iota
	// FormEnvelope has a value that wraps the metadata and the task.
	FormEnvelope
	// FormHeader has a bare value, and the metadata in a dt_meta header.
	FormHeader
)

var formNames = []string{"native", "envelope", "header"}

// String returns what MarshalText does.
func (f Form) String() string { return enumName(formNames, f) }

// MarshalText returns "native", "envelope" or "header".
func (f Form) MarshalText() ([]byte, error) { return []byte(f.String()), nil }

// UnmarshalText reads what MarshalText writes.
func (f *Form) UnmarshalText(text []byte) error { return parseEnum(f, "form", formNames, text) }
