//go:build linux

package fault

import (
	"bytes"
	"compress/gzip"
	"encoding/json/v2"
	"encoding/xml"
	"fmt"
	"io"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"offing/internal/testutil/fakecrates"
	"offing/internal/testutil/fakemaven"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
)

const (
	day    = 24 * time.Hour
	minAge = 7 * day
)

// protocol is the fake upstream of one ecosystem, and the mirror's URL paths for it.
type protocol struct {
	id, osv  string
	upstream http.Handler
	// root is the path of the index on the upstream.
	root string
	// namePrefix makes a valid package name of the names that the following functions take.
	namePrefix   string
	publish      func(name, version string, at time.Time, content []byte)
	remove       func(name, version string)
	getIndexPath func(name string) string
	getFilePath  func(name, version string) string
	formats      []indexFormat

	// The remaining fields are optional. versionPrefix precedes each version in the mirror's output.
	versionPrefix string
	// getSettings returns the keys of the ecosystem's section, given the upstream's URL.
	getSettings func(rootURL string) map[string]string
	// getLastRelease returns the effective time and file of the last call of publish.
	getLastRelease func() (time.Time, []byte)
	// maxDatingError is how much later than the true time the mirror may date a release.
	maxDatingError time.Duration
}

// indexFormat is an Accept header and the parser for the versions in its response.
type indexFormat struct {
	accept        string
	parseVersions func(body []byte) ([]string, error)
}

func newProtocols() []*protocol {
	npm, pypi, crates := fakenpm.New(), fakepypi.New(), fakecrates.New()
	const mavenGroup = "test.fault:"
	maven := fakemaven.New()
	return []*protocol{{
		id: "npm", osv: "npm", upstream: npm, root: "/", remove: npm.RemoveVersion,
		publish: func(name, version string, at time.Time, content []byte) {
			npm.PublishReleases(fakenpm.Release{Name: name, Version: version, Published: at, Tarball: content})
		},
		getIndexPath: func(name string) string { return "/npm/" + name },
		getFilePath:  func(name, version string) string { return "/npm/" + fakenpm.TarballPath(name, version) },
		formats:      []indexFormat{{"application/json", readPackument}, {"application/vnd.npm.install-v1+json", readPackument}},
	}, {
		id: "pypi", osv: "PyPI", upstream: pypi, root: "/simple/", remove: pypi.RemoveVersion,
		publish: func(name, version string, at time.Time, content []byte) {
			pypi.PublishFile(fakepypi.File{Project: name, Version: version, Published: at, Content: buildWheel(content)})
		},
		getIndexPath: func(name string) string { return "/pypi/simple/" + name + "/" },
		getFilePath: func(name, version string) string {
			return fmt.Sprintf("/pypi/files/%s/%[1]s-%s-py3-none-any.whl", name, version)
		},
		formats: []indexFormat{{fakepypi.JSONType, readSimpleJSON}, {"application/vnd.pypi.simple.v1+html", readSimpleHTML}, {"text/html", readSimpleHTML}},
	}, {
		id: "crates", osv: "crates.io", upstream: crates, root: "/index/", remove: crates.RemoveVersion,
		publish: func(name, version string, at time.Time, content []byte) {
			crates.PublishCrate(fakecrates.Crate{Name: name, Version: version, Published: at, Content: content})
		},
		getIndexPath: func(name string) string { return "/crates/" + fakecrates.IndexPath(name) },
		getFilePath:  func(name, version string) string { return "/crates/files/" + name + "/" + version + "/download" },
		formats:      []indexFormat{{"text/plain", readSparseIndex}},
	}, {
		id: "maven", osv: "Maven", upstream: maven, root: "/", namePrefix: mavenGroup,
		publish: func(name, version string, at time.Time, content []byte) {
			maven.PublishReleases(fakemaven.Release{Name: mavenGroup + name, Version: version, Published: at, Jar: content})
		},
		remove:       func(name, version string) { maven.RemoveVersion(mavenGroup+name, version) },
		getIndexPath: func(name string) string { return "/maven/" + fakemaven.MetadataPath(mavenGroup+name) },
		getFilePath: func(name, version string) string {
			return "/maven/" + fakemaven.FilePath(mavenGroup+name, version, ".jar")
		},
		formats: []indexFormat{{"*/*", readMavenMetadata}},
	}}
}

