package pypi_test

import (
	"net/http"
	"strings"
	"testing"

	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/registry"
)

func TestPinsHeader_NarrowsTheIndexAndAllowsNoPackageFile(t *testing.T) {
	t.Parallel()
	m, upstream := mirrortest.New(t), fakepypi.New()
	old, recent := m.Clock.Now().AddDate(-1, 0, 0), m.Clock.Now()
	files := []fakepypi.File{
		{Version: "1.0", Published: old}, {Version: "1.0", Published: recent, Tag: "py2-none-any"},
		{Version: "1.1", Published: old}, {Version: "2.0", Published: recent}, {Version: "3.0", Published: old},
	}
	var names []string
	for _, file := range files {
		file.Project = "my-lib"
		name, _ := upstream.PublishFile(file)
		names = append(names, name)
	}
	m.OSV.AddRecords(osvtest.NewMalware("MAL-2027-1", "PyPI", "my-lib", "3.0"))
	m.AddUpstream("pypi", upstream, "/simple/")
	m.Start("")
	// Each character of listed and sidecars stands for one of files.
	for _, c := range []struct{ pins, listed, sidecars string }{
		{"My_Lib@1.0 my-lib@2.0 my-lib@3.0 my-lib@9 junk", "x..x.", "x.xx."},
		{"my-lib@1.1", "..x..", "x.x.."},
		{"other@2.0", "x.x..", "x.x.."},
	} {
		page := string(m.Get("/pypi/simple/my-lib/", registry.PinsHeader, c.pins).Body)
		for i, name := range names {
			isServed := func(suffix string) bool {
				return m.Get("/pypi/files/my-lib/"+name+suffix, registry.PinsHeader, c.pins).Status == http.StatusOK
			}
			actual := [3]bool{strings.Contains(page, name+"#"), isServed(".metadata"), isServed("")}
			if expected := [3]bool{c.listed[i] == 'x', c.sidecars[i] == 'x', "x.x.."[i] == 'x'}; actual != expected {
				t.Errorf("pins %q, %s: listed, sidecar served and file served are %v, expected %v", c.pins, name, actual, expected)
			}
		}
	}
}
