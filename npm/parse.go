package npm

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"time"

	"offing/internal/lib/jsonscan"
	"offing/internal/lib/textfile"
	"offing/registry"
	"offing/storage/digest"
)

// packument is a parsed package document: the upstream bytes, and the byte ranges that may be copied to clients.
// Members that identify a version or its tarball are always regenerated, so a duplicate or malformed member cannot
// expose a hidden version.
type packument struct {
	name     string
	body     []byte
	releases []release
	// indexByVersion maps a version to its index in releases.
	indexByVersion map[string]int
	tags           []distTag
	// descriptiveMembers are top-level members that only the full format has. timeMembers are the members of "time".
	descriptiveMembers, timeMembers []memberRange
	modified                        span
	// invalidTimeKeys are the keys of "time" whose values are not valid publish times.
	invalidTimeKeys []string
	// unlistedVersions have a publish time and no manifest, as after a takedown.
	unlistedVersions []string
	// manifestMembers and distMembers hold the member ranges of all releases.
	manifestMembers, distMembers []memberRange
}

// release is one version in a packument.
type release struct {
	version string
	// manifest and provenance are byte ranges of packument.body. memberIndexes and distIndexes are index ranges of
	// packument.manifestMembers and packument.distMembers.
	manifest, provenance              span
	memberIndexes, distIndexes        span
	hasAttestations, hasInstallScript bool
}

// distTag is a member of "dist-tags".
type distTag struct{ name, version string }

// span is a half-open range of byte offsets or slice indexes.
type span struct{ start, end int }

func (s span) sliceBytes(body []byte) []byte { return body[s.start:s.end] }

// memberRange is the byte range of one or more adjacent object members, including the commas between them.
type memberRange struct {
	span
	class memberClass
}

// memberClass is a bit set that determines which formats include a member.
type memberClass uint8

const (
	classEssential memberClass = 1 << iota
	classDescriptive
	classDeprecation
)

// parser holds the temporary state of ParseIndex.
type parser struct {
	jsonscan.Scanner
	*packument
	files        []registry.File
	publishTimes []publishTime
	// tarballURLPrefix is the conventional upstream tarball URL, up to the version.
	tarballURLPrefix string
	// packumentURL is nil if it is invalid.
	packumentURL *url.URL

	declaredName      []byte
	hasVersionsOrTime bool // true if the packument has a "versions" or "time" object
	unpublished       bool
}

type publishTime struct {
	version   []byte
	published time.Time
}

// ParseIndex parses a full packument. As in JavaScript, the last duplicate of a version or tag takes precedence.
func (s source) ParseIndex(name string, raw registry.RawIndex) (*registry.Index, error) {
	body := textfile.TrimUTF8BOM(raw.Body)
	p := parser{
		packument:        &packument{name: name, body: body, indexByVersion: map[string]int{}},
		tarballURLPrefix: s.server.BuildURL(formatTarballPrefix(name)),
	}
	p.packumentURL, _ = url.Parse(raw.URL)
	p.Reset(body)
	p.readRoot()
	if err := p.Finish(); err != nil {
		return nil, fmt.Errorf("parse the packument: %w", err)
	}
	if !p.hasVersionsOrTime {
		return nil, errors.New(`the response is not a packument: it has neither "versions" nor "time"`)
	}
	if string(p.declaredName) != name {
		return nil, fmt.Errorf("the packument has the name %.214q, expected %q", p.declaredName, name)
	}
	for _, d := range p.publishTimes {
		// If a version has duplicate publish times, use the later one, which quarantines it for longer.
		if i, ok := p.indexByVersion[string(d.version)]; ok && d.published.After(p.files[i].Published) {
			p.files[i].Published = d.published
		} else if !ok && len(d.version) > 0 && '0' <= d.version[0] && d.version[0] <= '9' && isPathSafeVersion(string(d.version)) {
			p.unlistedVersions = append(p.unlistedVersions, string(d.version))
		}
	}
	return &registry.Index{Files: p.files, Withdrawn: p.unpublished && len(p.files) == 0, Document: p.packument}, nil
}

// retainMember appends the member that was just read to ranges. It extends the last range if that is adjacent and has
// the same class.
func (p *parser) retainMember(ranges *[]memberRange, m *jsonscan.Member, c memberClass) {
	if n := len(*ranges); n > 0 && (*ranges)[n-1].end == m.PreviousEnd && (*ranges)[n-1].class == c {
		(*ranges)[n-1].end = p.GetOffset()
		return
	}
	*ranges = append(*ranges, memberRange{span{m.Start, p.GetOffset()}, c})
}

// checkEntryCount fails the parse if entryCount is too large for the size of the packument.
func (p *parser) checkEntryCount(entryCount int) {
	p.SetError(registry.CheckEntryCount(entryCount, len(p.body)))
}

// readValueSpan reads the next value and returns its byte range.
func (p *parser) readValueSpan() span {
	size := len(p.ReadValue())
	return span{p.GetOffset() - size, p.GetOffset()}
}

