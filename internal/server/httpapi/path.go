package httpapi

import (
	"net/url"
	"strings"
	"unicode"
	"unicode/utf8"

	"offing/registry"
)

// validatePath rejects a decoded path that has a dot segment, a backslash or a control character, or that would have
// one if an upstream server decoded it again.
func validatePath(path string) error {
	const maxEncodingDepth = 3
	for range maxEncodingDepth {
		if !strings.HasPrefix(path, "/") || !isSafePath(path) {
			break
		}
		if !strings.Contains(path, "%") {
			return nil
		}
		path, _ = url.PathUnescape(path) // On error path is empty, which the next iteration rejects.
	}
	return registry.NewInvalidInputError(`the path has a "." or ".." segment, a backslash, a control character or a bad escape; check the registry URL and the package name`)
}

func isSafePath(path string) bool {
	for _, r := range path {
		if r == '\\' || r == utf8.RuneError || unicode.IsControl(r) {
			return false
		}
	}
	if strings.Contains(path, "/.") {
		for segment := range strings.SplitSeq(path, "/") {
			if segment == "." || segment == ".." {
				return false
			}
		}
	}
	return true
}
