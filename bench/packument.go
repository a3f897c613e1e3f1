package main

import (
	"crypto/sha1" //nolint:gosec // npm's shasum.
	"crypto/sha256"
	"crypto/sha512"
	"encoding/base64"
	"fmt"
	"strings"

	"offing/internal/testutil/archivetest"
	"offing/internal/testutil/fakenpm"
)

// publishPackument publishes a packument that resembles those of the public registry: most of its bytes are in members
// that rarely change between versions, and most of its compressed size is digests and signatures. All generated text is
// ASCII, so %q produces valid JSON.
func (g generator) publishPackument(o *origin, p *testPackage, releases []release) {
	const dateFormat = "2006-01-02T15:04:05.000Z"
	base64 := base64.StdEncoding.EncodeToString
	owner := g.randomWord()
	maintainer := fmt.Sprintf(`{"name":%q,"email":"%[1]s@mail.test"}`, owner)
	commonFields := fmt.Sprintf(`"description":%q,"license":"MIT","repository":{"type":"git","url":"git+https://code.test/%s/%s.git"},"maintainers":[%s]`,
		g.randomWords(8), owner, p.name, maintainer)
	keyID := base64(g.randomBytes(32))

	// A manifest and its publish time take about 1,080 bytes, plus about 28 for each dependency or export.
	entries := max(3, (p.indexSize/p.versionCount-1080)/28)
	dependencies, development, exports := g.randomDependencies(entries/6+1), g.randomDependencies(entries/3), make([]string, entries/2)
	for i := range exports {
		exports[i] = fmt.Sprintf(`"./%s%d":"./lib/%s.js"`, g.randomWord(), i, g.randomWord()[:4])
	}

	versions, times := make([]string, len(releases)), make([]string, len(releases))
	for i, r := range releases {
		for _, list := range [][]string{dependencies, development} {
			changedEntry := &list[g.IntN(len(list))]
			name, _, _ := strings.Cut(*changedEntry, ":")
			*changedEntry = fmt.Sprintf("%s:%q", name, g.randomRange())
		}
		path, tarball := "/"+fakenpm.TarballPath(p.name, r.version), g.randomBytes(32)
		isDownloaded := r.version == p.getNewestAllowed()
		if isDownloaded {
			manifest := fmt.Sprintf(`{"name":%q,"version":%q,"dependencies":{%s}}`, p.name, r.version, strings.Join(dependencies, ","))
			tarball = archivetest.Files{"package.json": manifest, "payload.bin": string(g.randomBytes(p.fileSize))}.BuildTarGzip("package/")
			p.digest = sha256.Sum256(tarball)
		}
		// Denied versions have files too, so that a mirror that serves one is detected.
		if p.fileSize > 0 || isDownloaded {
			o.putFile(path, tarball)
		}
		integrity := sha512.Sum512(tarball)
		versions[i] = fmt.Sprintf(`%[2]q:{"name":%[1]q,"version":%[2]q,"_id":"%[1]s@%[2]s",%[3]s,"main":"lib/index.js","engines":{"node":">=18"},`+
			`"scripts":{"test":"node --test"},"dependencies":{%s},"devDependencies":{%s},"exports":{%s},"gitHead":"%x","_npmUser":%s,`+
			`"dist":{"integrity":"sha512-%s","shasum":"%x","tarball":%q,"fileCount":%d,"unpackedSize":%d,"signatures":[{"keyid":"SHA256:%s","sig":%q}]},`+
			`"_npmOperationalInternal":{"tmp":"tmp/%d_%v"}}`,
			p.name, r.version, commonFields, strings.Join(dependencies, ","), strings.Join(development, ","), strings.Join(exports, ","), g.randomBytes(20), maintainer,
			base64(integrity[:]), sha1.Sum(tarball), o.url+path, 5+g.IntN(200), g.IntN(1e6), keyID, base64(g.randomBytes(71)), //nolint:gosec // npm's shasum.
			r.published.UnixMilli(), g.Float64())
		times[i] = fmt.Sprintf("%q:%q", r.version, r.published.Format(dateFormat))
	}
	last := releases[len(releases)-1]
	o.putJSON("/"+p.name, fmt.Appendf(nil,
		`{"_id":%[1]q,"name":%[1]q,"dist-tags":{"latest":%q},"versions":{%s},"time":{"created":%q,"modified":%q,%s},%s,"readme":%q}`,
		p.name, last.version, strings.Join(versions, ","), releases[0].published.Format(dateFormat), last.published.Format(dateFormat),
		strings.Join(times, ","), commonFields, g.randomWords(40)))
}

func (g generator) randomDependencies(n int) []string {
	list := make([]string, n)
	for i := range list {
		list[i] = fmt.Sprintf(`"%s-%s%d":%q`, g.randomWord(), g.randomWord(), i, g.randomRange())
	}
	return list
}

// publishBulkPackages publishes n packages of 20 versions, without advisories and with one small file. The first packages are the same
// for every n.
func (b *benchmark) publishBulkPackages(n int) []*testPackage {
	packages := make([]*testPackage, n)
	for i := range packages {
		name := fmt.Sprint(bulkPrefix, i)
		packages[i], _ = memoize(b, name, func() (*testPackage, error) {
			p, g := &testPackage{packageSpec: packageSpec{npm, 20, 30e3, 0}, name: name}, b.newGenerator(name)
			g.publishPackument(b.origin, p, g.generateReleases(p, false))
			return p, nil
		})
	}
	return packages
}

const bulkPrefix = "crowd-"
