package golden

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	"offing/internal/testutil/fakebrew"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/wait"
)

// TestRegistry_Responses records the status and headers of the routes that package managers and browsers use.
func TestRegistry_Responses(t *testing.T) {
	f := newServerFixture(t)
	for _, request := range [][]string{
		{"GET /healthz"}, {"GET /readyz"}, {"GET /absent/path"}, {"GET /"},
		{"GET /npm/lib"}, {"GET /npm/lib", "Accept", "application/vnd.npm.install-v1+json"}, {"HEAD /npm/lib"},
		{"GET /npm/lib/1.0.0"}, {"GET /npm/lib/1.2.0"}, {"GET /npm/recent"}, {"GET /npm/absent"}, {"GET /npm/-/ping"},
		{"GET /npm/-/package/lib/dist-tags"}, {"PUT /npm/lib"},
		{"GET /npm/lib/-/lib-1.0.0.tgz"}, {"GET /lib/-/lib-1.0.0.tgz"}, {"GET /npm/lib/-/lib-1.0.0.tgz", "Range", "bytes=0-9"},
		{"GET /npm/lib/-/lib-1.2.0.tgz"}, {"GET /npm/lib/-/lib-9.0.0.tgz"}, {"GET /npm/malicious/-/malicious-1.0.0.tgz"},
		{"GET /pypi/simple/tool/"}, {"GET /pypi/simple/tool/", "Accept", "application/vnd.pypi.simple.v1+json"}, {"GET /pypi/simple/absent/"},
		{"GET /pypi/files/tool/tool-1.0-py3-none-any.whl"}, {"GET /pypi/files/tool/tool-1.0-py3-none-any.whl.metadata"},
		{"GET /pypi/files/tool/tool-2.0-py3-none-any.whl"},
		{"GET /crates/config.json"}, {"GET /crates/pa/rt/part"}, {"GET /crates/ab/se/absent"},
		{"GET /crates/files/part/1.0.0/download"}, {"GET /crates/files/part/1.1.0/download"},
		{"GET /brew" + fakebrew.IndexPath(fakebrew.Platform)}, {"GET /brew" + f.bottle.Manifest}, {"GET /brew" + f.bottle.Blob},
		{"GET /brew/v2/homebrew/core/absent/manifests/1.0"},
	} {
		result := f.sendRequest(adminToken, request[0], "", request[1:]...)
		f.writeHeading("%s", strings.Join(request, " "))
		f.writeLine("%d, and %d without a token", result.status, f.sendRequest("", request[0], "", request[1:]...).status)
		for _, name := range slices.Sorted(maps.Keys(result.header)) {
			switch name {
			case "Date", "Content-Length":
			case "Content-Type", "Cache-Control", "Vary", "Allow":
				f.writeLine("%s: %s", name, result.header.Get(name))
			default:
				f.writeLine("%s", name)
			}
		}
		if result.status >= http.StatusBadRequest && strings.Contains(result.header.Get("Content-Type"), "json") {
			f.writeJSON(result.body)
		}
	}
}

// TestStore_UpstreamChanges records what is stored when upstreams remove, replace and yank files.
func TestStore_UpstreamChanges(t *testing.T) {
	f := newFixture(t)
	f.startUpstreams()
	explainPackages := func(record func(token, requestLine, body string) []byte) {
		for spec := range strings.FieldsSeq("npm:removed@1.0.0 npm:undated@1.0.0 npm:@scope/Name@1.0.0 pypi:tool@1.0 brew:zlib@1.3_1") {
			record(adminToken, "GET explain?package="+spec, "")
		}
	}
	f.startServer("")
	explainPackages(f.mustCallAPI)
	f.stopServer()
	f.npm.RemoveVersion("removed", "1.0.0")
	f.npm.DeletePackage("undated")
	f.npm.PublishReleases(fakenpm.Release{Name: "@scope/Name", Version: "1.0.0", Published: f.startTime.Add(-100 * day), Payload: []byte("replaced")})
	f.pypi.YankVersion("tool", "1.0", "broken")
	f.brew.RemoveFormula("zlib")
	f.brew.SignIndex()
	f.startServer("refresh = '1s'\n")
	for spec, expected := range map[string]string{
		"npm:removed@1.0.0": `"removed"`, "npm:undated@1.0.0": `"removed"`, "npm:@scope/Name@1.0.0": `"held"`, "brew:zlib@1.3_1": `"removed"`,
	} {
		wait.UntilTrue(f.t, spec+" is "+expected, func() bool {
			return bytes.Contains(f.callAPI(adminToken, "GET explain?package="+spec, "").body, []byte(`"verdict": `+expected))
		})
	}
	wait.UntilTrue(f.t, "the yank is visible", func() bool {
		return bytes.Contains(f.sendRequest(adminToken, "GET /pypi/simple/tool/", "").body, []byte("broken"))
	})
	explainPackages(f.recordAPI)
	f.stopServer()
	f.recordDirectory("store/packages")
	f.recordDirectory("store/brew/platforms")
}

// TestWebhook_ExposureAlert records an alert as it is posted, and as it is stored while the receiver fails.
func TestWebhook_ExposureAlert(t *testing.T) {
	f := newFixture(t)
	f.startUpstreams()
	deliveries := make(chan httpResult, 1)
	webhookURL := f.serveHandler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // A truncated body fails the comparison.
		select {
		case deliveries <- httpResult{header: r.Header, body: body}:
		default:
		}
		w.WriteHeader(http.StatusInternalServerError)
	}))
	f.startServer("osv.refresh = '1s'\n", "OFFING_WEBHOOK_URL="+webhookURL, "OFFING_WEBHOOK_SECRET=webhook-secret")
	f.generateTraffic(f.createToken("agent"))
	f.osv.AddRecords(osvtest.NewMalware("MAL-2026-2", "npm", "lib", "1.0.0"))
	wait.UntilTrue(f.t, "the webhook is called", func() bool { return len(deliveries) > 0 })
	delivery := <-deliveries
	mac := hmac.New(sha256.New, []byte("webhook-secret"))
	fmt.Fprintf(mac, "%s.%s", delivery.header.Get("Offing-Timestamp"), delivery.body)
	f.writeLine("Content-Type: %s", delivery.header.Get("Content-Type"))
	f.writeLine("Offing-Signature is valid: %t", delivery.header.Get("Offing-Signature") == fmt.Sprintf("sha256=%x", mac.Sum(nil)))
	f.writeJSON(delivery.body)
	f.recordAPI(adminToken, "POST exposure", `{"advisories":["MAL-2026-2"]}`)
	f.stopServer()
	keyHash := sha256.Sum256([]byte(getString(t, delivery.body, "key")))
	for _, prefix := range []string{"alerts/told", "alerts/due"} {
		_, err := os.Stat(f.resolvePath(fmt.Sprintf("store/%s/%x", prefix, keyHash[:16])))
		f.writeLine("%s/<hash of key> exists: %t", prefix, err == nil)
	}
	f.recordDirectory("store/alerts/due")
}
