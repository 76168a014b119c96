package checksum

import "testing"

func sumOf(values ...string) Sum {
	var total Total
	for _, v := range values {
		var s Sum
		s.Add([]byte(v))
		total.Add(s)
	}
	return total.Sum()
}

func TestOnlyOrderIsIgnored(t *testing.T) {
	sent := sumOf("a", "b", "c")
	if sumOf("c", "a", "b") != sent {
		t.Error("order changed the sum")
	}
	for _, received := range [][]string{{"a", "b"}, {"a", "b", "b"}, {"a", "b", "d"}, {"a", "b", "c", "c"}} {
		if sumOf(received...) == sent {
			t.Errorf("%q passes for what was sent", received)
		}
	}
}
