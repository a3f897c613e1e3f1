package main

import (
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"offing/internal/testutil/fakecrates"
	"offing/internal/testutil/fakepypi"
)

// Ecosystem IDs, as in Offing's routes.
const (
	npm    = "npm"
	pypi   = "pypi"
	crates = "crates"
	brew   = "brew"
)

// A packageSpec describes a package to generate.
type packageSpec struct {
	ecosystem    string
	versionCount int // at least 6
	indexSize    int // npm only: approximate packument size in bytes
	fileSize     int // npm only: approximate size in bytes of the tarball of the newest allowed version
}

var (
	npm10KB   = packageSpec{npm, 6, 10e3, 20e3}
	npm1MB    = packageSpec{npm, 400, 1e6, 20e3}
	npm15MB   = packageSpec{npm, 4000, 15e6, 20e3}
	file20MB  = packageSpec{npm, 6, 10e3, 20e6}
	pypi4000  = packageSpec{ecosystem: pypi, versionCount: 4000 / filesPerRelease}
	crates300 = packageSpec{ecosystem: crates, versionCount: 300}
)

// The versions that advisories refer to in a flagged package.
const (
	malwareVersion    = "1.0.1"
	vulnerableVersion = "1.0.2"
	fixedVersion      = "1.0.3"
)

// A testPackage is a published package and the expected verdicts on its versions.
type testPackage struct {
	packageSpec
	name                          string
	allowed, quarantined, flagged []string // versions in ascending order
	// filename and digest identify the downloadable file of the newest allowed version.
	filename string
	digest   [sha256.Size]byte
}

func (p *testPackage) getNewestAllowed() string { return p.allowed[len(p.allowed)-1] }

// A release is a version and its publish time.
type release struct {
	version   string
	published time.Time
}

// A generator produces the same data for the same seed and label. Publish times are relative to now.
type generator struct {
	*rand.Rand
	source *rand.ChaCha8
	now    time.Time
}

func (b *benchmark) newGenerator(label string) generator {
	source := rand.NewChaCha8(sha256.Sum256(fmt.Append(nil, b.seed, "/", label)))
	return generator{rand.New(source), source, b.now}
}

func (g generator) randomBytes(n int) []byte {
	content := make([]byte, n)
	_, _ = g.source.Read(content) // ChaCha8.Read never fails.
	return content
}

func (g generator) randomWord() string {
	var word []byte
	for range 2 + g.IntN(3) {
		word = append(word, "bcdfglmnprstvw"[g.IntN(14)], "aeiou"[g.IntN(5)])
	}
	return string(word)
}

func (g generator) randomWords(n int) string {
	words := make([]string, n)
	for i := range words {
		words[i] = g.randomWord()
	}
	return strings.Join(words, " ")
}

func (g generator) randomRange() string {
	return fmt.Sprintf("^%d.%d.%d", g.IntN(12), g.IntN(30), g.IntN(10))
}

// generateReleases spreads p's versions over up to eight years, with the newest 2% in the last three days, and appends
// each to p.allowed, p.quarantined or p.flagged. No pause lasts a year, which with a large file would be suspicious.
func (g generator) generateReleases(p *testPackage, flagged bool) []release {
	const day = 24 * time.Hour
	agedCount := p.versionCount - max(1, p.versionCount/50)
	releases, span := make([]release, p.versionCount), min(8*365*day, time.Duration(min(agedCount, 100))*180*day)
	for i := range releases {
		version := fmt.Sprintf("%d.%d.%d", 1+i/200, i/10%20, i%10)
		age := 30*day + time.Duration((float64(agedCount-i)-g.Float64())/float64(agedCount)*float64(span))
		switch {
		case i >= agedCount:
			age, p.quarantined = 3*day/time.Duration(2+i-agedCount), append(p.quarantined, version)
		case flagged && (version == malwareVersion || version == vulnerableVersion):
			p.flagged = append(p.flagged, version)
		default:
			p.allowed = append(p.allowed, version)
		}
		releases[i] = release{version, g.now.Add(-age)}
	}
	return releases
}

// getSharedPackage returns the package that all warm rows use for a spec.
func (b *benchmark) getSharedPackage(s packageSpec) (*testPackage, error) {
	return memoize(b, fmt.Sprint(s), func() (*testPackage, error) { return b.publishNewPackage(s) })
}

// publishNewPackage publishes a flagged package that no mirror has requested yet.
func (b *benchmark) publishNewPackage(s packageSpec) (*testPackage, error) {
	n := b.nextCount(s.ecosystem)
	if n >= flaggedPackageCounts[s.ecosystem] {
		return nil, fmt.Errorf("the advisories flag only %d packages for %s; run fewer rounds or rows at once", n, s.ecosystem)
	}
	p := &testPackage{packageSpec: s, name: formatFlaggedName(n)}
	g := b.newGenerator(fmt.Sprint(s, b.nextCount("fresh "+fmt.Sprint(s))))
	publish := map[string]func(*origin, *testPackage, []release){npm: g.publishPackument, pypi: g.publishPyPIProject, crates: g.publishCrate}[s.ecosystem]
	publish(b.origin, p, g.generateReleases(p, true))
	return p, nil
}

const filesPerRelease = 20

// publishPyPIProject publishes each release with a source archive and wheels for several platforms.
func (g generator) publishPyPIProject(o *origin, p *testPackage, releases []release) {
	platforms := []string{"manylinux_2_17_x86_64.manylinux2014_x86_64", "manylinux_2_28_aarch64", "musllinux_1_2_x86_64", "macosx_14_0_arm64", "win_amd64"}
	for _, r := range releases {
		for i := range filesPerRelease {
			file := fakepypi.File{
				Project: p.name, Version: r.version, Published: r.published.Add(time.Duration(i)*time.Second + time.Duration(g.IntN(1e9))),
				Sdist: i == filesPerRelease-1, Tag: fmt.Sprintf("cp3%[1]d-cp3%[1]d-%s", 10+i/len(platforms), platforms[i%len(platforms)]),
				RequiresPython: ">=3.10", Requires: []string{g.randomWord()}, Content: g.randomBytes(32 + g.IntN(200)),
			}
			downloaded := i == 0 && r.version == p.getNewestAllowed()
			if downloaded {
				file.Content, file.Payload, file.Requires = nil, g.randomBytes(20e3), nil
			}
			if filename, content := o.pypi.PublishFile(file); downloaded {
				p.filename, p.digest = filename, sha256.Sum256(content)
			}
		}
	}
}

// publishCrate publishes the releases, changing one dependency requirement in each.
func (g generator) publishCrate(o *origin, p *testPackage, releases []release) {
	deps := make([]fakecrates.Dep, 12)
	for i := range deps {
		deps[i] = fakecrates.Dep{Name: g.randomWord() + "-" + g.randomWord(), Req: g.randomRange(), Optional: g.IntN(3) == 0}
	}
	for _, r := range releases {
		deps = append([]fakecrates.Dep(nil), deps...)
		deps[g.IntN(len(deps))].Req = g.randomRange()
		crate := fakecrates.Crate{Name: p.name, Version: r.version, Published: r.published, Deps: deps, Content: g.randomBytes(32)}
		if r.version == p.getNewestAllowed() {
			crate.Content, crate.Payload = nil, g.randomBytes(20e3)
			p.digest = sha256.Sum256(o.crates.PublishCrate(crate))
		} else {
			o.crates.PublishCrate(crate)
		}
	}
}
