package registry

import (
	"strings"
	"testing"
)

func TestNamesMapBothWays(t *testing.T) {
	for _, test := range []struct{ name, native, namespace string }{
		{"persistent://public/default/orders", "orders", "public/default"},
		{"persistent://public/default/eu/orders", "eu/orders", "public/default"},
		{"persistent://shop/eu/orders", "shop/eu/orders", "shop/eu"},
		{"non-persistent://public/default/ticks", "non-persistent://public/default/ticks", "public/default"},
	} {
		native, err := NativeName(test.name)
		if err != nil || native != test.native || FullName(native) != test.name || Namespace(native) != test.namespace {
			t.Errorf("%s is %q (%v), which is %q in %q", test.name, native, err, FullName(native), Namespace(native))
		}
	}
	for _, short := range []string{"orders", "public/default/orders"} {
		if native, err := NativeName(short); native != "orders" {
			t.Errorf("%s is %q, %v", short, native, err)
		}
	}
}

func TestMalformedNamesAreRefused(t *testing.T) {
	for _, name := range []string{"", "a/b", "persistent://orders", "persistent://a//b", "http://a/b/c", "a\nb", strings.Repeat("a", 256)} {
		if native, err := NativeName(name); err == nil {
			t.Errorf("%q was taken for %q", name, native)
		}
	}
}
