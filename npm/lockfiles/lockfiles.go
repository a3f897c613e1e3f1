// Package lockfiles parses and rewrites the lockfiles of npm, pnpm, Yarn, Bun and Deno.
package lockfiles

import (
	"cmp"
	"encoding/base64"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"strings"

	"offing/internal/ecosystem/lockfile"
	"offing/registry"
	"offing/storage/digest"
)

// NewFormats returns the lockfile formats of the ecosystem that descriptor describes.
func NewFormats(descriptor *registry.Descriptor) []*lockfile.Format {
	rewriter := &lockfile.URLRewriter{BuildMirrorPath: buildMirrorPath, RewriteText: lockfile.ReplaceArtifactURLs}
	return []*lockfile.Format{
		{
			Descriptor: descriptor, FileNames: []string{"package-lock.json", "npm-shrinkwrap.json"}, ParseFile: withConfiguredRegistries(parsePackageLock), Rewriter: rewriter,
			// npm requests the public registry's URLs from the configured registry.
			IsRedirectedURL: func(fileURL string) bool {
				return lockfile.HasURLPrefix(strings.Replace(fileURL, "http://", "https://", 1), descriptor.GetDefaultUpstream())
			},
		},
		{
			Descriptor: descriptor, FileNames: []string{"pnpm-lock.yaml"}, ParseFile: withConfiguredRegistries(parsePnpmLock), Rewriter: rewriter,
			MatchPath:         func(filePath string) bool { return isPnpmLock(strings.ToLower(filepath.Base(filePath))) },
			MatchFallbackName: isPnpmLock,
		},
		{Descriptor: descriptor, FileNames: []string{"yarn.lock"}, ParseFile: withConfiguredRegistries(parseYarnLock), Rewriter: rewriter},
		{
			Descriptor: descriptor, FileNames: []string{"bun.lock"}, ParseFile: withConfiguredRegistries(parseBunLock),
			Rewriter: &lockfile.URLRewriter{BuildMirrorPath: buildMirrorPath, RewriteText: rewriteBunURLs, OmitsPublicURLs: true},
		},
		{
			Descriptor: descriptor, FileNames: []string{"bun.lockb"}, MatchPath: isActiveBinaryBunLock,
			ConversionHint: `Bun's binary format is unsupported; convert it with "bun install --save-text-lockfile --lockfile-only"`,
		},
		{Descriptor: descriptor, FileNames: []string{"deno.lock"}, ParseFile: withConfiguredRegistries(parseDenoLock)},
	}
}

// isPnpmLock matches pnpm-lock.yaml, and the pnpm-lock.BRANCH.yaml of the setting gitBranchLockfile.
func isPnpmLock(name string) bool {
	return strings.HasPrefix(name, "pnpm-lock.") && strings.HasSuffix(name, ".yaml")
}

// isActiveBinaryBunLock matches a bun.lockb that no bun.lock in the same directory supersedes.
func isActiveBinaryBunLock(filePath string) bool {
	if !strings.EqualFold(filepath.Base(filePath), "bun.lockb") {
		return false
	}
	_, err := os.Lstat(filepath.Join(filepath.Dir(filePath), "bun.lock"))
	return err != nil
}

// buildMirrorPath implements lockfile.URLRewriter.BuildMirrorPath. An npm file is named by its version.
func buildMirrorPath(spec registry.Spec, version string) string {
	return spec.Name + "/-/" + path.Base(spec.Name) + "-" + version + ".tgz"
}

// splitNameAndVersion splits "NAME@VERSION", where NAME may have a scope and VERSION may be any specifier.
func splitNameAndVersion(text string) (name, version string) {
	if index := strings.IndexByte(text[min(1, len(text)):], '@'); index >= 0 {
		return text[:index+1], text[index+2:]
	}
	return text, ""
}

// addPackage adds an entry from the fields that all JavaScript lockfiles share. version may be a
// non-registry source. rawURL and integrity, a Subresource Integrity value, may be empty.
func addPackage(r *lockfile.Reader, line int, name, version, rawURL, integrity string, e lockfile.Entry) {
	fileURL, fragment, _ := strings.Cut(rawURL, "#")
	digests := parseDigests(integrity, fragment)
	switch {
	case e.SkipReason != "":
	case fileURL != "" && !isRegistryTarballURL(fileURL, name, version) && (digests == nil || !isVendorTarballURL(fileURL, name, version)):
		e = newSourceEntry(r, rawURL, name, version)
	case strings.ContainsAny(version, ":/"):
		e = newSourceEntry(r, version, name, "")
	case !e.IsBundled:
		e.Artifacts = []lockfile.Artifact{{Name: version, URL: fileURL, Digests: digests}}
	}
	r.AddEntry(line, name, version, e)
}

