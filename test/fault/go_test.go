//go:build linux

package fault

import (
	"strings"
	"time"

	"offing/internal/testutil/fakego"
)

// newGoProtocol returns the protocol of Go modules. Only the simulation uses it, because the checksum database cannot
// backdate a release once a mirror has read it.
func newGoProtocol(now func() time.Time) *protocol {
	const prefix = "fault.test/"
	proxy := fakego.New(now)
	p := &protocol{
		id: "go", osv: "Go", upstream: proxy, root: "/", namePrefix: prefix, versionPrefix: "v", getSettings: proxy.GetSettings,
		maxDatingError: 2 * time.Hour,
		remove:         func(name, version string) { proxy.RemoveVersion(prefix+name, "v"+version) },
		getIndexPath:   func(name string) string { return "/go/" + prefix + name + "/@v/list" },
		getFilePath:    func(name, version string) string { return "/go/" + prefix + name + "/@v/v" + version + ".zip" },
		formats: []indexFormat{{"*/*", func(body []byte) ([]string, error) {
			return strings.Fields(strings.ReplaceAll(string(body), "v", "")), nil
		}}},
	}
	var last fakego.Module
	p.publish = func(name, version string, at time.Time, content []byte) {
		last = proxy.PublishModule(fakego.Module{Path: prefix + name, Version: "v" + version, Cached: at, Files: map[string][]byte{"data": content}})
	}
	p.getLastRelease = func() (time.Time, []byte) { return last.Cached, last.Zip }
	return p
}
