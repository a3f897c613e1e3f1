package npm

import (
	"bufio"
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"slices"
	"time"

	"offing/registry"
)

const (
	jsonType        = "application/json"
	abbreviatedType = "application/vnd.npm.install-v1+json"
)

// The index formats.
var (
	fullFormat        = registry.IndexFormat{Name: "full", ContentType: jsonType}
	abbreviatedFormat = registry.IndexFormat{Name: "abbreviated", ContentType: abbreviatedType}
	// lockfileFormat is abbreviatedFormat plus a deprecated entry for each hidden or unlisted version. npm requests it
	// for a lockfile entry that has no resolved URL. It then requests that version's tarball, which is served or
	// denied, and logged, as for any other lockfile.
	lockfileFormat = registry.IndexFormat{Name: "locked", ContentType: abbreviatedType}
	tagsFormat     = registry.IndexFormat{Name: "tags", ContentType: jsonType}
	// latestFormat renders a latestRelease, for search results.
	latestFormat = registry.IndexFormat{Name: "latest", ContentType: jsonType}
)

const manifestFormatName = "manifest"

// newManifestFormat returns the format that renders the manifest of selector, which is a version or a dist-tag.
func newManifestFormat(selector string) registry.IndexFormat {
	return registry.IndexFormat{Name: manifestFormatName, Argument: selector, ContentType: jsonType}
}

type latestRelease struct {
	Version string    `json:"version"`
	Date    time.Time `json:"date,omitzero"`
}

const (
	allClasses       = classEssential | classDescriptive | classDeprecation
	vulnerableNotice = "Offing serves this vulnerable version for projects that already use it. Move to another version."
	deniedNotice     = "Offing does not serve this version."
)

// renderer writes a packument in one format.
type renderer struct {
	tagResolver
	w *bufio.Writer
	// Each prefix is the constant JSON text that precedes a version string in a manifest.
	versionPrefix, tarballPrefix, attestationsPrefix string
}

// RenderIndex implements registry.Document.
func (d *packument) RenderIndex(w *bufio.Writer, format registry.IndexFormat, view *registry.View) error {
	if len(d.releases) == 0 && (format != lockfileFormat || len(d.unlistedVersions) == 0) {
		return registry.NewNotFoundError("npm:%s has no versions upstream", d.name)
	}
	base := quoteJSON(view.BaseURL)
	base = base[:len(base)-1]
	r := renderer{
		packument: d, view: view,
		w:                  w,
		versionPrefix:      `{"name":"` + d.name + `","version":"`,
		tarballPrefix:      `,"dist":{"tarball":` + base + formatTarballPrefix(d.name),
		attestationsPrefix: `,"attestations":{"url":` + base + formatAttestationsPrefix(d.name),
	}
	switch format.Name {
	case manifestFormatName:
		i, err := r.findVersionOrTag(format.Argument)
		if err == nil {
			r.writeManifest(i, allClasses)
		}
		return err
	case latestFormat.Name:
		i, err := r.findTag(latestTag)
		if err != nil {
			return err
		}
		return json.MarshalWrite(w, latestRelease{d.releases[i].version, view.Files[i].Published})
	}
	if format != lockfileFormat && !slices.ContainsFunc(view.Files, func(f registry.FileView) bool { return f.Visibility != registry.Denied }) {
		return registry.HiddenFileError(d.findUpstreamLatest())
	}
	if format == tagsFormat {
		r.writeTags()
	} else {
		r.writePackument(format)
	}
	return nil
}

// findUpstreamLatest returns the index of the version that upstream tags as latest, or else the last index.
func (d *packument) findUpstreamLatest() int {
	version, _ := d.getUpstreamTag(latestTag)
	if i, ok := d.indexByVersion[version]; ok {
		return i
	}
	return len(d.releases) - 1
}

// findVersionOrTag returns the index of the downloadable version that selector identifies, either directly or as a
// dist-tag.
func (r *renderer) findVersionOrTag(selector string) (int, error) {
	i, ok := r.indexByVersion[selector]
	if !ok {
		return r.findTag(selector)
	}
	if r.view.Files[i].Visibility == registry.Denied {
		return 0, registry.HiddenFileError(i)
	}
	return i, nil
}

// findTag returns the index of the version that the dist-tag name resolves to, or an error that explains why there is
// none.
func (r *renderer) findTag(name string) (int, error) {
	version, _ := r.getUpstreamTag(name)
	if i := r.resolveTag(distTag{name, version}); i >= 0 {
		return i, nil
	}
	i, ok := r.indexByVersion[version]
	if name == latestTag {
		i, ok = r.findUpstreamLatest(), true
	}
	switch {
	case !ok:
		return 0, registry.NewNotFoundError("npm:%s has no version or tag %.256q", r.name, name)
	case r.view.Files[i].Visibility == registry.Denied:
		return 0, registry.HiddenFileError(i)
	default:
		return 0, registry.NewError(registry.ErrForbidden, "no allowed version of npm:%s satisfies the tag %.256q. %s", r.name, name, r.view.Notice)
	}
}

