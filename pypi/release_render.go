package pypi

import (
	"bufio"
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"net/url"
	"path"
	"strings"

	"offing/registry"
)

type releaseFile struct {
	Filename       string            `json:"filename"`
	URL            string            `json:"url"`
	PackageType    string            `json:"packagetype"`
	PythonTag      string            `json:"python_version"`
	RequiresPython *string           `json:"requires_python"`
	Digests        map[string]string `json:"digests"`
	Size           int64             `json:"size,omitzero"`
	UploadTime     string            `json:"upload_time_iso_8601,omitempty"`
	// LegacyUploadTime is UploadTime in whole seconds, with no zone suffix.
	LegacyUploadTime string `json:"upload_time,omitempty"`
	HasMetadata      bool   `json:"core-metadata"`
	Yanked           bool   `json:"yanked"`
	YankedReason     string `json:"yanked_reason,omitempty"`
}

// writeRelease writes a release with the downloadable files of version, and without the core metadata. If version is
// empty, it writes the newest allowed version, and the downloadable files of all versions.
func (p *projectPage) writeRelease(w *bufio.Writer, view *registry.View, version string, hasPublicLinks bool) error {
	var filesByVersion map[string][]releaseFile
	if version == "" {
		if filesByVersion, version = map[string][]releaseFile{}, p.selectDefaultVersion(view); version == "" {
			return registry.NewNotFoundError("pypi:%s has no files upstream", p.project)
		}
	}
	requested := parseVersion(version)
	isRequested := func(l *fileLink) bool {
		return l.Version == version || parseVersion(l.Version).compareTo(requested) == 0
	}
	var result release
	for l := range p.iterateVisibleLinks(view) {
		if filesByVersion != nil {
			filesByVersion[l.Version] = append(filesByVersion[l.Version], p.buildReleaseFile(view, l, hasPublicLinks))
		}
		if info := &result.Info; isRequested(l) {
			info.Name, info.Version, info.RequiresPython = p.project, l.Version, l.requiresPython
			info.Yanked, info.YankedReason = l.Yanked && (info.Yanked || result.Files == nil), l.yankReason
			result.Files = append(result.Files, p.buildReleaseFile(view, l, hasPublicLinks))
		}
	}
	if result.Files == nil {
		for i := range p.links {
			if isRequested(&p.links[i]) {
				return registry.HiddenFileError(i)
			}
		}
		return registry.NewNotFoundError("pypi:%s has no version %q", p.project, version)
	}
	if filesByVersion != nil {
		var err error
		if result.AllFiles, err = json.Marshal(filesByVersion, json.Deterministic(true), jsontext.AllowInvalidUTF8(true)); err != nil {
			return err
		}
	}
	return json.MarshalWrite(w, result, jsontext.AllowInvalidUTF8(true))
}

// selectDefaultVersion returns the newest allowed version. If there is none, it returns the version of the last
// downloadable file, or else of the last file, or else "".
func (p *projectPage) selectDefaultVersion(view *registry.View) (version string) {
	if len(p.links) > 0 {
		version = p.links[len(p.links)-1].Version
	}
	for l := range p.iterateVisibleLinks(view) {
		version = l.Version
	}
	return cmp.Or(view.GetNewestAllowed(), version)
}

func (p *projectPage) buildReleaseFile(view *registry.View, l *fileLink, hasPublicLinks bool) releaseFile {
	file := releaseFile{
		Filename: l.Name, URL: p.formatFilesURL(view), PackageType: getPackageType(l.Name), PythonTag: getPythonTag(l.Name),
		Digests: map[string]string{}, Size: max(l.size, 0), HasMetadata: l.Sidecar != "", Yanked: l.Yanked, YankedReason: l.yankReason,
	}
	if hasPublicLinks {
		file.URL = view.BaseURL + p.formatPublicDirectory(l)
	}
	file.URL += url.QueryEscape(l.Name)
	if l.requiresPython != "" {
		file.RequiresPython = new(l.requiresPython)
	}
	if l.Digest != "" {
		file.Digests[l.Digest.GetAlgorithm()] = l.Digest.GetHex()
	}
	if !l.Published.IsZero() {
		file.UploadTime, file.LegacyUploadTime = string(outputBuffer(nil).appendTime(l.Published)), l.Published.UTC().Format("2006-01-02T15:04:05")
	}
	return file
}

// getPythonTag returns the Python tag of a wheel, or "source" for any other file.
func getPythonTag(filename string) string {
	if parts := strings.Split(filename, "-"); strings.HasSuffix(filename, ".whl") && len(parts) >= 5 {
		return parts[len(parts)-3]
	}
	return "source"
}

// getPackageType returns the JSON API's type of filename. Poetry installs only wheels and source archives.
func getPackageType(filename string) string {
	switch path.Ext(filename) {
	case ".whl":
		return "bdist_wheel"
	case ".egg", ".exe", ".msi", ".rpm", ".dmg":
		return "bdist_dumb"
	}
	return "sdist"
}
