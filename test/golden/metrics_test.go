package golden

import (
	"regexp"
	"strings"
	"testing"

	"offing/internal/testutil/wait"
)

// TestMetrics_NamesAndLabels records each metric's type and series, without values.
func TestMetrics_NamesAndLabels(t *testing.T) {
	f := newServerFixture(t)
	f.generateTraffic(adminToken)
	for _, path := range []string{"/npm/absent", "/pypi/simple/tool/", "/crates/pa/rt/part", "/brew" + f.bottle.Blob} {
		f.sendRequest(adminToken, "GET "+path, "")
	}
	f.mustCallAPI(f.createToken("agent"), "POST requests", `{"package":"npm:recent@1.0.0","reason":"test"}`)
	var metrics string
	wait.UntilTrue(f.t, "the request alert is counted", func() bool {
		metrics = string(f.sendRequest(adminToken, "GET /metrics", "").body)
		return strings.Contains(metrics, `offing_alerts_total{kind="request"} 1`)
	})
	// The status 503 appears only if a readiness probe ran before startup finished.
	metrics = regexp.MustCompile(`(?m)^.*status="503".*$`).ReplaceAllString(metrics, "")
	metrics = regexp.MustCompile(`version="[^"]*"`).ReplaceAllString(metrics, "version=<version>")
	f.writeSet(regexp.MustCompile(`(?m)^(# TYPE offing_.*|offing_\w+(\{.*\})?|go_goroutines|process_resident_memory_bytes)`).FindAllString(metrics, -1))
}
