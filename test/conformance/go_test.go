package conformance_test

import (
	"testing"

	"offing/gomod"
	"offing/internal/testutil/ecosystemtest"
	"offing/internal/testutil/fakego"
	"offing/internal/testutil/mirrortest"
)

func TestConformance_Go(t *testing.T) {
	ecosystemtest.RunSuite(t, ecosystemtest.Fixture{
		Ecosystem: gomod.New(),
		StartMirror: func(_ *testing.T, m *mirrortest.Mirror) ecosystemtest.Routes {
			upstream := fakego.New(m.Clock.Now)
			for version, published := range listPublishTimes(m) {
				upstream.PublishModule(fakego.Module{Path: "example.test/demo", Version: "v0.0.1-" + version, Cached: published})
			}
			m.Start(upstream.FormatConfig(m.AddUpstream("go", upstream, "").URL))
			// The major versions of one module are all the same, so the suite's versions are prereleases here.
			return newRoutes("/go/example.test/demo/@v/list", "/go/example.test/demo/@v/v0.0.1-%s.zip")
		},
		IndexEntryPattern: `v0.0.1-%s\n`,
		Executable:        "go",
		InstallCommand:    "GOPROXY=%s go get example.test/demo",
		LockfileName:      "go.mod",
		LockfileText:      "module app.test\ngo 1.27\nrequire example.test/demo v0.0.1-%s\n",
		PublicFilePath:    "/example.test/demo/@v/v0.0.1-1.0.0.zip",
		PublicIndexPath:   "/example.test/demo/@v/list",
	})
}
