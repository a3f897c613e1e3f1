// Package texttest has assertions on the text that a test has captured.
package texttest

import (
	"strings"
	"testing"
)

// AssertContains reports each of parts that text lacks.
func AssertContains(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

// AssertNotContains reports each of parts that text has.
func AssertNotContains(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			t.Errorf("unexpected %q in:\n%s", part, text)
		}
	}
}
