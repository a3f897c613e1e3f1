package golden

import (
	"strings"
	"testing"

	"offing/internal/testutil/fakenpm"
)

// TestInspection_Signals records the signals in the API, in an exception and in a package record.
func TestInspection_Signals(t *testing.T) {
	f := newFixture(t)
	f.env = append(f.env, "OFFING_INSPECT_MODE=enforce")
	f.startUpstreams()
	f.npm.PublishReleases(
		fakenpm.Release{Name: "hijacked", Version: "1.0.0", Published: f.startTime.Add(-100 * day)},
		fakenpm.Release{
			Name: "hijacked", Version: "1.0.1", Published: f.startTime.Add(-10 * day), Dependencies: map[string]string{"undated": "1"},
			Files: map[string]string{"lib.js": strings.Repeat("var _0x3f2a=a0_0x1b2c3d;", 12)},
		},
	)
	f.startServer("")
	f.recordAPI(adminToken, "GET explain?package=npm:hijacked@1.0.1", "")
	f.recordAPI(adminToken, "POST check", `{"versions":[{"ecosystem":"npm","name":"hijacked","version":"1.0.1"}]}`)
	f.recordAPI(adminToken, "POST rules/allow", `{"package":"npm:hijacked@1.0.1","reason":"reviewed"}`)
	f.sendRequest(adminToken, "GET /npm/hijacked/-/hijacked-1.0.1.tgz", "")
	f.stopServer()
	f.recordDirectory("store/packages/npm/_hijacked")
}
