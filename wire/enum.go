package wire

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

func enumName[T ~uint8](names []string, v T) string {
	if int(v) < len(names) {
		return names[v]
	}
	return strconv.Itoa(int(v))
}

func parseEnum[T ~uint8](v *T, kind string, names []string, text []byte) error {
	i := slices.Index(names, string(text))
	if i < 0 {
		choices := strings.TrimPrefix(strings.Join(names, ", "), ", ")
		return fmt.Errorf("%w %s %q: choose from %s", ErrInvalid, kind, text, choices)
	}
	*v = T(i)
	return nil
}

func checkEnum[T ~uint8](kind string, names []string, v T) error {
	if int(v) >= len(names) {
		return fmt.Errorf("%w %s %d", ErrInvalid, kind, v)
	}
	return nil
}
