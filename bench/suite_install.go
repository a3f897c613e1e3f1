package main

import (
	"encoding/json/v2"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"offing/internal/testutil/fakenpm"
)

const (
	treeSize = 320
	// treeFanOut is the number of dependencies of each inner package and of the root project.
	treeFanOut = 7
)

func newInstallSuite() suite {
	return suite{name: "install", title: "A real client", rows: []row{
		{"npm", "`npm install` of 320 packages from a warm mirror, with no lockfile or cache, relative to nginx's time", measureInstall},
	}}
}

// A packageTree is a set of installable packages that form a dependency tree.
type packageTree []*testPackage

// getTreeDependencies returns the dependencies of the package at index i, or of the root project if i is -1.
// Each name is prefix followed by an index.
func getTreeDependencies(prefix string, i int) map[string]string {
	dependencies := map[string]string{}
	for child := (i + 1) * treeFanOut; child < min((i+2)*treeFanOut, treeSize); child++ {
		dependencies[fmt.Sprint(prefix, child)] = "^1.0.0"
	}
	return dependencies
}

func (b *benchmark) getPackageTree() (packageTree, error) {
	return memoize(b, "tree", func() (packageTree, error) {
		g, t := b.newGenerator("tree"), make(packageTree, treeSize)
		for i := range t {
			t[i] = &testPackage{ecosystem: npm, versionCount: 6 + min(int(25*g.ExpFloat64()), 190), name: fmt.Sprint("tree-", i)}
			for _, r := range g.generateReleases(t[i], false) {
				release := fakenpm.Release{Name: t[i].name, Version: r.version, Published: r.published, Dependencies: getTreeDependencies("tree-", i), Tarball: g.randomBytes(32)}
				if r.version == t[i].getNewestAllowed() {
					release.Tarball, release.Payload = nil, g.randomBytes(1000+int(20e3*g.ExpFloat64()))
				}
				b.origin.npm.PublishReleases(release)
			}
		}
		return t, nil
	})
}

// copyTree stores Offing's responses for nginx to serve as a registry. It sends nginx's address as the Host header,
// from which Offing builds tarball URLs.
func (b *benchmark) copyTree(t packageTree, from *server, to *referenceServers) error {
	for _, p := range t {
		index := from.newIndexRequest(p).withHeader("Host", strings.TrimPrefix(to.urls[to.nginx], "http://"))
		for path, r := range map[string]request{
			p.name + "/abbreviated": index,
			p.name + "/full":        index.withHeader("Accept", acceptFull),
			fakenpm.TarballPath(p.name, p.getNewestAllowed()): from.newTarballRequest(p, p.getNewestAllowed()),
		} {
			response, err := b.sendRequest(r)
			if err != nil {
				return err
			}
			if err := to.saveResponse("/npm/"+path, response); err != nil {
				return err
			}
		}
	}
	return nil
}

// A lockfile is npm's package-lock.json.
type lockfile struct {
	Version  int                      `json:"lockfileVersion"`
	Packages map[string]lockfileEntry `json:"packages"`
}

type lockfileEntry struct {
	Version  string `json:"version,omitempty"`
	Resolved string `json:"resolved,omitempty"`
}

// formatNpmrc returns .npmrc content that points an npm client at s.
func (s *server) formatNpmrc() string {
	config := "registry=" + s.roots[npm] + "\n"
	if s.token != "" {
		config += strings.TrimPrefix(s.roots[npm], "http:") + ":_authToken=" + s.token + "\n"
	}
	return config
}

// writeProject writes the package.json of the root project to dir. prefix starts the names of its tree.
func writeProject(dir, prefix string) error {
	manifest, err := json.Marshal(map[string]map[string]string{"dependencies": getTreeDependencies(prefix, -1)})
	return errors.Join(err, writeFile(filepath.Join(dir, "package.json"), manifest))
}

// timeInstall times npm install in a new project, and verifies that it resolved the newest allowed version of every
// package from s.
func (b *benchmark) timeInstall(t packageTree, s *server) (time.Duration, error) {
	dir, err := b.createDirectory("project")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)
	root := s.roots[npm]
	config := s.formatNpmrc() + "cache=" + filepath.Join(dir, "cache") + "\naudit=false\nfund=false\nupdate-notifier=false\nignore-scripts=true\n"
	if err := errors.Join(writeFile(filepath.Join(dir, ".npmrc"), []byte(config)), writeProject(dir, strings.TrimSuffix(t[0].name, "0"))); err != nil {
		return 0, err
	}
	cmd := b.newCommand("npm", "install")
	cmd.Dir = dir
	s.pid.waitUntilIdle()
	_, duration, err := runTimedCommand(cmd, 0)
	if err != nil {
		return 0, err
	}
	var lock lockfile
	text, err := os.ReadFile(filepath.Join(dir, "package-lock.json"))
	if err := errors.Join(err, json.Unmarshal(text, &lock)); err != nil {
		return 0, err
	}
	for _, p := range t {
		if entry := lock.Packages["node_modules/"+p.name]; entry.Version != p.getNewestAllowed() || !strings.HasPrefix(entry.Resolved, root) {
			return 0, fmt.Errorf("npm locked %s as %v, expected %s from %s", p.name, entry, p.getNewestAllowed(), root)
		}
	}
	return duration, nil
}

func measureInstall(b *benchmark) (result, error) {
	mirrors, err := b.getMirrors(npm)
	if err != nil {
		return result{}, err
	}
	t, _ := b.getPackageTree()
	if b.isComparison() {
		duration, err := b.timeInstall(t, mirrors[0]) // The warm-up pair fills the mirror's cache.
		return result{value: formatDuration(duration), cost: float64(duration)}, err
	}
	references, err := b.getReferenceServers()
	if err != nil {
		return result{}, err
	}
	if err := b.copyTree(t, mirrors[0], references); err != nil {
		return result{}, err
	}
	warm := map[*server]bool{references.nginx: true}
	samples, err := runInterleaved(b.rounds, append([]*server{references.nginx}, mirrors...), nil, func(s *server) (time.Duration, error) {
		if !warm[s] {
			if _, err := b.timeInstall(t, s); err != nil {
				return 0, err
			}
			warm[s] = true
		}
		return b.timeInstall(t, s)
	})
	if err != nil {
		return result{}, err
	}
	nginx := computeMedian(samples[references.nginx])
	ratio := func(times []time.Duration) float64 { return float64(computeMedian(times)) / float64(nginx) }
	format := func(times []time.Duration) string { return fmt.Sprintf("%.2f", ratio(times)) }
	r := result{value: format(samples[mirrors[0]]), target: "1.05", meetsTarget: ratio(samples[mirrors[0]]) <= 1.05}
	r.addCell("nginx", formatDuration(nginx))
	addServerCells(&r, mirrors[1:], samples, format)
	return r, nil
}