func (p *parser) readRoot() {
	if !p.EnterObject() {
		return
	}
	for m := (jsonscan.Member{}); p.ReadMember(&m); {
		switch string(m.Name) {
		case "name":
			p.declaredName = p.ReadString()
		case "versions":
			p.readVersions()
		case "time":
			p.readTimes()
		case "dist-tags":
			p.readTags()
		case "_id", "_rev", "author", "bugs", "contributors", "description", "homepage", "keywords",
			"license", "maintainers", "readme", "readmeFilename", "repository", "users":
			p.ReadValue()
			p.retainMember(&p.descriptiveMembers, &m, classDescriptive)
		default:
			// Drop every other member, since some, such as stagedVersions and _attachments, can expose a version.
			p.ReadValue()
		}
	}
}

func (p *parser) readTags() {
	if !p.EnterObject() {
		return
	}
	p.tags = nil
	indexByName := map[string]int{}
	for m := (jsonscan.Member{}); p.ReadMember(&m); {
		t := distTag{string(bytes.ToValidUTF8(m.Name, nil)), string(p.ReadString())}
		if i, ok := indexByName[t.name]; ok {
			p.tags[i] = t
			continue
		}
		indexByName[t.name] = len(p.tags)
		p.tags = append(p.tags, t)
		p.checkEntryCount(len(p.tags))
	}
}

// minPublishYear precedes every npm release. An earlier time is a placeholder, such as the Unix epoch, and must not
// make a version appear old.
const minPublishYear = 2009

func (p *parser) readTimes() {
	if !p.EnterObject() {
		return
	}
	p.hasVersionsOrTime = true
	for m := (jsonscan.Member{}); p.ReadMember(&m); {
		value := p.readValueSpan()
		if string(m.Name) == "unpublished" {
			p.unpublished = true
			continue
		}
		text := jsonscan.Unquote(value.sliceBytes(p.body))
		if len(text) == 0 {
			continue
		}
		// Retain even an invalid time: a client may be able to parse it, and Yarn 4 rejects a version that has none.
		p.retainMember(&p.timeMembers, &m, classEssential)
		var published time.Time
		if published.UnmarshalText(text) != nil || published.Year() < minPublishYear {
			p.invalidTimeKeys = append(p.invalidTimeKeys, string(m.Name))
			p.checkEntryCount(len(p.invalidTimeKeys))
			continue
		}
		if string(m.Name) == "modified" {
			p.modified = value
		}
		p.publishTimes = append(p.publishTimes, publishTime{m.Name, published.UTC()})
	}
}

func (p *parser) readVersions() {
	if !p.EnterObject() {
		return
	}
	p.hasVersionsOrTime = true
	p.releases, p.files = p.releases[:0], p.files[:0]
	clear(p.indexByVersion)
	start := p.GetOffset()
	for m := (jsonscan.Member{}); p.ReadMember(&m); {
		version := string(m.Name)
		if !isPathSafeVersion(version) {
			p.ReadValue()
			continue
		}
		if !p.EnterObject() {
			continue
		}
		rel, file := release{version: version}, registry.File{Name: version, Version: version}
		p.readManifest(&rel, &file)
		if i, ok := p.indexByVersion[version]; ok {
			p.releases[i], p.files[i] = rel, file
			continue
		}
		p.indexByVersion[version] = len(p.files)
		p.releases, p.files = append(p.releases, rel), append(p.files, file)
		p.checkEntryCount(len(p.files))
		if len(p.files) == sampleSize {
			p.reserveCapacity((len(p.body) - p.GetOffset()) / max((p.GetOffset()-start)/sampleSize, typicalManifestSize))
		}
	}
}

// After sampleSize versions, the parser estimates how many remain. Early manifests are the smallest, so the estimate
// assumes at least typicalManifestSize bytes per manifest.
const sampleSize, typicalManifestSize = 32, 2000

// reserveCapacity preallocates space for the given number of additional versions, because append grows a large slice by
// only 25%.
func (p *parser) reserveCapacity(versions int) {
	p.releases, p.files = slices.Grow(p.releases, versions), slices.Grow(p.files, versions)
	p.manifestMembers = slices.Grow(p.manifestMembers, versions*min(len(p.manifestMembers)/sampleSize+1, 16))
	p.distMembers, p.publishTimes = slices.Grow(p.distMembers, 2*versions), slices.Grow(p.publishTimes, versions)
}