// parseDigests returns the valid digests among integrity and hexSHA1, which Yarn 1 records as a URL's fragment.
func parseDigests(integrity, hexSHA1 string) (digests []digest.Digest) {
	for hash := range strings.FieldsSeq(integrity) {
		algorithm, encoded, _ := strings.Cut(hash, "-")
		sum, _ := base64.StdEncoding.DecodeString(encoded) // digest.New rejects the partial result of invalid base64.
		if parsed, err := digest.New(algorithm, sum); err == nil {
			digests = append(digests, parsed)
		}
	}
	if hexSHA1 != "" {
		if parsed, err := digest.Parse("sha1:" + hexSHA1); err == nil {
			digests = append(digests, parsed)
		}
	}
	return digests
}

// isRegistryTarballURL reports whether rawURL has a registry's tarball path for exactly name and
// version. The package manager installs whatever the URL returns, regardless of the entry's name.
func isRegistryTarballURL(rawURL, name, version string) bool {
	u, err := url.Parse(rawURL)
	if err != nil || !lockfile.IsHTTPURL(rawURL) {
		return false
	}
	for _, file := range []string{path.Base(name), name} {
		if root, ok := strings.CutSuffix(u.Path, "/"+name+"/-/"+file+"-"+version+".tgz"); ok {
			return !strings.HasPrefix(path.Base(root), "@") // With a scope, the URL is for another package.
		}
	}
	return false
}

// isVendorTarballURL reports whether rawURL names name and version in a layout other than the public registry's, such as
// cnpm's NAME/download/NAME-VERSION.tgz or GitHub Packages' download/NAME/VERSION/HASH.
func isVendorTarballURL(rawURL, name, version string) bool {
	u, err := url.Parse(rawURL)
	if err != nil || !lockfile.IsHTTPURL(rawURL) || strings.Contains(u.Path, "/-/") || strings.Contains(u.Path, "/../") {
		return false
	}
	root, file, ok := strings.Cut(u.Path, "/"+name+"/")
	if !ok || strings.HasPrefix(path.Base(root), "@") {
		return false
	}
	return strings.HasPrefix(file, version+"/") || file == version+".tgz" || path.Base(file) == path.Base(name)+"-"+version+".tgz"
}

// newSourceEntry returns a skipped entry for source, a path or URL that is not a registry's for name and version, which
// may be empty. If source is an archive, the entry has the version that it claims to be.
func newSourceEntry(r *lockfile.Reader, source, name, version string) lockfile.Entry {
	e := lockfile.Entry{SkipReason: lockfile.ClassifySource(source)}
	u, err := url.Parse(source)
	isRemote := e.SkipReason == lockfile.SkipDirectURL
	if err != nil || e.SkipReason == lockfile.SkipGitSource || !lockfile.IsArchive(source) && (!isRemote || version == "" || !strings.Contains(u.Path, version)) {
		return e
	}
	filePath := cmp.Or(u.Path, u.Opaque)
	if urlName, urlVersion, ok := ParseTarballPath(filePath); ok && isRemote {
		name, version = urlName, urlVersion
	} else if version == "" { // "npm pack" names the tarball of @SCOPE/NAME SCOPE-NAME-VERSION.tgz.
		_, version, _ = strings.CutLast(strings.TrimSuffix(path.Base(filePath), ".tgz"), path.Base(name)+"-")
	}
	e.InferredVersion, e.Sources = lockfile.NewExactSpec(r.Format.Descriptor, name, version), []string{source}
	return e
}

// ParseTarballPath extracts the package from a URL path that ends in [@SCOPE/]NAME/-/NAME-VERSION.tgz.
func ParseTarballPath(urlPath string) (name, version string, ok bool) {
	directory, fileName, _ := strings.Cut(urlPath, "/-/")
	parent, name := path.Split(directory)
	version, ok = strings.CutPrefix(strings.TrimSuffix(path.Base(fileName), ".tgz"), name+"-")
	if scope := path.Base(parent); strings.HasPrefix(scope, "@") {
		name = scope + "/" + name
	}
	return name, version, ok
}
