package main

import (
	"crypto/sha256"
	"encoding/json/v2"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"offing/internal/testutil/fakecrates"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
)

// The Accept headers with which clients select an index format.
const (
	acceptAbbreviated = "application/vnd.npm.install-v1+json; q=1.0, application/json; q=0.8, */*"
	acceptFull        = "application/json"
	acceptSimpleJSON  = fakepypi.JSONType + ", text/html; q=0.01"
	acceptSimpleHTML  = "text/html"
)

var defaultAccept = map[string]string{npm: acceptAbbreviated, pypi: acceptSimpleJSON, crates: "text/plain"}

// newRequest returns a request for path below the ecosystem's base URL.
func (s *server) newRequest(ecosystem, path string) request {
	r := request{url: s.roots[ecosystem] + path, status: http.StatusOK}
	if s.token != "" {
		r = r.withHeader("Authorization", "Bearer "+s.token)
	}
	return r
}

// newIndexRequest returns a request for p's index in the default format.
func (s *server) newIndexRequest(p *testPackage) request {
	path := map[string]string{npm: p.name, pypi: p.name + "/", crates: fakecrates.IndexPath(p.name)}[p.ecosystem]
	return s.newRequest(p.ecosystem, path).withHeader("Accept", defaultAccept[p.ecosystem]).withHeader("Accept-Encoding", "gzip")
}

func (s *server) newTarballRequest(p *testPackage, version string) request {
	return s.newRequest(npm, fakenpm.TarballPath(p.name, version))
}

// resolveFileRequest returns the request for p's file, with the URL resolved as a client resolves it.
func (b *benchmark) resolveFileRequest(s *server, p *testPackage) (request, error) {
	r := s.newIndexRequest(p)
	response, err := b.getIndex(s, p, r)
	if err != nil || p.ecosystem == npm {
		return s.newTarballRequest(p, p.getNewestAllowed()), err
	}
	pattern := `"([^"]*/` + regexp.QuoteMeta(p.filename) + `)["#]`
	if p.ecosystem == crates {
		if response, err = b.sendRequest(s.newRequest(crates, "config.json")); err != nil {
			return request{}, err
		}
		pattern = `"dl":\s*"([^"]*)"`
	}
	link := regexp.MustCompile(pattern).FindSubmatch(response.body)
	if link == nil {
		return request{}, fmt.Errorf("%s contains no URL for the file", r.url)
	}
	address := string(link[1])
	if p.ecosystem == crates {
		if !strings.Contains(address, "{") {
			address += "/{crate}/{version}/download"
		}
		address = strings.NewReplacer("{crate}", p.name, "{version}", p.getNewestAllowed()).Replace(address)
	}
	target, err := url.Parse(r.url)
	if err == nil {
		target, err = target.Parse(address)
	}
	if err != nil {
		return request{}, err
	}
	r = s.newRequest(p.ecosystem, "")
	r.url = target.String()
	return r, nil
}

// getFile downloads p's file and verifies its digest. It is safe for concurrent use.
func (b *benchmark) getFile(p *testPackage, r request) (*httpResponse, error) {
	response, err := b.sendRequest(r)
	if err == nil && sha256.Sum256(response.body) != p.digest {
		return nil, fmt.Errorf("%s: digest mismatch", r.url)
	}
	return response, err
}

// getIndex fetches p's index and verifies the listed versions. It is safe for concurrent use.
func (b *benchmark) getIndex(s *server, p *testPackage, r request) (*httpResponse, error) {
	response, err := b.sendRequest(r)
	if err != nil {
		return nil, err
	}
	if err := p.verifyIndex(response.body, s.ageOnly); err != nil {
		return nil, fmt.Errorf("%s: %w", r.url, err)
	}
	return response, nil
}

// verifyIndex returns an error unless body lists every file of every allowed version and no other version. With
// ageOnly, flagged versions may be listed.
func (p *testPackage) verifyIndex(body []byte, ageOnly bool) error {
	fileCounts, err := p.countListedFiles(body)
	if err != nil {
		return err
	}
	files := 1
	if p.ecosystem == pypi {
		files = filesPerRelease
	}
	for _, version := range p.allowed {
		if fileCounts[version] != files {
			return fmt.Errorf("the index lists %d files of %s, expected %d", fileCounts[version], version, files)
		}
		delete(fileCounts, version)
	}
	for version := range fileCounts {
		if !ageOnly || !slices.Contains(p.flagged, version) {
			return fmt.Errorf("the index lists %s, which must be hidden", version)
		}
	}
	return nil
}

var pypiFilenamePattern = regexp.MustCompile(`(?:"filename":\s*"|>\s*)bench[-_]\d+-(\d+\.\d+\.\d+)(?:-[\w.-]+\.whl|\.tar\.gz)`)

// countListedFiles returns the number of files in an index, by version.
func (p *testPackage) countListedFiles(body []byte) (map[string]int, error) {
	fileCounts := map[string]int{}
	switch p.ecosystem {
	case npm:
		var packument struct {
			Versions map[string]struct{} `json:"versions"`
		}
		if err := json.Unmarshal(body, &packument); err != nil {
			return nil, err
		}
		for version := range packument.Versions {
			fileCounts[version]++
		}
	case pypi:
		for _, match := range pypiFilenamePattern.FindAllSubmatch(body, -1) {
			fileCounts[string(match[1])]++
		}
	case crates:
		for line := range strings.Lines(string(body)) {
			var entry struct {
				Version string `json:"vers"`
				Yanked  bool   `json:"yanked"`
			}
			if err := json.Unmarshal([]byte(line), &entry); err != nil {
				return nil, err
			}
			if !entry.Yanked {
				fileCounts[entry.Version]++
			}
		}
	}
	return fileCounts, nil
}
