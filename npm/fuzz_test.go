package npm

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/klauspost/compress/gzip"

	"offing/internal/testutil/alloctest"
	"offing/registry"
)

func TestReadAuditRequest_AllocationIgnoresCompressionRatio(t *testing.T) {
	var body bytes.Buffer
	compressor := gzip.NewWriter(&body)
	_, _ = io.WriteString(compressor, `{"a":["`+strings.Repeat("1", 8<<20)+`"]}`) // A bytes.Buffer cannot fail.
	compressor.Close()
	for _, encoding := range []string{"gzip", ""} {
		alloctest.AssertProportional(t, body.Len(), 64, func() {
			r := httptest.NewRequest(http.MethodPost, "/", bytes.NewReader(body.Bytes()))
			r.Header.Set("Content-Encoding", encoding)
			if err := readAuditRequest(r, new(auditQuery), ""); !strings.Contains(fmt.Sprint(err), errTooLarge.Error()) {
				t.Errorf("Content-Encoding %q: error = %v, expected %v", encoding, err, errTooLarge)
			}
		})
	}
}

func FuzzMessage(f *testing.F) {
	f.Add(alloctest.RepeatElement(`{"objects":[`, `{},`, `{}]}`))
	f.Add(alloctest.RepeatElement(`{"a":[`, `"",`, `""]}`))
	f.Add(alloctest.RepeatElement(`{`, `"#":[],`, `"":[]}`))
	f.Add(alloctest.RepeatElement(`{"dependencies":{`, `"#":{},`, `"":{}}}`))
	f.Add(strings.Repeat(`{"version":"1.0.0","dependencies":{"a":`, 4000) + "{}" + strings.Repeat("}}", 4000))
	f.Fuzz(func(t *testing.T, body string) {
		if strings.HasPrefix(body, "\x1f\x8b") {
			t.Skip("the size of a gzip response is limited after decompression")
		}
		alloctest.AssertProportional(t, len(body), 32, func() {
			_ = readAuditRequest(httptest.NewRequest(http.MethodPost, "/", strings.NewReader(body)), new(auditQuery), "")
		})
		alloctest.AssertProportional(t, len(body), 64, func() {
			var tree auditTree
			_ = readAuditRequest(httptest.NewRequest(http.MethodPost, "/", strings.NewReader(body)), &tree, "")
			tree.listPaths(auditReport{"a": {}})
		})
		for _, newTarget := range []func() any{func() any { return new(searchPage) }, func() any { return new(auditReport) }} {
			alloctest.AssertProportional(t, len(body), 32, func() {
				_ = decodeResponse(&http.Response{Body: io.NopCloser(strings.NewReader(body))}, newTarget())
			})
		}
	})
}

func FuzzGetManifest(f *testing.F) {
	f.Add(alloctest.RepeatElement(`"bundleDependencies":[`, `"",`, `""]`))
	f.Add(alloctest.RepeatElement(`"dependencies":{`, `"a#":"1.0.0",`, `"":0}`))
	f.Add(`"dependencies":{"a":"npm:b@^1 || 2.x"},"peerDependencies":{"c":"*"}`)
	src := source{newUpstreamServer(f, testRoot)}
	f.Fuzz(func(t *testing.T, members string) {
		index, err := src.ParseIndex("p", registry.RawIndex{Body: []byte(`{"name":"p","versions":{"1.0.0":{` + members + `}}}`)})
		if err == nil && len(index.Files) > 0 {
			// Most of this is garbage from validating one range at a time.
			alloctest.AssertProportional(t, len(members), 256, func() { index.Document.GetManifest(0) })
		}
	})
}
