package registry

import (
	"fmt"
	"net/url"
)

const (
	// MaxCompressionRatio limits the decompressed size of a request body, as a multiple of its compressed size. The
	// server reserves memory for a request by this ratio.
	MaxCompressionRatio = 16
	// MaxVersionLength limits a version, and MaxSpecLength a package name with its version or range.
	MaxVersionLength = 256
	MaxSpecLength    = 1024

	// An index may have baseEntryCount entries, plus one for each minEntrySize bytes.
	baseEntryCount, minEntrySize = 512, 64
	maxBaseURLLength             = 512
)

// GetMaxEntryCount returns the number of files, versions or tags that an index of indexSize bytes may have. A parsed
// entry takes several hundred bytes however short its text is, so an IndexParser must enforce this while it parses.
func GetMaxEntryCount(indexSize int) int { return baseEntryCount + indexSize/minEntrySize }

// CheckEntryCount returns an error if entryCount is greater than GetMaxEntryCount(indexSize).
func CheckEntryCount(entryCount, indexSize int) error {
	if maxCount := GetMaxEntryCount(indexSize); entryCount > maxCount {
		return fmt.Errorf("the index has more than %d entries, which is the limit for %d bytes", maxCount, indexSize)
	}
	return nil
}

// ResolveRelativeURL resolves reference against base, without the query of base. It rejects a long base, which would
// be copied into every link of an index.
func ResolveRelativeURL(base *url.URL, reference string) (string, error) {
	trimmed := url.URL{Scheme: base.Scheme, User: base.User, Host: base.Host, Path: base.Path, RawPath: base.RawPath}
	password, _ := base.User.Password()
	if len(base.Scheme)+len(base.User.Username())+len(password)+len(base.Host)+max(len(base.Path), len(base.RawPath)) > maxBaseURLLength {
		return "", errBaseURLTooLong
	}
	resolved, err := trimmed.Parse(reference)
	if err != nil {
		return "", err
	}
	return resolved.String(), nil
}

var errBaseURLTooLong = fmt.Errorf("the base URL of a relative link is longer than %d bytes", maxBaseURLLength)
