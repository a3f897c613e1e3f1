package maven

import (
	"strings"

	"offing/internal/lib/ascii"
)

// resource is what a path in a repository names.
type resource struct {
	// directory is the path of the artifact's directory. For metadata it may also be that of a group or of a snapshot.
	directory string
	// version and file, a File.Name, are empty for maven-metadata.xml.
	version, file string
	// checksumAlgorithm is set if the path names the checksum of the resource.
	checksumAlgorithm string
}

// parsePath parses a path below a repository's root. It works from the right, because a group has any number of segments.
func parsePath(path string) (r resource, isValid bool) {
	switch stem, extension, _ := strings.CutLast(path, "."); extension {
	case "sha1", "md5", "sha256", "sha512":
		path, r.checksumAlgorithm = stem, extension
	}
	parent, baseName, _ := strings.CutLast(path, "/")
	if baseName == metadataName {
		r.directory = parent
		return r, true
	}
	r.directory, r.version, _ = strings.CutLast(parent, "/")
	_, artifact, _ := strings.CutLast(r.directory, "/")
	if artifact == "" || !isValidVersion(r.version) || !ascii.IsToken(baseName, ".-_+~") {
		return r, false
	}
	r.file = path[len(r.directory)+1:]
	// The name of a snapshot's file may have a timestamp in place of SNAPSHOT.
	return r, isSnapshot(r.version) || hasCoordinatePrefix(baseName, artifact, r.version)
}

// hasCoordinatePrefix reports whether baseName is ARTIFACT-VERSION followed by a classifier or an extension.
func hasCoordinatePrefix(baseName, artifact, version string) bool {
	remaining, hasArtifact := strings.CutPrefix(baseName, artifact)
	remaining, hasSeparator := strings.CutPrefix(remaining, "-")
	remaining, hasVersion := strings.CutPrefix(remaining, version)
	return hasArtifact && hasSeparator && hasVersion && len(remaining) > 1 && (remaining[0] == '.' || remaining[0] == '-')
}

// formatName returns the package name for an artifact's directory. isValid is false if a group segment has a dot,
// because two paths would then share one name. The mirror validates the other characters.
func formatName(directory string) (name string, isValid bool) {
	groupPath, artifact, _ := strings.CutLast(directory, "/")
	if artifact == "" || strings.ContainsAny(groupPath, ".:") || strings.Contains(artifact, ":") {
		return "", false
	}
	text := append(make([]byte, 0, 128), directory...)
	for i := range len(groupPath) {
		if text[i] == '/' {
			text[i] = '.'
		}
	}
	text[len(groupPath)] = ':'
	return string(text), true
}

// formatDirectory is the inverse of formatName, with a trailing slash. The artifact metadataName stands for its group.
func (c coordinates) formatDirectory() string {
	groupPath := strings.ReplaceAll(c.group, ".", "/") + "/"
	if c.artifact == metadataName {
		return groupPath
	}
	return groupPath + c.artifact + "/"
}

// isArtifactPath matches the path of an archive or a POM in the repository layout.
func isArtifactPath(urlPath string) bool {
	r, isValid := parsePath(urlPath)
	switch _, extension, _ := strings.CutLast(r.file, "."); extension {
	case "jar", "war", "ear", "aar", "klib", "pom":
		return isValid && r.checksumAlgorithm == ""
	}
	return false
}
