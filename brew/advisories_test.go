package brew

import (
	"strings"
	"testing"

	"offing/internal/testutil/alloctest"
)

func FuzzCompileAdvisories(f *testing.F) {
	for _, parts := range [][3]string{
		{`{"advisories":{"xz":[`, `{},`, `{}]}}`},
		{`{"advisories":{"xz":[`, `{"id":"#"},`, `{"id":"last"}]}}`},
		{`{"advisories":{`, `"#":[],`, `"xz":[]}}`},
	} {
		f.Add(alloctest.RepeatElement(parts[0], parts[1], parts[2]))
	}
	f.Fuzz(func(t *testing.T, feed string) {
		alloctest.AssertProportional(t, len(feed), 80, func() { _, _ = compileAdvisories(strings.NewReader(feed)) })
	})
}

func TestCompileAdvisories_RejectsOtherDocuments(t *testing.T) {
	for _, feed := range []string{``, `{}`, `{"advisories":null}`, `{"advisories":[]}`, `{"advisories":{"xz":{}}}`, `{"advisories":{"xz":[{"id":"A"}`} {
		if _, err := compileAdvisories(strings.NewReader(feed)); err == nil {
			t.Errorf("compileAdvisories(%q) succeeded, expected an error", feed)
		}
	}
}