func (r *renderer) writePackument(format registry.IndexFormat) {
	classes := classEssential | classDeprecation
	r.writeStrings(`{"name":"`, r.name, `"`)
	if format == fullFormat {
		classes = allClasses
		r.writeMembers(r.descriptiveMembers, classes)
	}
	if format != fullFormat && r.modified != (span{}) {
		r.writeStrings(`,"modified":`)
		r.writeSpan(r.modified)
	}
	r.writeStrings(`,"dist-tags":`)
	r.writeTags()

	r.writeStrings(`,"versions":{`)
	hidden, comma := false, ""
	for i, file := range r.view.Files {
		if file.Visibility != registry.Visible && format != lockfileFormat {
			hidden = true
			continue
		}
		r.writeStrings(comma, `"`, r.releases[i].version, `":`)
		comma = ","
		switch {
		case file.Visibility == registry.Denied:
			r.writeDeniedManifest(r.releases[i].version)
		case file.Visibility == registry.LockfileOnly || file.IsAdopted:
			r.writeManifest(i, classes&^classDeprecation)
		default:
			r.writeManifest(i, classes)
		}
	}
	if format == lockfileFormat {
		for _, version := range r.unlistedVersions {
			r.writeStrings(comma, `"`, version, `":`)
			r.writeDeniedManifest(version)
			comma = ","
		}
	}

	// Every format includes the publish time of every version, including hidden ones. Otherwise pnpm fails its own age
	// check on a locked version and never receives the denial.
	r.writeStrings(`},"time":{`)
	comma = ""
	for _, times := range r.timeMembers {
		r.writeStrings(comma)
		r.writeSpan(times.span)
		comma = ","
	}
	// Yarn 4 rejects a version that has no time. The first-seen time is an upper bound of the publish time.
	for i, file := range r.view.Files {
		if version := r.releases[i].version; !file.FirstSeen.IsZero() && !slices.Contains(r.invalidTimeKeys, version) {
			r.writeStrings(comma, `"`, version, `":"`, file.FirstSeen.Format(time.RFC3339), `"`)
			comma = ","
		}
	}
	r.writeStrings(`}`)
	if hidden {
		r.writeRestrictions()
	}
	r.writeStrings(`}`)
}

// writeRestrictions lists the omitted versions in "policyRestrictions". npm never selects one of them, and prints the
// message if no other version matches.
func (r *renderer) writeRestrictions() {
	r.writeStrings(`,"policyRestrictions":{"message":`, quoteJSON(cmp.Or(r.view.Notice, "Offing hides this version.")), `,"versions":{`)
	comma := ""
	for i, file := range r.view.Files {
		if version := r.releases[i].version; file.Visibility != registry.Visible {
			r.writeStrings(comma, `"`, version, `":`, r.versionPrefix, version, `"}`)
			comma = ","
		}
	}
	r.writeStrings(`}}`)
}

func (r *renderer) writeTags() {
	r.writeStrings(`{`)
	comma := ""
	for _, t := range r.resolveTags() {
		r.writeStrings(comma, quoteJSON(t.name), `:"`, t.version, `"`)
		comma = ","
	}
	r.writeStrings(`}`)
}

// writeDeniedManifest writes a manifest with no upstream data, which only leads to the denial of version's tarball.
func (r *renderer) writeDeniedManifest(version string) {
	r.writeStrings(r.versionPrefix, version, `","deprecated":"`+deniedNotice+`"`, r.tarballPrefix, version, tarballSuffix+`"}}`)
}

// writeManifest writes the members of release i that belong to classes. If classes excludes classDeprecation, it writes
// vulnerableNotice as the deprecation message.
func (r *renderer) writeManifest(i int, classes memberClass) {
	rel := &r.releases[i]
	r.writeStrings(r.versionPrefix, rel.version, `"`)
	r.writeMembers(r.manifestMembers[rel.memberIndexes.start:rel.memberIndexes.end], classes)
	if classes&classDeprecation == 0 {
		r.writeStrings(`,"deprecated":"` + vulnerableNotice + `"`)
	}
	if classes&classDescriptive == 0 && rel.hasInstallScript {
		r.writeStrings(`,"hasInstallScript":true`)
	}
	r.writeStrings(r.tarballPrefix, rel.version, tarballSuffix+`"`)
	r.writeMembers(r.distMembers[rel.distIndexes.start:rel.distIndexes.end], classes)
	if rel.hasAttestations {
		r.writeStrings(r.attestationsPrefix, rel.version, `"`)
		if rel.provenance != (span{}) {
			r.writeStrings(`,"provenance":`)
			r.writeSpan(rel.provenance)
		}
		r.writeStrings(`}`)
	}
	r.writeStrings(`}}`)
}

// writeMembers appends the ranges that belong to classes to a non-empty JSON object.
func (r *renderer) writeMembers(ranges []memberRange, classes memberClass) {
	for _, members := range ranges {
		if members.class&classes != 0 {
			r.writeStrings(",")
			r.writeSpan(members.span)
		}
	}
}

// writeStrings and writeSpan ignore write errors, which the bufio.Writer retains for the caller.
func (r *renderer) writeStrings(parts ...string) {
	for _, part := range parts {
		_, _ = r.w.WriteString(part)
	}
}

func (r *renderer) writeSpan(s span) { _, _ = r.w.Write(s.sliceBytes(r.body)) }

func quoteJSON(text string) string {
	quoted, _ := jsontext.AppendQuote(nil, text) // The only possible error is invalid UTF-8, which AppendQuote replaces.
	return string(quoted)
}
