package golden

import (
	"path/filepath"
	"testing"
	"time"

	"offing/internal/testutil/fakego"
)

// TestStore_GoModules records the anchors, and the members that a partial index adds to a package's record.
func TestStore_GoModules(t *testing.T) {
	f, proxy := newFixture(t), fakego.New(time.Now)
	for _, version := range []string{"v0.0.0-20200101000000-aaaaaaaaaaaa", "v1.0.0"} {
		proxy.PublishModule(fakego.Module{Path: "example.test/Lib", Version: version, Cached: f.startTime.Add(-100 * day)})
	}
	f.startUpstreams()
	settings := proxy.GetSettings(f.serveHandler(proxy))
	f.startServer("", "OFFING_GO_UPSTREAM="+settings["upstream"], "OFFING_GO_INDEX="+settings["index"], "OFFING_GO_SUMDB="+settings["sumdb"])
	for _, file := range []string{"v0.0.0-20200101000000-aaaaaaaaaaaa.zip", "list"} {
		f.sendRequest(adminToken, "GET /go/example.test/!lib/@v/"+file, "")
	}
	f.stopServer()
	anchors, err := filepath.Glob(f.resolvePath("store/go/anchors/*/*"))
	assertNoError(t, err)
	for _, path := range anchors {
		f.addPlaceholder(filepath.Base(filepath.Dir(path))+"/"+filepath.Base(path), "<source>/<hour>")
	}
	f.maskNumbers("record time published") // The anchors are at whole hours.
	f.recordDirectory("store/go")
	f.recordDirectory("store/packages/go")
}
