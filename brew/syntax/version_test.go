package syntax

import (
	"cmp"
	"strings"
	"testing"
)

func TestCompareVersions(t *testing.T) {
	ascending := strings.Fields("0.9 1.0alpha 1.0a2 1.0beta1 1.0b10 1.0pre1 1.0rc1 1.0rc2 1.0 1.0_1 1.0_10 1.0a 1.0b 1.0.post1 1.0p1 1.0.1 1.2 1.10 2 20240101 99999999999999999999999")
	for i, a := range ascending {
		for j, b := range ascending {
			if actual := CompareVersions(a, b); actual != cmp.Compare(i, j) {
				t.Errorf("CompareVersions(%s, %s) = %d", a, b, actual)
			}
		}
	}
	for _, same := range [][2]string{{"1", "1.0.0"}, {"1.02", "1.2"}, {"1.2_0", "1.2"}, {"1.0rc1", "1-RC1"}} {
		if CompareVersions(same[0], same[1]) != 0 {
			t.Errorf("%v must be equal", same)
		}
	}
}

func TestParseRange(t *testing.T) {
	for text, expected := range map[string]string{
		"5.6.1": "5.6.1 5.6.1_1", "5.6.1_0": "5.6.1", "=5.6.1_1": "5.6.1_1", ">= 5.6, <5.6.2": "5.6.0 5.6.1 5.6.1_1", "<=5.6.1 >5.6": "5.6.1 5.6.1_1", "*": "5.4 5.6.0 5.6.1 5.6.1_1 5.6.2",
	} {
		matches, err := ParseRange(text)
		if err != nil {
			t.Fatal(err)
		}
		var actual []string
		for version := range strings.FieldsSeq("5.4 5.6.0 5.6.1 5.6.1_1 5.6.2") {
			if matches(version) {
				actual = append(actual, version)
			}
		}
		if strings.Join(actual, " ") != expected {
			t.Errorf("range %q matches %v", text, actual)
		}
	}
	for _, text := range []string{"^5.6", "5.*", ">", "=>1", "1 || 2", ","} {
		if _, err := ParseRange(text); err == nil {
			t.Errorf("ParseRange(%q) succeeded, expected an error", text)
		}
	}
}
