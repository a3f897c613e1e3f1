package brew

import (
	"encoding/json/v2"
	"testing"

	"offing/internal/testutil/alloctest"
)

func FuzzManifest(f *testing.F) {
	f.Add(alloctest.RepeatElement(`{"manifests":[`, `{},`, `{}]}`))
	f.Add(`{"manifests":[{"digest":"sha256:ab","annotations":{"sh.brew.bottle.digest":"cd"}}]}`)
	f.Fuzz(func(t *testing.T, body string) {
		alloctest.AssertProportional(t, len(body), 16, func() { _ = json.Unmarshal([]byte(body), new(ociManifest)) })
	})
}