// readManifest reads the members of the manifest object that the scanner has just entered.
func (p *parser) readManifest(rel *release, file *registry.File) {
	rel.manifest.start, rel.memberIndexes.start = p.GetOffset()-1, len(p.manifestMembers)
	for m := (jsonscan.Member{}); p.ReadMember(&m); {
		c := classDescriptive
		switch string(m.Name) {
		case "name", "version", "_resolved":
			p.ReadValue()
			continue
		case "dist":
			p.readDist(rel, file)
			continue
		case "scripts":
			rel.hasInstallScript = p.readScripts() || rel.hasInstallScript
		case "hasInstallScript", "gypfile":
			rel.hasInstallScript = isTrue(p.ReadValue()) || rel.hasInstallScript
		case "deprecated":
			p.ReadValue()
			c = classDeprecation
		case "dependencies", "optionalDependencies", "devDependencies", "peerDependencies", "peerDependenciesMeta",
			"bundleDependencies", "bundledDependencies", "acceptDependencies", "bin", "directories", "engines",
			"os", "cpu", "libc", "funding", "_hasShrinkwrap", "_npmUser":
			p.ReadValue()
			c = classEssential
		default:
			p.ReadValue()
		}
		p.retainMember(&p.manifestMembers, &m, c)
	}
	rel.manifest.end, rel.memberIndexes.end = p.GetOffset(), len(p.manifestMembers)
}

// readScripts reads "scripts" and reports whether it contains an install-time script.
func (p *parser) readScripts() (hasInstallScript bool) {
	if !p.EnterObject() {
		return false
	}
	for m := (jsonscan.Member{}); p.ReadMember(&m); {
		command := p.ReadValue()
		switch string(m.Name) {
		case "preinstall", "install", "postinstall":
			hasInstallScript = hasInstallScript || len(jsonscan.Unquote(command)) > 0
		}
	}
	return hasInstallScript
}

func (p *parser) readDist(rel *release, file *registry.File) {
	if !p.EnterObject() {
		return
	}
	rel.distIndexes.start, rel.hasAttestations = len(p.distMembers), false
	var tarball, integrity, shasum []byte
	for m := (jsonscan.Member{}); p.ReadMember(&m); {
		switch string(m.Name) {
		case "tarball":
			tarball = p.ReadString()
		case "attestations":
			p.readAttestations(rel)
		case "integrity":
			p.readChecksum(&m, &integrity)
		case "shasum":
			p.readChecksum(&m, &shasum)
		case "signatures", "fileCount", "unpackedSize":
			p.ReadValue()
			p.retainMember(&p.distMembers, &m, classEssential)
		case "npm-signature":
			p.ReadValue()
			p.retainMember(&p.distMembers, &m, classDescriptive)
		default:
			p.ReadValue()
		}
	}
	rel.distIndexes.end = len(p.distMembers)
	file.Location, file.Digest = p.resolveLocation(tarball, rel.version), selectStrongestDigest(integrity, shasum)
}

func (p *parser) readChecksum(m *jsonscan.Member, sum *[]byte) {
	if text := p.ReadString(); len(text) > 0 {
		*sum = text
		p.retainMember(&p.distMembers, m, classEssential)
	}
}

func (p *parser) readAttestations(rel *release) {
	rel.provenance = span{}
	if rel.hasAttestations = p.EnterObject(); !rel.hasAttestations {
		return
	}
	for m := (jsonscan.Member{}); p.ReadMember(&m); {
		if value := p.readValueSpan(); string(m.Name) == "provenance" {
			rel.provenance = value
		}
	}
}

// resolveLocation converts a tarball URL to a File.Location: empty for the conventional URL, otherwise the absolute
// URL.
func (p *parser) resolveLocation(tarball []byte, version string) string {
	remainder, hasPrefix := bytes.CutPrefix(tarball, []byte(p.tarballURLPrefix))
	urlVersion, hasSuffix := bytes.CutSuffix(remainder, []byte(tarballSuffix))
	if len(tarball) == 0 || hasPrefix && hasSuffix && string(urlVersion) == version {
		return ""
	}
	if p.packumentURL != nil && !bytes.Contains(tarball, []byte("://")) {
		if resolved, err := registry.ResolveRelativeURL(p.packumentURL, string(tarball)); err == nil {
			return resolved
		}
	}
	return string(tarball)
}

// algorithms lists the digest algorithms that npm uses, strongest first, with their sizes in bytes.
var algorithms = [...]struct {
	name string
	size int
}{{"sha512", 64}, {"sha384", 48}, {"sha256", 32}, {"sha1", 20}}

// selectStrongestDigest returns the strongest valid digest in the SRI string integrity. It falls back to the SHA-1
// shasum, and then to an empty digest.
func selectStrongestDigest(integrity, shasum []byte) digest.Digest {
	var sumBuffer [72]byte
	var textBuffer [136]byte
	for _, algorithm := range algorithms {
		for entry := range bytes.FieldsSeq(integrity) {
			name, encoded, _ := bytes.Cut(entry, []byte("-"))
			if string(name) != algorithm.name {
				continue
			}
			encoded, _, _ = bytes.Cut(encoded, []byte("?"))
			sum, err := base64.RawStdEncoding.AppendDecode(sumBuffer[:0], bytes.TrimRight(encoded, "="))
			if err == nil && len(sum) == algorithm.size {
				// Bypass digest.New, whose redundant hex validation would take 20% of the parse time.
				return digest.Digest(hex.AppendEncode(append(append(textBuffer[:0], name...), ':'), sum))
			}
		}
	}
	if len(shasum) > 0 {
		if digest, err := digest.Parse("sha1:" + string(shasum)); err == nil {
			return digest
		}
	}
	return ""
}