// listSettings returns the keys of the ecosystem's section for the upstream at rootURL.
func (p *protocol) listSettings(rootURL string) map[string]string {
	if p.getSettings != nil {
		return p.getSettings(rootURL)
	}
	return map[string]string{"upstream": rootURL + p.root}
}

// addUpstreams adds the upstreams of protocols to m, and returns their configuration as TOML.
func addUpstreams(m *mirrortest.Mirror, protocols []*protocol) (configText string) {
	for _, p := range protocols {
		for key, value := range p.listSettings(m.AddUpstream(p.id, p.upstream, p.root).URL) {
			configText += fmt.Sprintf("%s.%s = %q\n", p.id, key, value)
		}
	}
	return configText
}

// formatSpec returns the package and version as the API writes them.
func (p *protocol) formatSpec(name, version string) string {
	return p.id + ":" + p.namePrefix + name + "@" + p.versionPrefix + version
}

// fetchVersions requests an index and returns its sorted versions. It returns an error only if a complete response does
// not parse.
func (p *protocol) fetchVersions(c *mirrortest.Client, name string, f indexFormat, encoding string) (resp mirrortest.Response, versions []string, err error) {
	resp = c.Get(p.getIndexPath(name), "Accept", f.accept, "Accept-Encoding", encoding)
	if resp.Status != http.StatusOK || resp.Err != nil {
		return resp, nil, nil
	}
	body, err := decodeBody(resp)
	if err == nil {
		versions, err = f.parseVersions(body)
	}
	slices.Sort(versions)
	return resp, versions, err
}

func decodeBody(resp mirrortest.Response) ([]byte, error) {
	if resp.Header.Get("Content-Encoding") != "gzip" {
		return resp.Body, nil
	}
	reader, err := gzip.NewReader(bytes.NewReader(resp.Body))
	if err != nil {
		return nil, err
	}
	return io.ReadAll(reader)
}

func readPackument(body []byte) ([]string, error) {
	var packument struct {
		Versions map[string]struct{} `json:"versions"`
		Tags     map[string]string   `json:"dist-tags"`
	}
	err := json.Unmarshal(body, &packument)
	for tag, version := range packument.Tags {
		if _, listed := packument.Versions[version]; !listed {
			err = fmt.Errorf("the tag %s points at %s, which is not listed", tag, version)
		}
	}
	return slices.Collect(maps.Keys(packument.Versions)), err
}

func readSimpleJSON(body []byte) (versions []string, err error) {
	var page struct {
		Files []struct {
			Filename string `json:"filename"`
		} `json:"files"`
	}
	err = json.Unmarshal(body, &page)
	for _, file := range page.Files {
		versions = append(versions, strings.Split(file.Filename, "-")[1])
	}
	return versions, err
}

var anchorPattern = regexp.MustCompile(`-([\d.]+)-py3-none-any\.whl</a>`)

func readSimpleHTML(body []byte) (versions []string, err error) {
	if !bytes.Contains(body, []byte("</html>")) {
		return nil, io.ErrUnexpectedEOF
	}
	for _, match := range anchorPattern.FindAllSubmatch(body, -1) {
		versions = append(versions, string(match[1]))
	}
	return versions, nil
}

func readMavenMetadata(body []byte) ([]string, error) {
	var metadata struct {
		Release  string   `xml:"versioning>release"`
		Versions []string `xml:"versioning>versions>version"`
	}
	err := xml.Unmarshal(body, &metadata)
	if metadata.Release != "" && !slices.Contains(metadata.Versions, metadata.Release) {
		err = fmt.Errorf("<release> is %s, which is not listed", metadata.Release)
	}
	return metadata.Versions, err
}

// readSparseIndex omits yanked versions, because the mirror hides a version from cargo by marking it as yanked.
func readSparseIndex(body []byte) (versions []string, err error) {
	for text := range bytes.Lines(body) {
		var line struct {
			Version string `json:"vers"`
			Yanked  bool   `json:"yanked"`
		}
		if err := json.Unmarshal(text, &line); err != nil {
			return nil, err
		}
		if !line.Yanked {
			versions = append(versions, line.Version)
		}
	}
	return versions, nil
}
