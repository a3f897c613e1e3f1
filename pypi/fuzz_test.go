package pypi

import (
	"strings"
	"testing"

	"offing/internal/testutil/alloctest"
)

func FuzzPublishTimes(f *testing.F) {
	f.Add(alloctest.RepeatElement(`{"urls":[`, `{},`, `{}]}`))
	f.Add(alloctest.RepeatElement(`{"releases":{`, `"#":[{"filename":"#","upload_time":"2020-01-01T00:00:00"}],`, `"":[]}}`))
	f.Fuzz(func(t *testing.T, body string) {
		alloctest.AssertProportional(t, len(body), 24, func() { _, _ = parsePublishTimes(strings.NewReader(body)) })
	})
}
