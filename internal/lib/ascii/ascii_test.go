package ascii

import "testing"

func TestIsTokenAndIsIdentifier(t *testing.T) {
	for text, expected := range map[string][2]bool{
		"aZ-09": {true, true}, "-a": {true, false}, "": {}, "a_b": {}, "a@": {}, "a[": {}, "a`": {}, "a{": {}, "\u212a": {},
	} {
		if actual := [2]bool{IsToken(text, "-"), IsIdentifier(text, "-")}; actual != expected {
			t.Errorf("IsToken and IsIdentifier of %q = %v, expected %v", text, actual, expected)
		}
	}
}
