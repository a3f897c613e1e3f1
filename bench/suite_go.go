package main

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakego"
	"offing/internal/testutil/osvtest"
)

const (
	goModules = "go"
	// requirementCount is the number of modules that the project of the download row requires.
	requirementCount = 150
)

// goFixture is a mirror whose Go upstream has one module with many versions, and the requirements of one project.
type goFixture struct {
	mirror       *server
	module       *testPackage
	requirements []fakego.Module
}

func newGoSuite() suite {
	return suite{name: "go", title: "Go modules from a warm mirror, relative to nginx", wide: true, rows: []row{
		{"list", "Version list, 200 versions, requests per second", newGoMeasurement(route{fetchAndVerify: fetchVersionList})},
		{"zip", "20 KB module, requests per second", newGoMeasurement(route{fetchAndVerify: fetchModuleArchive, fromDisk: true})},
		{"download", "`go mod download` of 150 modules with an empty module cache, time", measureModuleDownload},
	}}
}

func newGoMeasurement(measuredRoute route) func(*benchmark) (result, error) {
	return func(b *benchmark) (result, error) {
		f, err := memoize(b, goModules, b.startGoFixture)
		if err != nil {
			return result{}, err
		}
		return b.measureThroughput([]*server{f.mirror}, f.module, measuredRoute, 0.55)
	}
}

func (b *benchmark) startGoFixture() (*goFixture, error) {
	g, proxy := b.newGenerator(goModules), fakego.New(time.Now)
	f := &goFixture{module: &testPackage{ecosystem: goModules, versionCount: 200, name: "bench.test/libraries/core"}}
	for _, r := range g.generateReleases(f.module, true) {
		m := fakego.Module{Path: f.module.name, Version: "v" + r.version, Cached: r.published}
		if r.version != f.module.getNewestAllowed() {
			proxy.PublishModule(m)
			continue
		}
		m.Files = map[string][]byte{"data": g.randomBytes(20e3)}
		f.module.digest = sha256.Sum256(proxy.PublishModule(m).Zip)
	}
	for i := range requirementCount {
		files := map[string][]byte{}
		for n := range 1 + int(10*g.ExpFloat64()) {
			files[fmt.Sprintf("file%d.txt", n)] = g.randomBytes(int(10e3 * g.ExpFloat64()))
		}
		m := fakego.Module{Path: fmt.Sprint("bench.test/libraries/lib", i), Version: "v1.0.0", Cached: b.now.AddDate(0, 0, -30-i), Files: files}
		f.requirements = append(f.requirements, proxy.PublishModule(m))
	}
	export := osvtest.NewExport()
	export.AddRecords(osvtest.NewMalware("MAL-BENCH-go", "Go", f.module.name, malwareVersion),
		osvtest.NewVulnerability("BENCH-go", "Go", f.module.name, vulnerableVersion, fixedVersion, "CRITICAL"))
	upstream, advisories := fake.StartServer(proxy, time.Now), fake.StartServer(export, time.Now)
	b.addCleanup(upstream.Close)
	b.addCleanup(advisories.Close)

	// The go command sends no token without TLS.
	env := []string{"OFFING_OSV=" + advisories.URL, "OFFING_ANONYMOUS=default"}
	for key, value := range proxy.GetSettings(upstream.URL) {
		env = append(env, "OFFING_GO_"+strings.ToUpper(key)+"="+value)
	}
	o, err := b.startOffing(serverConfig{env: env})
	if err != nil {
		return nil, err
	}
	o.roots[goModules], f.mirror = o.url+"/go/", o.server
	return f, nil
}

func fetchVersionList(b *benchmark, s *server, p *testPackage) (request, *httpResponse, error) {
	r := s.newRequest(goModules, p.name+"/@v/list").withHeader("Accept-Encoding", "gzip")
	response, err := b.sendRequest(r)
	if err != nil {
		return r, nil, err
	}
	if listed := strings.Fields(strings.ReplaceAll(string(response.body), "v", "")); !slices.Equal(listed, p.allowed) {
		err = fmt.Errorf("%s lists %d versions, expected the %d allowed ones", r.url, len(listed), len(p.allowed))
	}
	return r, response, err
}

func fetchModuleArchive(b *benchmark, s *server, p *testPackage) (request, *httpResponse, error) {
	r := s.newRequest(goModules, p.name+"/@v/v"+p.getNewestAllowed()+".zip")
	response, err := b.getFile(p, r)
	return r, response, err
}

func measureModuleDownload(b *benchmark) (result, error) {
	f, err := memoize(b, goModules, b.startGoFixture)
	if err != nil {
		return result{}, err
	}
	references, err := b.getReferenceServers()
	if err != nil {
		return result{}, err
	}
	references.nginx.roots[goModules] = references.urls[references.nginx] + "/go/"
	for _, m := range f.requirements {
		for _, suffix := range []string{".info", ".mod", ".zip"} {
			path := m.Path + "/@v/" + m.Version + suffix
			response, err := b.sendRequest(f.mirror.newRequest(goModules, path))
			if err == nil {
				err = references.saveResponse("/go/"+path, response)
			}
			if err != nil {
				return result{}, err
			}
		}
	}
	newSampler := func(s *server) func() (float64, error) {
		return func() (float64, error) {
			duration, err := b.timeModuleDownload(f.requirements, s)
			return float64(duration), err
		}
	}
	c, err := measurePairs(3*b.rounds, newSampler(references.nginx), newSampler(f.mirror))
	r := result{value: fmt.Sprintf("%.2f", c.ratio), target: "1.10", meetsTarget: c.ratio <= 1.1, cost: c.ratio}
	r.addCell("nginx", formatDuration(time.Duration(c.referenceMedian)))
	return r, err
}

// timeModuleDownload times go mod download in a new project. The go command verifies every file against go.sum.
func (b *benchmark) timeModuleDownload(requirements []fakego.Module, s *server) (time.Duration, error) {
	dir, err := b.createDirectory("project")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)
	goMod, goSum := []byte("module project.test\n\ngo 1.27\n\n"), []byte{}
	for _, m := range requirements {
		goMod, goSum = fmt.Appendf(goMod, "require %s %s\n", m.Path, m.Version), append(goSum, m.FormatSums()...)
	}
	if err := errors.Join(writeFile(filepath.Join(dir, "go.mod"), goMod), writeFile(filepath.Join(dir, "go.sum"), goSum)); err != nil {
		return 0, err
	}
	cache, cmd := filepath.Join(dir, "cache"), b.newCommand("go", "mod", "download")
	cmd.Dir, cmd.Env = dir, append(cmd.Env, "GOPROXY="+s.roots[goModules], "GOSUMDB=off", "GOMODCACHE="+cache, "GOFLAGS=-modcacherw", "GOTOOLCHAIN=local")
	s.pid.waitUntilIdle()
	_, duration, err := runTimedCommand(cmd, 0)
	if extracted, _ := filepath.Glob(filepath.Join(cache, "bench.test", "libraries", "*", "lib.go")); err == nil && len(extracted) != len(requirements) {
		err = fmt.Errorf("go mod download extracted %d modules, expected %d", len(extracted), len(requirements))
	}
	return duration, err
}
