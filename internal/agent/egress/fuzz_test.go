package egress

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"
)

// FuzzParseTarget checks that a parsed target parses to itself. It opens no connections.
func FuzzParseTarget(f *testing.F) {
	for _, seed := range []string{"A.test.:443", "[::ffff:127.0.0.1]:80", "0x7f.1:080", "bücher.test:8080"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if first, err := parseTarget(text); err == nil {
			if again, err := parseTarget(first.String()); err != nil || again != first {
				t.Errorf("parseTarget(%q) = %v, which parses to %v (error: %v)", text, first, again, err)
			}
		}
	})
}

func FuzzReplaceInResponse(f *testing.F) {
	f.Add("a secret, a secsecret, a sec", "secret", "replacement")
	f.Fuzz(func(t *testing.T, body, from, to string) {
		if from == "" {
			return
		}
		resp, err := ReplaceInResponse(&http.Response{Body: io.NopCloser(iotest.HalfReader(iotest.OneByteReader(strings.NewReader(body))))}, from, to)
		if err != nil {
			t.Fatal(err)
		}
		if actual, err := io.ReadAll(resp.Body); err != nil || string(actual) != strings.ReplaceAll(body, from, to) {
			t.Errorf("body = %q, error = %v", actual, err)
		}
	})
}
