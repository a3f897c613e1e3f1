package lockfiles

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"path"
	"slices"
	"strings"

	"offing/internal/ecosystem/lockfile"

	"offing/registry"
	"offing/storage/digest"
)

// maxFileNameParts bounds the time to match a file name, which is quadratic in the number of its parts.
const maxFileNameParts = 64

// distribution is a wheel or a source archive, with the fields of all TOML formats.
type distribution struct {
	Name   string            `toml:"name"`
	File   string            `toml:"file"`
	URL    string            `toml:"url"`
	Path   string            `toml:"path"`
	Hash   string            `toml:"hash"`
	Hashes map[string]string `toml:"hashes"`
}

// addPackage adds an entry with its files. The package manager installs whatever a file's URL returns,
// so the entry is skipped unless every URL names a file of exactly name and version.
func addPackage(r *lockfile.Reader, line int, name, version string, files []distribution, e lockfile.Entry) {
	for _, file := range files {
		artifact := lockfile.Artifact{Name: cmp.Or(file.File, file.Name), URL: file.URL}
		if u, err := url.Parse(file.URL); err == nil && file.URL != "" {
			artifact.Name = path.Base(u.Path)
		}
		switch {
		case e.SkipReason != "", artifact.Name == "" && file.Path == "":
			continue
		case file.Path != "" && file.URL == "", file.URL != "" && !lockfile.IsHTTPURL(file.URL):
			e = newSourceEntry(r, cmp.Or(file.URL, file.Path), name, version)
		case file.URL != "" && !matchFileName(r, artifact.Name, name, version):
			e = newSourceEntry(r, file.URL, name, version)
			e.SkipReason = "its URL is for another package or version"
		}
		hashes := []string{file.Hash}
		for algorithm, sum := range file.Hashes {
			hashes = append(hashes, algorithm+":"+sum)
		}
		for _, hash := range hashes {
			if parsed, err := digest.Parse(hash); err == nil {
				artifact.Digests = append(artifact.Digests, parsed)
			}
		}
		e.Artifacts = append(e.Artifacts, artifact)
	}
	r.AddEntry(line, name, version, e)
}

// matchFileName reports whether the file name file starts with any spelling of project and version.
func matchFileName(r *lockfile.Reader, file, project, version string) bool {
	descriptor := r.Format.Descriptor
	parts, project := splitFileName(file), descriptor.FoldName(project)
	for index := 1; index < len(parts); index++ {
		if descriptor.FoldName(strings.Join(parts[:index], "-")) == project {
			return parts[index] == version || descriptor.CompareVersions(parts[index], version) == 0 || descriptor.CompareVersions(strings.Join(parts[index:], "-"), version) == 0
		}
	}
	return false
}

func splitFileName(file string) []string {
	for _, extension := range []string{".whl", ".tar.gz", ".tar.bz2", ".tar.xz", ".tgz", ".zip"} {
		file = strings.TrimSuffix(file, extension)
	}
	return strings.SplitN(file, "-", maxFileNameParts)
}

// newSourceEntry returns a skipped entry for source, a path or URL that is not an index. If source is an archive, the
// entry has the version that its file name states, or else name and version, which may be empty.
func newSourceEntry(r *lockfile.Reader, source, name, version string) lockfile.Entry {
	e := lockfile.Entry{SkipReason: lockfile.ClassifySource(source)}
	if e.SkipReason == lockfile.SkipGitSource || e.SkipReason != lockfile.SkipDirectURL && !lockfile.IsArchive(source) {
		return e
	}
	e.InferredVersion, e.Sources = cmp.Or(parseFileVersion(r, source), lockfile.NewExactSpec(r.Format.Descriptor, name, version)), []string{source}
	return e
}

