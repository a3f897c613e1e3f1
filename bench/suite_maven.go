package main

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakemaven"
	"offing/internal/testutil/osvtest"
)

const maven = "maven"

// mavenFixture is a mirror whose Maven upstream has one artifact.
type mavenFixture struct {
	mirror   *server
	artifact *testPackage
}

func newMavenSuite() suite {
	return suite{name: "maven", title: "Warm Maven requests per second, as a percentage of nginx's", wide: true, rows: []row{
		{"metadata", "maven-metadata.xml, 300 versions", newMavenMeasurement(route{fetchAndVerify: fetchMavenMetadata})},
		{"jar", "20 KB jar", newMavenMeasurement(route{fetchAndVerify: fetchMavenJar, fromDisk: true})},
	}}
}

func newMavenMeasurement(measuredRoute route) func(*benchmark) (result, error) {
	return func(b *benchmark) (result, error) {
		f, err := memoize(b, maven, b.startMavenFixture)
		if err != nil {
			return result{}, err
		}
		return b.measureThroughput([]*server{f.mirror}, f.artifact, measuredRoute, 0.55)
	}
}

func (b *benchmark) startMavenFixture() (*mavenFixture, error) {
	g, repository := b.newGenerator(maven), fakemaven.New()
	p := &testPackage{ecosystem: maven, versionCount: 300, name: "test.bench.libraries:bench-core"}
	for _, r := range g.generateReleases(p, false) {
		release := fakemaven.Release{Name: p.name, Version: r.version, Published: r.published}
		if r.version == p.getNewestAllowed() {
			release.Jar = g.randomBytes(20e3)
			p.digest = sha256.Sum256(release.Jar)
		}
		repository.PublishReleases(release)
	}
	export := osvtest.NewExport()
	export.AddRecords(osvtest.NewVulnerability("BENCH-maven", "Maven", p.name, "0", "", "HIGH")) // It is below the default threshold.
	upstream, advisories := fake.StartServer(repository, time.Now), fake.StartServer(export, time.Now)
	b.addCleanup(upstream.Close)
	b.addCleanup(advisories.Close)
	o, err := b.startOffing(serverConfig{env: []string{"OFFING_MAVEN_UPSTREAM=" + upstream.URL, "OFFING_OSV_SOURCE=" + advisories.URL}})
	if err != nil {
		return nil, err
	}
	o.roots[maven] = o.url + "/maven/"
	return &mavenFixture{o.server, p}, nil
}

func fetchMavenMetadata(b *benchmark, s *server, p *testPackage) (request, *httpResponse, error) {
	r := s.newRequest(maven, fakemaven.MetadataPath(p.name)).withHeader("Accept-Encoding", "gzip")
	response, err := b.sendRequest(r)
	if err != nil {
		return r, nil, err
	}
	var listed []string
	for _, match := range regexp.MustCompile(`<version>(.*?)</version>`).FindAllSubmatch(response.body, -1) {
		listed = append(listed, string(match[1]))
	}
	if !slices.Equal(listed, p.allowed) {
		err = fmt.Errorf("%s lists %d versions, expected the %d allowed ones", r.url, len(listed), len(p.allowed))
	}
	return r, response, err
}

func fetchMavenJar(b *benchmark, s *server, p *testPackage) (request, *httpResponse, error) {
	r := s.newRequest(maven, fakemaven.FilePath(p.name, p.getNewestAllowed(), ".jar"))
	response, err := b.getFile(p, r)
	return r, response, err
}
