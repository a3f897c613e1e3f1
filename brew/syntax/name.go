// Package syntax validates Homebrew's formula and platform names, and orders its versions.
package syntax

import (
	"fmt"
	"strings"

	"offing/internal/lib/ascii"
)

const (
	coreTap             = "homebrew/core/"
	maxIdentifierLength = 128
)

// NormalizeName converts name to lower case and removes the homebrew/core tap prefix.
func NormalizeName(name string) string { return strings.TrimPrefix(strings.ToLower(name), coreTap) }

// CanonicalizeName validates and normalises the name of a formula.
func CanonicalizeName(name string) (string, error) {
	normalized := NormalizeName(name)
	if !IsIdentifier(normalized, "+-._@") {
		return "", fmt.Errorf("%.140q is not the name of a formula in homebrew/core: use letters, digits and + - . _ @", name)
	}
	return normalized, nil
}

// IsIdentifier reports whether text satisfies ascii.IsIdentifier and is short enough for a URL path or an object key.
func IsIdentifier(text, punctuation string) bool {
	return len(text) <= maxIdentifierLength && ascii.IsIdentifier(text, punctuation)
}

// IsValidPlatform reports whether text has the syntax of a platform name, such as arm64_tahoe.
func IsValidPlatform(text string) bool {
	return IsIdentifier(text, "_") && text == strings.ToLower(text)
}

// FormatImageName returns the OCI image name of a formula in the bottle registry. Two formulae may have the same image
// name.
func FormatImageName(name string) string {
	return strings.ReplaceAll(strings.ReplaceAll(name, "@", "/"), "+", "x")
}