// parseFileVersion returns the version that the file at source, a path or URL, is named after, or zero.
func parseFileVersion(r *lockfile.Reader, source string) registry.Spec {
	source = source[:strings.IndexAny(source+"#", "#?")]
	fileName, _ := url.PathUnescape(source[strings.LastIndexAny(source, `/\:`)+1:]) // An invalid name states no version.
	parts := splitFileName(fileName)
	if index := 1 + slices.IndexFunc(parts[1:], lockfile.IsExactVersion); index > 0 {
		// In a source archive's name, a part of the project's name may also start with a digit.
		if last := len(parts) - 1; !strings.HasSuffix(fileName, ".whl") && !strings.Contains(parts[index], ".") && lockfile.IsExactVersion(parts[last]) {
			index = last
		}
		return lockfile.NewExactSpec(r.Format.Descriptor, strings.Join(parts[:index], "-"), parts[index])
	}
	return registry.Spec{}
}

func parseUVLock(r *lockfile.Reader) error {
	var lock struct {
		Version  int `toml:"version"`
		Manifest struct {
			Members []string `toml:"members"`
		} `toml:"manifest"`
		// LegacyPackages is the package list of uv before 0.3.
		LegacyPackages []struct{} `toml:"distribution"`
		Packages       []struct {
			Name         string            `toml:"name"`
			Version      string            `toml:"version"`
			Source       map[string]string `toml:"source"`
			Sdist        distribution      `toml:"sdist"`
			Wheels       []distribution    `toml:"wheels"`
			Dependencies []struct {
				Name string `toml:"name"`
			} `toml:"dependencies"`
		} `toml:"package"`
	}
	getTableLine, err := r.DecodeTOML(&lock, "package")
	switch {
	case err != nil:
		return err
	case lock.Version == 0:
		return lockfile.ErrNoFormatVersion
	case len(lock.LegacyPackages) > 0:
		return errors.New("the format of uv before 0.3 is unsupported")
	case len(lock.Packages) == 0 && !isScriptLock(r.Path): // A project's lockfile lists the project itself, but a script's may be empty.
		return errors.New("the file has no [[package]] table")
	}
	names, isMember := map[string]bool{}, map[string]bool{}
	for _, name := range lock.Manifest.Members {
		isMember[name] = true
	}
	for _, p := range lock.Packages {
		names[p.Name] = true
	}
	for i, p := range lock.Packages {
		for _, dependency := range p.Dependencies {
			if !names[dependency.Name] {
				r.DeferError(lockfile.NewMissingEntryError(dependency.Name))
			}
		}
		var e lockfile.Entry
		switch source := p.Source; {
		case len(source) == 0:
			r.DeferError(fmt.Errorf("the package on line %d has no source", getTableLine(i)))
			continue
		case lockfile.IsHTTPURL(source["registry"]):
			e.Indexes = []string{source["registry"]}
		case source["editable"] == ".", source["virtual"] == ".":
			continue
		case source["git"] != "":
			e.SkipReason = lockfile.SkipGitSource
		case source["url"] != "":
			e = newSourceEntry(r, source["url"], p.Name, p.Version)
		case source["registry"] != "": // A directory of package files.
			e = lockfile.Entry{SkipReason: lockfile.SkipLocalPath, InferredVersion: lockfile.NewExactSpec(r.Format.Descriptor, p.Name, p.Version), Sources: []string{source["registry"]}}
		case source["path"] != "":
			e = newSourceEntry(r, source["path"], p.Name, p.Version)
		case isMember[p.Name]:
			e.SkipReason = lockfile.SkipWorkspaceMember
		default:
			e.SkipReason = lockfile.SkipLocalPath
		}
		addPackage(r, getTableLine(i), p.Name, p.Version, append(p.Wheels, p.Sdist), e)
	}
	return nil
}

