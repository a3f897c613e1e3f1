package crates

import (
	"encoding/json/v2"
	"testing"
	"time"

	"offing/internal/testutil/alloctest"
)

func FuzzVersionsPage(f *testing.F) {
	f.Add(alloctest.RepeatElement(`{"versions":[`, `{},`, `{}]}`))
	f.Add(alloctest.RepeatElement(`{"versions":[`, `{"num":"#","created_at":"2020-01-01T00:00:00Z"},`, `{}]}`))
	f.Fuzz(func(t *testing.T, body string) {
		alloctest.AssertProportional(t, len(body), 16, func() { _ = json.Unmarshal([]byte(body), newVersionsPage(map[string]time.Time{})) })
	})
}
