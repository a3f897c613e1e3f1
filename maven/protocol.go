// Package maven implements the Maven ecosystem: the repository layout, maven-metadata.xml, coordinates and versions,
// and the clients Maven and Gradle. It contains no policy.
package maven

import (
	"errors"
	"fmt"
	"strings"

	"github.com/git-pkgs/purl"

	"time"

	"offing/internal/lib/ascii"
	"offing/registry"
)

// Protocol is the Maven descriptor. A package name has the form [REPOSITORY/]GROUP:ARTIFACT, and a File.Name is the
// file's path below the artifact's directory, as in "1.0/demo-1.0.jar".
var Protocol = &registry.Descriptor{
	ID:                    "maven",
	OSVEcosystem:          "Maven",
	PURLType:              "maven",
	IsOptional:            true,
	GetDefaultUpstream:    func() string { return purl.DefaultRegistry("maven") + "/" },
	CanonicalizeName:      canonicalizeName,
	ValidatePattern:       validatePattern,
	FoldName:              foldName,
	CompareVersions:       compareVersions,
	IsPrerelease:          isPrerelease,
	ParseRange:            parseRange,
	UploadWindow:          time.Hour,
	HasMutableFiles:       true,
	MinBackgroundInterval: time.Hour,
	ListExtraFiles: func(name, version string) []string {
		return []string{formatFileName(name, version, "module"), formatFileName(name, version, "aar")}
	},
	GetFileVersion:       getFileVersion,
	ChecksumHeader:       checksumHeader,
	IsGraphFile:          isGraphFile,
	GetManifestFile:      func(name, version string) string { return formatFileName(name, version, "pom") },
	ParseSidecarManifest: parseManifest,
}

const (
	// checksumHeader saves Maven and Gradle the request for a .sha1 file.
	checksumHeader = "X-Checksum-Sha1"
	metadataName   = "maven-metadata.xml"
	maxNameLength  = 512
)

// coordinates are the parts of a package name. repository is empty unless the name selects a further repository.
type coordinates struct{ repository, group, artifact string }

// splitName does not validate name.
func splitName(name string) (c coordinates) {
	c.group, c.artifact, _ = strings.Cut(name, ":")
	if repository, group, ok := strings.Cut(c.group, "/"); ok {
		c.repository, c.group = repository, group
	}
	return c
}

func isRepositoryName(name string) bool {
	return ascii.IsIdentifier(name, "-_") && name == strings.ToLower(name)
}

// canonicalizeName validates name. It also accepts GROUP/ARTIFACT, which a package URL has.
func canonicalizeName(name string) (string, error) {
	if len(name) > maxNameLength {
		return "", fmt.Errorf("a Maven package name has at most %d characters", maxNameLength)
	}
	canonical := name
	if !strings.Contains(name, ":") {
		canonical = strings.Replace(name, "/", ":", 1)
	}
	c := splitName(canonical)
	isValid := ascii.IsToken(c.artifact, "-_.+") && c.artifact[0] != '.' && (!strings.Contains(canonical, "/") || isRepositoryName(c.repository))
	for segment := range strings.SplitSeq(c.group, ".") {
		isValid = isValid && ascii.IsToken(segment, "-_")
	}
	if !isValid {
		return "", fmt.Errorf("%q is not a Maven package name: write GROUP:ARTIFACT, and any version after an @, as in maven:org.example:demo@1.0", name)
	}
	return canonical, nil
}

// validatePattern rejects a pattern that would match no name, or more names than it appears to.
func validatePattern(pattern string) error {
	if strings.Contains(pattern, "/") {
		return errors.New("a pattern applies to every repository; write GROUP:ARTIFACT without a repository, as in org.example:*")
	}
	sample := strings.ReplaceAll(pattern, "*", "x")
	if !strings.Contains(sample, ":") {
		sample += ":x"
	}
	if _, err := canonicalizeName(sample); err != nil {
		return errors.New("write GROUP:ARTIFACT with * as a wildcard, as in org.example:* or org.example.*")
	}
	return nil
}

// foldName removes the repository, so that advisories, rules and private names apply to the coordinates in every
// repository. It ignores case, as some upstreams do.
func foldName(name string) string { return strings.ToLower(name[strings.IndexByte(name, '/')+1:]) }

// formatFileName returns the File.Name of the file without a classifier.
func formatFileName(name, version, extension string) string {
	return version + "/" + splitName(name).artifact + "-" + version + "." + extension
}

func getFileVersion(file string) string {
	version, _, _ := strings.Cut(file, "/")
	return version
}

// isGraphFile reports whether file only describes a version's dependencies, or is the signature of such a file.
func isGraphFile(file string) bool {
	file = strings.TrimSuffix(file, ".asc")
	return strings.HasSuffix(file, ".pom") || strings.HasSuffix(file, ".module")
}