func parsePylock(r *lockfile.Reader) error {
	var lock struct {
		Version  string `toml:"lock-version"`
		Packages []struct {
			Name      string         `toml:"name"`
			Version   string         `toml:"version"`
			Index     string         `toml:"index"`
			VCS       *distribution  `toml:"vcs"`
			Directory *distribution  `toml:"directory"`
			Archive   *distribution  `toml:"archive"`
			Sdist     distribution   `toml:"sdist"`
			Wheels    []distribution `toml:"wheels"`
		} `toml:"packages"`
	}
	getTableLine, err := r.DecodeTOML(&lock, "packages")
	if err != nil {
		return err
	}
	if lock.Version == "" {
		return lockfile.ErrNoFormatVersion
	}
	for i, p := range lock.Packages {
		var e lockfile.Entry
		switch {
		case p.VCS != nil:
			e.SkipReason = lockfile.SkipGitSource
		case p.Directory != nil && path.Clean(p.Directory.Path) == ".":
			continue
		case p.Directory != nil:
			e.SkipReason = lockfile.SkipLocalPath
		case p.Archive != nil:
			e = newSourceEntry(r, cmp.Or(p.Archive.URL, p.Archive.Path), p.Name, p.Version)
		case p.Index != "":
			e.Indexes = []string{p.Index}
		}
		files := append(p.Wheels, p.Sdist)
		if p.Version == "" { // The field is optional.
			p.Version = parseFileVersion(r, cmp.Or(files[0].URL, files[0].Path)).Version
		}
		addPackage(r, getTableLine(i), p.Name, p.Version, files, e)
	}
	return nil
}

func parsePoetryLock(r *lockfile.Reader) error {
	var lock struct {
		Metadata *struct{} `toml:"metadata"`
		Packages []struct {
			Name    string         `toml:"name"`
			Version string         `toml:"version"`
			Files   []distribution `toml:"files"`
			Source  struct {
				Type string `toml:"type"`
				URL  string `toml:"url"`
			} `toml:"source"`
		} `toml:"package"`
	}
	getTableLine, err := r.DecodeTOML(&lock, "package")
	if err != nil {
		return err
	}
	if lock.Metadata == nil {
		r.DeferError(fmt.Errorf("%w: the final [metadata] table is missing", lockfile.ErrTruncated))
	}
	for i, p := range lock.Packages {
		var e lockfile.Entry
		switch strings.ToLower(p.Source.Type) {
		case "", "pypi", "legacy":
			// Without a source, Poetry installs from the public index.
			e.Indexes = []string{cmp.Or(p.Source.URL, r.Format.Descriptor.GetDefaultUpstream())}
		case "git":
			e.SkipReason = lockfile.SkipGitSource
		case "directory":
			e.SkipReason = lockfile.SkipLocalPath
		default:
			e = newSourceEntry(r, p.Source.URL, p.Name, p.Version)
		}
		addPackage(r, getTableLine(i), p.Name, p.Version, p.Files, e)
	}
	return nil
}

func parsePDMLock(r *lockfile.Reader) error {
	var lock struct {
		Metadata *struct{} `toml:"metadata"`
		Packages []struct {
			distribution
			Version string         `toml:"version"`
			Git     string         `toml:"git"`
			Files   []distribution `toml:"files"`
		} `toml:"package"`
	}
	getTableLine, err := r.DecodeTOML(&lock, "package")
	if err != nil {
		return err
	}
	if lock.Metadata == nil {
		r.DeferError(fmt.Errorf("%w: the [metadata] table is missing", lockfile.ErrTruncated))
	}
	sources := listPDMSources(r)
	for i, p := range lock.Packages {
		var e lockfile.Entry
		switch source := cmp.Or(p.URL, p.Path); {
		case p.Git != "":
			e.SkipReason = lockfile.SkipGitSource
		case source != "":
			e = newSourceEntry(r, source, p.Name, p.Version)
		case len(p.Files) == 0 || p.Files[0].URL == "":
			e.Sources = sources
		}
		addPackage(r, getTableLine(i), p.Name, p.Version, p.Files, e)
	}
	return nil
}

// listPDMSources returns the URLs of the project's indexes, which pdm.lock does not record. PDM searches all of them for
// each package.
func listPDMSources(r *lockfile.Reader) (sources []string) {
	var manifest struct {
		Tool struct {
			PDM struct{ Source []struct{ Name, URL string } }
		}
	}
	_, _ = r.OpenSiblingFile("pyproject.toml").DecodeTOML(&manifest, "") // PDM cannot use an invalid manifest either.
	for _, source := range manifest.Tool.PDM.Source[:min(len(manifest.Tool.PDM.Source), maxIndexCount)] {
		sources = append(sources, cmp.Or(source.URL, source.Name))
	}
	return sources
}
