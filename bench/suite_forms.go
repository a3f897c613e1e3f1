package main

import (
	"bytes"
	"fmt"
	"net/http"
)

func newFormsSuite() suite {
	plain, unchanged := newIndexRoute("Accept-Encoding", "identity"), newIndexRoute()
	unchanged.revalidate = true
	quarantined := func(p *testPackage) string { return p.quarantined[0] }
	return suite{name: "forms", title: "Every route and index format, warm, as a percentage of nginx's requests per second", wide: true, rows: []row{
		{"npm-full-10kb", "Full packument, 10 KB", newThroughputMeasurement(npm10KB, newIndexRoute("Accept", acceptFull), 0)},
		{"npm-full-1mb", "Full packument, 1 MB", newThroughputMeasurement(npm1MB, newIndexRoute("Accept", acceptFull), 0)},
		{"npm-full-15mb", "Full packument, 15 MB", newThroughputMeasurement(npm15MB, newIndexRoute("Accept", acceptFull), 0)},
		{"pypi-html", "PyPI page as HTML", newThroughputMeasurement(pypi4000, newIndexRoute("Accept", acceptSimpleHTML), 0)},
		{"npm-304", "304 for the 15 MB npm index", newThroughputMeasurement(npm15MB, unchanged, 0)},
		{"pypi-304", "304 for the PyPI page", newThroughputMeasurement(pypi4000, unchanged, 0)},
		{"cargo-304", "304 for the cargo index", newThroughputMeasurement(crates300, unchanged, 0)},
		{"npm-10kb-plain", "npm index, 10 KB, no gzip", newThroughputMeasurement(npm10KB, plain, 0)},
		{"npm-1mb-plain", "npm index, 1 MB, no gzip", newThroughputMeasurement(npm1MB, plain, 0)},
		{"pypi-plain", "PyPI page, no gzip", newThroughputMeasurement(pypi4000, plain, 0)},
		{"cargo-plain", "cargo index, no gzip", newThroughputMeasurement(crates300, plain, 0)},
		{"npm-manifest", "One manifest of the 15 MB index", newThroughputMeasurement(npm15MB, newLatestVersionRoute("%s/latest"), 0)},
		{"npm-tags", "The tags of the 15 MB index", newThroughputMeasurement(npm15MB, newLatestVersionRoute("-/package/%s/dist-tags"), 0)},
		{"npm-file", "20 KB file, of the package with the 10 KB index", newThroughputMeasurement(npm10KB, fileRoute, 0.40)},
		{"pypi-file", "20 KB wheel", newThroughputMeasurement(pypi4000, fileRoute, 0.40)},
		{"pypi-metadata", "A wheel's metadata", newThroughputMeasurement(pypi4000, metadataRoute, 0)},
		{"cargo-file", "20 KB crate", newThroughputMeasurement(crates300, fileRoute, 0.40)},
		{"refuse-held", "Denial of a quarantined file, 15 MB index", newThroughputMeasurement(npm15MB, newDeniedRoute(quarantined, "held"), 0)},
		{"refuse-malware", "Denial of malware, 15 MB index", newThroughputMeasurement(npm15MB, newDeniedRoute(func(*testPackage) string { return malwareVersion }, "MAL-"), 0)},
	}}
}

// newOffingRoute returns an Offing-only route whose response must contain the text that find returns.
func newOffingRoute(find func(b *benchmark, s *server, p *testPackage) (r request, text string, err error)) route {
	return route{offingOnly: true, fetchAndVerify: func(b *benchmark, s *server, p *testPackage) (request, *httpResponse, error) {
		r, text, err := find(b, s, p)
		if err != nil {
			return r, nil, err
		}
		response, err := b.sendRequest(r)
		if err == nil && !bytes.Contains(response.body, []byte(text)) {
			err = fmt.Errorf("the response of %s does not contain %s: %.200q", r.url, text, response.body)
		}
		return r, response, err
	}}
}

// newLatestVersionRoute returns an npm route whose response must name the newest allowed version. path is a format
// string for the package name.
func newLatestVersionRoute(path string) route {
	return newOffingRoute(func(_ *benchmark, s *server, p *testPackage) (request, string, error) {
		return s.newRequest(npm, fmt.Sprintf(path, p.name)).withHeader("Accept-Encoding", "gzip"), `"` + p.getNewestAllowed() + `"`, nil
	})
}

var metadataRoute = newOffingRoute(func(b *benchmark, s *server, p *testPackage) (request, string, error) {
	r, err := b.resolveFileRequest(s, p)
	r.url += ".metadata"
	return r, "Version: " + p.getNewestAllowed(), err
})

func newDeniedRoute(version func(*testPackage) string, reason string) route {
	return newOffingRoute(func(_ *benchmark, s *server, p *testPackage) (request, string, error) {
		return s.newDeniedRequest(p, version(p)), reason, nil
	})
}

// newDeniedRequest returns a tarball request with the expected status 403.
func (s *server) newDeniedRequest(p *testPackage, version string) request {
	r := s.newTarballRequest(p, version)
	r.status = http.StatusForbidden
	return r
}
